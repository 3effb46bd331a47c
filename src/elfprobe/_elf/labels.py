"""Display names for ELF's numbers, spelled as readelf spells them. Unknown ones show in hex."""

from __future__ import annotations

import os
from functools import cache

from elfprobe._elf import constants as c


def _numbered(text: str) -> dict[int, str]:
    """Read `A B 10=C D` as an enumeration: a name without a number follows the one before."""
    names = {}
    number = 0
    for word in text.split():
        start, _, name = word.rpartition("=")
        number = int(start, 0) if start else number
        names[number] = name
        number += 1
    return names


_FILE_TYPES = _numbered("NONE REL EXEC DYN CORE")
_MACHINES = _numbered("""
    none 2=sparc i386 m68k 8=mips 15=parisc 18=sparc32plus 20=ppc ppc64 s390 spu 40=arm 42=sh
    sparc64 50=ia64 62=x86_64 83=avr 94=xtensa 105=msp430 164=hexagon 183=aarch64 190=cuda
    205=intelgt 224=amdgpu 243=riscv 247=bpf 258=loongarch 0x9026=alpha
""")
_SECTION_TYPES = _numbered("""
    NULL PROGBITS SYMTAB STRTAB RELA HASH DYNAMIC NOTE NOBITS REL SHLIB DYNSYM 14=INIT_ARRAY
    FINI_ARRAY PREINIT_ARRAY GROUP SYMTAB_SHNDX RELR 0x40000014=CREL 0x60000001=ANDROID_REL
    ANDROID_RELA 0x6fff4c00=LLVM_ODRTAB LLVM_LINKER_OPTIONS 0x6fff4c03=LLVM_ADDRSIG
    LLVM_DEPENDENT_LIBRARIES LLVM_SYMPART LLVM_PART_EHDR LLVM_PART_PHDR
    0x6fff4c09=LLVM_CALL_GRAPH_PROFILE LLVM_BB_ADDR_MAP LLVM_OFFLOADING LLVM_LTO
    0x6fffff00=ANDROID_RELR 0x6ffffff4=GNU_SFRAME GNU_ATTRIBUTES GNU_HASH GNU_LIBLIST
    0x6ffffffd=VERDEF VERNEED VERSYM
""")
_MACHINE_SECTION_TYPES = {
    c.EM_X86_64: "0x70000001=X86_64_UNWIND",
    c.EM_ARM: "0x70000001=ARM_EXIDX ARM_PREEMPTMAP ARM_ATTRIBUTES",
    c.EM_AARCH64: "0x70000003=AARCH64_ATTRIBUTES",
    c.EM_RISCV: "0x70000003=RISCV_ATTRIBUTES",
    c.EM_IA_64: "0x70000000=IA_64_EXT IA_64_UNWIND",
    c.EM_MIPS: """0x70000006=MIPS_REGINFO 0x7000000d=MIPS_OPTIONS 0x7000001e=MIPS_DWARF
        0x7000002a=MIPS_ABIFLAGS MIPS_XHASH""",
    c.EM_CUDA: """0x70000000=CUDA_INFO CUDA_CALLGRAPH CUDA_PROTOTYPE CUDA_RESOLVED_RELA
        0x70000007=CUDA_GLOBAL CUDA_GLOBAL_INIT CUDA_LOCAL CUDA_SHARED CUDA_RELOCINFO
        0x70000086=CUDA_COMPAT_INFO""",
}
_SEGMENT_TYPES = _numbered("""
    NULL LOAD DYNAMIC INTERP NOTE SHLIB PHDR TLS
    0x6474e550=GNU_EH_FRAME GNU_STACK GNU_RELRO GNU_PROPERTY GNU_SFRAME
""")
_MACHINE_SEGMENT_TYPES = {
    c.EM_ARM: "0x70000001=EXIDX",
    c.EM_RISCV: "0x70000003=RISCV_ATTRIBUTES",
    c.EM_IA_64: "0x70000001=IA_64_UNWIND",
    c.EM_MIPS: "0x70000000=REGINFO RTPROC OPTIONS ABIFLAGS",
}
_DYNAMIC_TAGS = _numbered("""
    NULL NEEDED PLTRELSZ PLTGOT HASH STRTAB SYMTAB RELA RELASZ RELAENT STRSZ SYMENT INIT FINI
    SONAME RPATH SYMBOLIC REL RELSZ RELENT PLTREL DEBUG TEXTREL JMPREL BIND_NOW INIT_ARRAY
    FINI_ARRAY INIT_ARRAYSZ FINI_ARRAYSZ RUNPATH FLAGS 32=PREINIT_ARRAY PREINIT_ARRAYSZ
    SYMTAB_SHNDX RELRSZ RELR RELRENT 0x6000000f=ANDROID_REL ANDROID_RELSZ ANDROID_RELA
    ANDROID_RELASZ 0x6fffe000=ANDROID_RELR ANDROID_RELRSZ 0x6fffe003=ANDROID_RELRENT
    0x6ffffdf5=GNU_PRELINKED 0x6ffffdf8=CHECKSUM 0x6ffffef5=GNU_HASH TLSDESC_PLT TLSDESC_GOT
    0x6ffffefa=CONFIG DEPAUDIT AUDIT 0x6ffffff0=VERSYM 0x6ffffff9=RELACOUNT RELCOUNT FLAGS_1
    VERDEF VERDEFNUM VERNEED VERNEEDNUM 0x7ffffffd=AUXILIARY 0x7fffffff=FILTER
""")
_MACHINE_DYNAMIC_TAGS = {
    c.EM_X86_64: "0x70000000=X86_64_PLT X86_64_PLTSZ 0x70000003=X86_64_PLTENT",
    c.EM_PPC: "0x70000000=PPC_GOT PPC_OPT",
    c.EM_PPC64: "0x70000000=PPC64_GLINK PPC64_OPD PPC64_OPDSZ PPC64_OPT",
    c.EM_AARCH64: """0x70000001=AARCH64_BTI_PLT 0x70000003=AARCH64_PAC_PLT
        0x70000005=AARCH64_VARIANT_PCS""",
    c.EM_MIPS: """0x70000001=MIPS_RLD_VERSION 0x70000005=MIPS_FLAGS MIPS_BASE_ADDRESS
        0x7000000a=MIPS_LOCAL_GOTNO 0x70000011=MIPS_SYMTABNO MIPS_UNREFEXTNO MIPS_GOTSYM
        0x70000016=MIPS_RLD_MAP 0x70000032=MIPS_PLTGOT 0x70000035=MIPS_RLD_MAP_REL""",
}
_NOTE_TYPES = {
    "GNU": """1=NT_GNU_ABI_TAG NT_GNU_HWCAP NT_GNU_BUILD_ID NT_GNU_GOLD_VERSION
        NT_GNU_PROPERTY_TYPE_0""",
    "CORE": """1=NT_PRSTATUS NT_FPREGSET NT_PRPSINFO 6=NT_AUXV 0x46494c45=NT_FILE
        0x53494749=NT_SIGINFO""",
    "LINUX": "0x202=NT_X86_XSTATE",
    "AMDGPU": "32=NT_AMDGPU_METADATA",
    "FDO": "0xcafe1a7e=FDO_PACKAGING_METADATA",
    "Go": "4=GO_BUILDID",
    "SPUNAME": "1=NT_SPU_NAME",
    "stapsdt": "3=NT_STAPSDT",
}
_SYMBOL_TYPES = _numbered("NOTYPE OBJECT FUNC SECTION FILE COMMON TLS 10=IFUNC")
_SYMBOL_BINDS = _numbered("LOCAL GLOBAL WEAK 10=UNIQUE")


