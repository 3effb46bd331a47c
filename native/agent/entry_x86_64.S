/* Every scratch register is preserved: callers of local functions may keep values in them. */
#include "layout.h"
#define SET_OFFSET(type, field, offset) .set type##_##field, offset;

    .intel_syntax noprefix
    OFFSETS(SET_OFFSET)
    .set SAVED, 72
    .set COUNTED, 1 << MODE_SHIFT
    .set TIMED, 2 << MODE_SHIFT
    .set NOTIFY_MAGIC, 0x656c6670726f6265

    /* The first three arguments end up in order at the stack pointer. */
    .macro save
    .irp register, rax, r11, r10, r9, r8, rcx, rdx, rsi, rdi
    push \register
    .cfi_adjust_cfa_offset 8
    .endr
    .endm
    .macro restore
    .irp register, rdi, rsi, rdx, rcx, r8, r9, r10, r11, rax
    pop \register
    .cfi_adjust_cfa_offset -8
    .endr
    .endm

    /* The common cases of on_entry and on_return are written out here, in five registers: in C
     * they took a third more instructions. Each does the whole job, or declines with no change. */
    .macro borrow               /* signals spare the 128 bytes below the stack pointer */
    mov [rsp - 8], rax
    mov [rsp - 16], rcx
    mov [rsp - 24], rdx
    mov [rsp - 32], rsi
    mov [rsp - 40], rdi
    .endm
    .macro give_back
    mov rax, [rsp - 8]
    mov rcx, [rsp - 16]
    mov rdx, [rsp - 24]
    mov rsi, [rsp - 32]
    mov rdi, [rsp - 40]
    .endm

    /* Puts the settings in rsi, and in rcx the thread's block, if it is in its first slot. */
    .macro find_block declined
    mov rsi, [rip + config]
    cmp qword ptr [rsi + settings_is_enabled], 0
    je \declined
    cmp qword ptr [rip + config + config_pointer_source], 0
    jne \declined
    mov rax, fs:0
    or rax, 1
    movabs rdx, HASH_FACTOR
    imul rdx, rax
    shr rdx, 32 - 5
    and edx, (SLOTS - 1) << 5
    lea rcx, [rip + slots]
    add rdx, rcx
    cmp [rdx + slot_pointer], rax
    jne \declined
    mov rcx, [rdx + slot_block]
    test rcx, rcx
    jz \declined
    mov eax, [rcx + block_thread]
    cmp [rdx + slot_id], rax    /* and with it, that `ignoring` is 0 */
    jne \declined
    mov rdx, [rdx + slot_id_at]
    cmp [rdx], eax
    jne \declined
    .endm

    .macro read_clock
    rdtsc
    shl rdx, 32
    or rax, rdx
    .endm

    .text
/* A probe jumps here, having pushed the function's body and then its own number. */
    .p2align 6
    .globl agent_enter
    .type agent_enter, @function
agent_enter:
    .cfi_startproc
    .cfi_def_cfa_offset 24
    borrow
    find_block .Lenter_slowly
    mov eax, [rsp]
    sub eax, TIMED
    cmp eax, MOST_IDS
    jae .Lnot_timed
    mov rdx, [rcx + block_busy]
    or rdx, [rsi + settings_has_stacks]
    jnz .Lenter_slowly
    mov rdx, [rsp + 16]         /* the return address must have its stub already */
    movabs rsi, HASH_FACTOR
    imul rsi, rdx
    shr rsi, 32
    and esi, RETURN_STUBS - 1
    lea rdi, [rip + return_addresses]
    cmp [rdi + 8 * rsi], rdx
    jne .Lenter_slowly
    test rdx, rdx
    jz .Lenter_slowly
    lea rdx, [rsp + 16]
    mov [rcx + block_busy], rdx
    mov rdi, [rcx + block_depth]
    shl rdi, 5
    jz 1f
    cmp rdi, DEEPEST << 5
    jae .Lnot_simply_nested
    cmp [rcx + rdi + block_frames - 32 + frame_stack_pointer], rdx
    jbe .Lnot_simply_nested
