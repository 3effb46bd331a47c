/* Every scratch register is preserved: callers of local functions may keep values in them. */
    .intel_syntax noprefix
    .set SAVED, 72
    .set MODE_SHIFT, 17         /* as in agent.h */
    .set COUNTED, 1
    .set TIMED, 2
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

    .text
/* A probe jumps here, having pushed the function's body and then its own number. */
    .globl agent_enter
    .type agent_enter, @function
agent_enter:
    .cfi_startproc
    .cfi_def_cfa_offset 24
    push rdi
    .cfi_adjust_cfa_offset 8
    mov edi, [rsp + 8]
    shr edi, MODE_SHIFT
    cmp edi, TIMED
    lea rdi, [rsp + 8]
    jne .Lnot_timed
    call open_quickly
.Lanswered:
    pop rdi
    .cfi_adjust_cfa_offset -8
    cmp qword ptr [rsp], 0
    js .Lslowly
.Lgo_on:
    jnz .Lthrough_stub
    .cfi_remember_state
    lea rsp, [rsp + 16]
    .cfi_def_cfa_offset 8
    jmp [rsp - 8]               /* signals spare the 128 bytes below the stack pointer */
    .cfi_restore_state
.Lthrough_stub:
    lea rsp, [rsp + 24]         /* the stub calls the body, so that calls and returns stay paired */
    .cfi_def_cfa_offset 0
    jmp [rsp - 24]
    .cfi_def_cfa_offset 32
.Lnot_timed:
    cmp dword ptr [rdi], TIMED << MODE_SHIFT
    jae .Lunusual
    cmp dword ptr [rdi], COUNTED << MODE_SHIFT
    jb .Lunusual
    call count_quickly
    jmp .Lanswered
.Lunusual:
    pop rdi
    .cfi_def_cfa_offset 24
.Lslowly:
    save
    mov edi, [rsp + SAVED]
    mov rsi, [rsp + SAVED + 16]
    lea rdx, [rsp + SAVED + 16]
    mov rcx, rsp
    call on_entry
    mov [rsp + SAVED], rax
    test rax, rax
    restore
    jmp .Lgo_on
    .cfi_endproc
    .size agent_enter, . - agent_enter

agent_return:
    .cfi_startproc
    push rdi
    push rdi
    .cfi_adjust_cfa_offset 16
    lea rdi, [rsp + 8]
    call close_quickly
    cmp qword ptr [rsp + 8], 0
    pop rdi
    .cfi_adjust_cfa_offset -8
    lea rsp, [rsp + 8]
    .cfi_adjust_cfa_offset -8
    jnz 1f
    ret
1:  save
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
    .cfi_def_cfa rsp, 4
    /* rsp = rsp + 8 * (rip % 16 >= 10) */
    .cfi_escape 0x16, 7, 11, 0x77, 0, 0x80, 0, 0x3f, 0x1a, 0x3a, 0x2a, 0x33, 0x24, 0x22
    /* rip is at stub + 10 + *(uint32_t *)(stub + 6), where stub = rip & -16 */
    .cfi_escape 0x10, 16, 13, 0x80, 0, 0x09, 0xf0, 0x1a, 0x12, 0x23, 6, 0x94, 4, 0x22, 0x23, 10
    .globl return_stubs
    .hidden return_stubs
return_stubs:
    .set index, 0
    .rept 65536
    call [rsp - 16]
    push [rip + return_addresses + 8 * index]
    .byte 0xe9                  /* always the long jump */
    .long agent_return - . - 4
    int3
    .set index, index + 1
    .endr
    .cfi_endproc

    .section .note.GNU-stack, "", @progbits
