"""A file of every kind that elfprobe reads, to damage."""

import zipfile

import zstandard

import elfprobe
from support import CUDA, SPU, writers

ELF_CASES = [
    *(
        "plain.no_sections.so",
        "sysv_hash.no_sections.so",
        "versions_bfd.so",
        "relr.so",
        "android.so",
    ),
    *(
        "crel.o",
        "mips64el-linux-gnuabi64.cross.o",
        "powerpc-linux-gnu.cross.so",
        "regular.a",
        "thin.a",
    ),
    *(
        "inlined.o",
        "dwarf2.so",
        "no_aranges.so",
        "wide5.so",
        "compressed_zstd.so",
        "compressed_zlib-gnu.so",
    ),
    *("dwz.so", "split5.so", "linked.so", "minidebug.so", "descriptors.so"),
]
AMD_CASES = ["plain.hipfb", "compressed.so", "packaged.bin", "rdc.o", "v5.hsaco"]
STORED = ["sm_90.cubin", "cuda11.cubin", "lz4.fatbin", "zstd.fatbin", "relocatable.o"]
MADE = {
    "wheel": lambda: writers.zip_of({"a/b.so": (CUDA / "sm_90a.cubin").read_bytes(), "c": b"text"}),
    "lzma zip": lambda: writers.zip_of({"b.so": writers.elf()}, zipfile.ZIP_LZMA),
    "bzip2 zip": lambda: writers.zip_of({"b.so": writers.elf()}, zipfile.ZIP_BZIP2),
    "hidden": lambda: writers.elf(
        [(".data", 1, zstandard.compress((CUDA / "sm_90a.cubin").read_bytes()))]
    ),
    "lines": lambda: elfprobe.open(f"{CUDA}/lineinfo.fatbin::sm_80").read(),
    "ptx": lambda: elfprobe.open(f"{CUDA}/zstd.fatbin::compute_80").read(),
    "overlays": lambda: elfprobe.open(f"{SPU}/cell_host::@0x1900").read(),
    "cell": (SPU / "cell_host").read_bytes,
}
NAMES = [*ELF_CASES, *AMD_CASES, *STORED, *MADE]


def contents(name, elf_case, amd_case):
    if name in MADE:
        return MADE[name]()
    return (
        CUDA / name if name in STORED else (elf_case if name in ELF_CASES else amd_case)(name)
    ).read_bytes()