1:  lea rdi, [rcx + rdi + block_frames]
    mov [rdi + frame_stack_pointer], rdx
    mov qword ptr [rdi + frame_in_children], 0
    mov [rdi + frame_id], rax   /* and with it, no node */
    shl eax, 5
    inc qword ptr [rcx + rax + block_counters + counter_calls]
    inc qword ptr [rcx + rax + block_counters + counter_open]
    shl esi, 4
    lea rax, [rip + return_stubs]
    add rax, rsi
    mov [rsp], rax
    read_clock
    mov [rdi + frame_start], rax
    inc qword ptr [rcx + block_depth]
    mov qword ptr [rcx + block_busy], 0
    give_back
.Lthrough_stub:
    lea rsp, [rsp + 24]         /* the stub calls the body, so that calls and returns stay paired */
    .cfi_def_cfa_offset 0
    jmp [rsp - 24]
    .cfi_def_cfa_offset 24
.Lnot_timed:
    add eax, TIMED - COUNTED
    cmp eax, MOST_IDS
    jae .Lenter_slowly
    shl eax, 5
    inc qword ptr [rcx + rax + block_counters + counter_calls]
    give_back
.Lto_body:
    lea rsp, [rsp + 16]
    .cfi_def_cfa_offset 8
    jmp [rsp - 8]
    .cfi_def_cfa_offset 24
.Lnot_simply_nested:
    mov qword ptr [rcx + block_busy], 0
.Lenter_slowly:
    give_back
    save
    mov edi, [rsp + SAVED]
    mov rsi, [rsp + SAVED + 16]
    lea rdx, [rsp + SAVED + 16]
    mov rcx, rsp
    call on_entry
    mov [rsp + SAVED], rax
    test rax, rax
    restore
    jz .Lto_body
    jmp .Lthrough_stub
    .cfi_endproc
    .size agent_enter, . - agent_enter

    .macro put_event time, id
    mov esi, [rcx + block_head]
    and esi, RING_SIZE - 1
    shl esi, 4
    lea rsi, [rcx + rsi + block_ring]
    mov rdx, \time
    mov [rsi + event_time], rdx
    mov edx, \id
    mov [rsi + event_id], edx
    mov edx, [rcx + block_thread]
    mov [rsi + event_thread], edx
    inc qword ptr [rcx + block_head]
    .endm

/* A stub jumps here, having pushed the real return address. */
    .p2align 6
agent_return:
    .cfi_startproc
    borrow
    find_block .Lreturn_slowly
    cmp qword ptr [rcx + block_busy], 0
    jne .Lreturn_slowly
    cmp [rcx + block_awaited], rsp
    je .Lreturn_slowly
    mov [rcx + block_busy], rsp
    mov rax, [rcx + block_depth]
    mov rdi, rax
    shl rdi, 5
    jz .Lnot_innermost
    lea rdi, [rcx + rdi + block_frames - 32]
    cmp [rdi + frame_stack_pointer], rsp
    jne .Lnot_innermost
    cmp dword ptr [rdi + frame_node], 0
    jne .Lnot_innermost
    cmp eax, 1
    je 1f
    cmp [rdi - 32 + frame_stack_pointer], rsp
    jbe .Lnot_innermost
1:  cmp qword ptr [rsi + settings_has_timeline], 0
    jne .Lslice
    read_clock
.Ladd_times:
    xor edx, edx
    sub rax, [rdi + frame_start]
    cmovb rax, rdx              /* clocks on two cores can differ a little */
    mov esi, [rdi + frame_id]
    shl esi, 5
    lea rsi, [rcx + rsi + block_counters]
    dec qword ptr [rcx + block_depth]
    jz 1f
    add [rdi - 32 + frame_in_children], rax
