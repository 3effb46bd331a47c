/* See gate.c. `struct registers` has 20 words, then vectors of 16 bytes. */
    .set VECTORS, 160
    .set FRAME, VECTORS + 32 * 16

    .macro words operation, base
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 18
    \operation x\number, [\base, 8 * \number]
    .endr
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    \operation q\number, [\base, VECTORS + 16 * \number]
    .endr
    .endm

    .text
/* Entered by a jump, with the gate's address in x17. */
    .globl gate_entry
    .type gate_entry, %function
gate_entry:
    .cfi_startproc
    hint 34                     /* bti c */
    stp x29, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    mov x29, sp
    .cfi_def_cfa_register x29
    sub sp, sp, FRAME
    words str, sp
    mov x0, x17
    mov x1, sp
    mov x2, x30
    add x3, x29, 16
    bl gate_decide
    mov x16, x0
    words ldr, sp
    mov sp, x29
    ldp x29, x30, [sp], 16
    .cfi_def_cfa sp, 0
    .cfi_restore x29
    .cfi_restore x30
    cbz x16, 1f
    br x16
1:  ret
    .cfi_endproc
    .size gate_entry, . - gate_entry

    .globl gate_invoke
    .hidden gate_invoke
    .type gate_invoke, %function
gate_invoke:
    .cfi_startproc
    stp x29, x30, [sp, -32]!
    .cfi_def_cfa_offset 32
    .cfi_offset x29, -32
    .cfi_offset x30, -24
    mov x29, sp
    .cfi_def_cfa_register x29
    str x4, [x29, 16]
    mov x16, x1
    mov x17, x0
    sub x5, sp, x3
    and sp, x5, -16
1:  subs x3, x3, 8
    b.mi 2f
    ldr x5, [x2, x3]
    str x5, [sp, x3]
    b 1b
2:  words ldr, x17
    blr x16
    ldr x17, [x29, 16]
    stp x0, x1, [x17]
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7
    str q\number, [x17, VECTORS + 16 * \number]
    .endr
    mov sp, x29
    ldp x29, x30, [sp], 32
    .cfi_def_cfa sp, 0
    ret
    .cfi_endproc
    .size gate_invoke, . - gate_invoke

    .section .note.GNU-stack, "", %progbits
