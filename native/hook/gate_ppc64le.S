/* See gate.c. `struct registers` has 20 words, then vectors of 16 bytes. ELFv2 only. */
    .abiversion 2
    .set VECTORS, 160
    .set HEADER, 32
    .set PARAMETERS, HEADER + 64    /* the first argument that has no register */
    .set FRAME, PARAMETERS + VECTORS + 13 * 16 + 16

    .macro words integer, floating, offset, base
    .irp number, 3, 4, 5, 6, 7, 8, 9, 10
    \integer \number, \offset + 8 * (\number - 3)(\base)
    .endr
    .irp number, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13
    \floating \number, \offset + VECTORS + 16 * (\number - 1)(\base)
    .endr
    .endm

    .text
/* Entered by a jump, with its own address in r12 and the gate's in r11. */
    .globl gate_entry
    .type gate_entry, @function
gate_entry:
    .cfi_startproc
    addis 2, 12, .TOC. - gate_entry@ha
    addi 2, 2, .TOC. - gate_entry@l
    mflr 0
    std 0, 16(1)
    stdu 1, -FRAME(1)
    .cfi_def_cfa_offset FRAME
    .cfi_offset lr, 16
    words std, stfd, PARAMETERS, 1
    mr 3, 11
    addi 4, 1, PARAMETERS
    mr 5, 0
    addi 6, 1, FRAME + PARAMETERS
    bl gate_decide
    nop
    mr. 12, 3
    words ld, lfd, PARAMETERS, 1
    addi 1, 1, FRAME
    .cfi_def_cfa_offset 0
    ld 0, 16(1)
    mtlr 0
    beqlr
    mtctr 12
    bctr
    .cfi_endproc
    .size gate_entry, . - gate_entry

    .globl gate_invoke
    .hidden gate_invoke
    .type gate_invoke, @function
gate_invoke:
    .cfi_startproc
    mflr 0
    std 0, 16(1)
    std 31, -8(1)
    std 7, -16(1)
    mr 31, 1
    .cfi_def_cfa 31, 0
    .cfi_offset lr, 16
    .cfi_offset 31, -8
    addi 0, 6, PARAMETERS + 16 + 15
    clrrdi 0, 0, 4
    neg 0, 0
    stdux 1, 1, 0
    std 2, 24(1)
    addi 8, 1, PARAMETERS
1:  addic. 6, 6, -8
    blt 2f
    ldx 0, 5, 6
    stdx 0, 8, 6
    b 1b
2:  mr 11, 3
    mr 12, 4
    mtctr 12
    words ld, lfd, 0, 11
    bctrl
    ld 2, 24(1)
    ld 11, -16(31)
    words std, stfd, 0, 11
    mr 1, 31
    .cfi_def_cfa 1, 0
    ld 31, -8(1)
    ld 0, 16(1)
    mtlr 0
    blr
    .cfi_endproc
    .size gate_invoke, . - gate_invoke

    .section .note.GNU-stack, "", @progbits
