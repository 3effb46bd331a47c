/* See gate.c. `struct registers` has 20 words, then vectors of 16 bytes. */
    .intel_syntax noprefix
    .set VECTORS, 160
    .set FRAME, VECTORS + 16 * 16

    .macro words operation, base
    .set at, 0
    .irp register, rax, rdx, rcx, rsi, rdi, r8, r9, r10, r11
    .ifc \operation, save
    mov [\base + at], \register
    .else
    mov \register, [\base + at]
    .endif
    .set at, at + 8
    .endr
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    .ifc \operation, save
    movups [\base + VECTORS + 16 * \number], xmm\number
    .else
    movups xmm\number, [\base + VECTORS + 16 * \number]
    .endif
    .endr
    .endm

    .text
/* Entered by a jump, with the gate's address pushed on top of the return address. */
    .globl gate_entry
    .type gate_entry, @function
gate_entry:
    .cfi_startproc
    .cfi_def_cfa_offset 16
    push rbp
    .cfi_def_cfa_offset 24
    .cfi_offset rbp, -24
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    sub rsp, FRAME
    and rsp, -16                /* callers of local functions need not have aligned it */
    words save, rsp
    mov rdi, [rbp + 8]
    mov rsi, rsp
    mov rdx, [rbp + 16]
    lea rcx, [rbp + 24]
    call gate_decide
    mov [rbp + 8], rax
    test rax, rax
    words load, rsp
    leave
    .cfi_def_cfa rsp, 16
    .cfi_restore rbp
    lea rsp, [rsp + 8]
    .cfi_def_cfa_offset 8
    jz 1f
    jmp [rsp - 8]               /* signals spare the 128 bytes below the stack pointer */
1:  ret
    .cfi_endproc
    .size gate_entry, . - gate_entry

    .globl gate_invoke
    .hidden gate_invoke
    .type gate_invoke, @function
gate_invoke:
    .cfi_startproc
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    push rbx
    .cfi_offset rbx, -24
    push rsi
    push r8
    mov rbx, rdi
    sub rsp, rcx
    and rsp, -16
1:  sub rcx, 8
    js 2f
    mov rax, [rdx + rcx]
    mov [rsp + rcx], rax
    jmp 1b
2:  words load, rbx
    call [rbp - 16]
    mov rcx, [rbp - 24]
    mov [rcx], rax
    mov [rcx + 8], rdx
    movups [rcx + VECTORS], xmm0
    movups [rcx + VECTORS + 16], xmm1
    mov rbx, [rbp - 8]
    leave
    .cfi_def_cfa rsp, 8
    ret
    .cfi_endproc
    .size gate_invoke, . - gate_invoke

    .section .note.GNU-stack, "", @progbits