1:  sub qword ptr [rsi + counter_open], 1
    ja 1f                       /* recursion counts once */
    mov [rsi + counter_open], rdx
    add [rsi + counter_total], rax
1:  sub rax, [rdi + frame_in_children]
    cmovb rax, rdx
    add [rsi + counter_self], rax
    mov [rcx + block_busy], rdx
    give_back
    ret
.Lslice:                        /* only if it is simply the call's two events, and they fit */
    cmp qword ptr [rsi + settings_shortest_ticks], 0
    jne .Lnot_innermost
    lea rdx, [rax - 1]
    cmp [rcx + block_announced], rdx
    jne .Lnot_innermost
    add rax, [rcx + block_head]
    sub rax, [rcx + block_tail]
    cmp rax, RING_SIZE
    jae .Lnot_innermost
    read_clock
    cmp rax, [rdi + frame_start]
    cmovb rax, [rdi + frame_start]
    put_event "[rdi + frame_start]", "[rdi + frame_id]"
    put_event rax, -1
    jmp .Ladd_times
.Lnot_innermost:
    mov qword ptr [rcx + block_busy], 0
.Lreturn_slowly:
    give_back
    save
    lea rdi, [rsp + SAVED]
    mov rsi, rax
    call on_return
    restore
    ret
    .cfi_endproc

/* Stops this thread for the tracer, which finds the return address in r8. It raises SIGURG, which
 * programs ignore or must tolerate, so that nothing happens if the tracer is gone. The tracer
 * copies this routine to wherever it needs one. */
    .globl notify_tracer, agent_notify
    .hidden notify_tracer
    .type agent_notify, @function
notify_tracer:
agent_notify:
    .cfi_startproc
    save
    mov r8, [rsp + SAVED]
    movabs r9, NOTIFY_MAGIC
    mov qword ptr [rsp - 8], 1 << 22
    mov eax, 14                 /* rt_sigprocmask(SIG_UNBLOCK, {SIGURG}, &old) */
    mov edi, 1
    lea rsi, [rsp - 8]
    lea rdx, [rsp - 16]
    mov r10d, 8
    syscall
    mov eax, 186                /* tkill(gettid(), SIGURG) */
    syscall
    mov edi, eax
    mov esi, 23
    mov eax, 200
    syscall
    xor r9d, r9d
    mov eax, 14                 /* rt_sigprocmask(SIG_SETMASK, &old, NULL) */
    mov edi, 2
    lea rsi, [rsp - 16]
    xor edx, edx
    syscall
    restore
    ret
    .cfi_endproc
    .size agent_notify, . - agent_notify

/* One rule lets an unwinder through any stub. The stub's own `push` says where the real return
 * address is. The frame needs a CFA unlike its neighbours', so that is the stack pointer plus 4. */
    .p2align 4
    .cfi_startproc
    .cfi_personality 0x1b, on_unwind
    .cfi_def_cfa rsp, 4
    /* rsp = rsp + 8 * (rip % 16 >= 10) */
    .cfi_escape 0x16, 7, 11, 0x77, 0, 0x80, 0, 0x3f, 0x1a, 0x3a, 0x2a, 0x33, 0x24, 0x22
    /* rip is at stub + 10 + *(uint32_t *)(stub + 6), where stub = rip & -16 */
    .cfi_escape 0x10, 16, 13, 0x80, 0, 0x09, 0xf0, 0x1a, 0x12, 0x23, 6, 0x94, 4, 0x22, 0x23, 10
    .globl return_stubs
    .hidden return_stubs
return_stubs:
    .set index, 0
    .rept RETURN_STUBS
    call [rsp - 16]
    push [rip + return_addresses + 8 * index]
    .byte 0xe9                  /* always the long jump */
    .long agent_return - . - 4
    int3
    .set index, index + 1
    .endr
    .cfi_endproc

    .section .note.GNU-stack, "", @progbits
