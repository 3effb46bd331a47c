"""Names for PLT stubs, which no symbol table lists."""

from __future__ import annotations

import re
from collections.abc import Iterator
from struct import Struct

from elfprobe._elf import constants as c
from elfprobe._elf import relocations
from elfprobe._elf.dynamic import DynamicSection
from elfprobe._elf.file import ElfFile
from elfprobe._elf.symbols import dynamic_symbols

_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
# An optional endbr and bnd, then jmp *slot.
_X86_STUB = re.compile(rb"(?s)(?:\xf3\x0f\x1e[\xfa\xfb])?\xf2?\xff([\x25\xa3])(....)")
_AARCH64_PAIR = Struct("<II")
_BTI_C = b"\x5f\x24\x03\xd5"


def stubs(file: ElfFile) -> Iterator[tuple[int, int, str]]:
    """Yield (address, size, name). Each stub is read to learn which slot it jumps through."""
    decode = {c.EM_X86_64: _x86, c.EM_386: _x86, c.EM_AARCH64: _aarch64}.get(file.machine)
    sections = list(filter(None, map(file.section_named, _SECTIONS)))
    if not decode or not sections:
        return
    found = [
        stub for each in sections for stub in decode(file, bytes(file.stored(each)), each.sh_addr)
    ]
    names = _slot_names(file, {slot for _, _, slot in found})
    yield from (
        (address, size, f"{names[slot]}@plt") for address, size, slot in found if slot in names
    )


def _slot_names(file: ElfFile, slots: set[int]) -> dict[int, str]:
    symbols = dynamic_symbols(file)
    names, resolvers = {}, {}
    for _, sh_type, table in relocations.dynamic_tables(file):
        for offset, symbol, _, addend in relocations.decode(file, sh_type, table):
            if offset in slots and 0 < symbol < len(symbols):
                names[offset] = symbols[symbol].name
            elif offset in slots:
                resolvers[offset] = addend
    if resolvers:
        ifuncs = {each.value: each.name for each in symbols if each.type == "IFUNC"}
        names |= {slot: ifuncs[address] for slot, address in resolvers.items() if address in ifuncs}
    return names


def _x86(file: ElfFile, code: bytes, start: int) -> Iterator[tuple[int, int, int]]:
    got = DynamicSection(file).values.get(c.DT_PLTGOT, 0)
    for offset in range(0, len(code), 8):
        if stub := _X86_STUB.match(code, offset):
            base = start + stub.end() if file.machine == c.EM_X86_64 else got * (stub[1] == b"\xa3")
            size = 8 if code[offset + 6 : offset + 8] == b"\x66\x90" else 16
            yield start + offset, size, base + int.from_bytes(stub[2], "little", signed=True)


def _aarch64(file: ElfFile, code: bytes, start: int) -> Iterator[tuple[int, int, int]]:
    for offset in range(0, len(code) - 7, 4):
        adrp, ldr = _AARCH64_PAIR.unpack_from(code, offset)
        if adrp & 0x9F00001F == 0x90000010 and ldr & 0xFFC003FF == 0xF9400211:  # x16, then x17
            pages = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
            page = ((start + offset >> 12) + pages - (pages >> 20 << 21)) << 12
            pad = 4 * (code[offset - 4 : offset] == _BTI_C)
            yield start + offset - pad, 16 + pad, page + (ldr >> 10 & 0xFFF) * 8