def _label(names: dict[int, str], number: int, machine_specific: str = "") -> str:
    return names.get(number) or _numbered(machine_specific).get(number) or hex(number)


SYMBOL_TYPE_OF_INFO = [_label(_SYMBOL_TYPES, number) for number in range(16)] * 16
SYMBOL_BIND_OF_INFO = [_label(_SYMBOL_BINDS, st_info >> 4) for st_info in range(256)]


def file_type(e_type: int) -> str:
    return _label(_FILE_TYPES, e_type)


def machine(e_machine: int, is_little_endian: bool) -> str:
    if e_machine == c.EM_PPC64 and is_little_endian:
        return "ppc64le"
    return _label(_MACHINES, e_machine)


def section_type(e_machine: int, sh_type: int) -> str:
    return _label(_SECTION_TYPES, sh_type, _MACHINE_SECTION_TYPES.get(e_machine, ""))


def segment_type(e_machine: int, p_type: int) -> str:
    return _label(_SEGMENT_TYPES, p_type, _MACHINE_SEGMENT_TYPES.get(e_machine, ""))


def dynamic_tag(e_machine: int, d_tag: int) -> str:
    return _label(_DYNAMIC_TAGS, d_tag, _MACHINE_DYNAMIC_TAGS.get(e_machine, ""))


def note_type(owner: str, n_type: int) -> str:
    return _label({}, n_type, _NOTE_TYPES.get(owner, ""))


def relocation_type(e_machine: int, is_64: bool, r_type: int) -> str:
    names = _relocation_types(e_machine)
    if e_machine == c.EM_MIPS and is_64:
        steps = [r_type & 0xFF, r_type >> 8 & 0xFF, r_type >> 16 & 0xFF]
        while len(steps) > 1 and not steps[-1]:
            steps.pop()
        return "/".join(_label(names, step) for step in steps)
    return _label(names, r_type)


def relative_relocation(e_machine: int) -> int:
    """The type that every RELR entry stands for."""
    names = _relocation_types(e_machine)
    plain = (number for number, name in names.items() if name.split("_")[-1] == "RELATIVE")
    return max(plain, default=0)


@cache
def _relocation_types(e_machine: int) -> dict[int, str]:
    with open(os.path.join(os.path.dirname(__file__), "relocation_types.txt")) as table:
        paragraphs = table.read().split("\n\n")
    for paragraph in paragraphs[1:]:
        number, prefix, names = paragraph.split(maxsplit=2)
        if int(number) == e_machine:
            return {value: prefix + name for value, name in _numbered(names).items()}
    return {}
