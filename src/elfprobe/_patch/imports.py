"""Import slots, and the symbols through which the loader fills them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator

from elfprobe._elf import constants as c
from elfprobe._elf import relocations
from elfprobe._elf.dynamic import DynamicSection
from elfprobe._elf.symbols import Symbol
from elfprobe._isa.interface import Isa
from elfprobe._patch.code import code_of
from elfprobe._process.modules import Module
from elfprobe._process.plan import Write

Read = Callable[[int, int], bytes]

_SYMBOL_SIZE, _ST_INFO, _ST_VALUE = 24, 4, 8


def slots_named(isa: Isa, module: Module, name: str) -> Iterator[tuple[int, Symbol]]:
    file = module.binary.file
    symbols = {symbol.index: symbol for symbol in code_of(module.binary).tables[0].search(name)}
    for _, sh_type, table in relocations.dynamic_tables(file) if symbols else ():
        for offset, index, kind, addend in relocations.decode(file, sh_type, table):
            if index in symbols and kind in isa.slot_relocations and not addend:
                yield module.bias + offset, symbols[index]


def slots_for(
    isa: Isa, modules: list[Module], home: Module, exported: Symbol, address: int, read: Read
) -> Iterator[int]:
    """The slots that are bound to a function, or that lazy binding will bind to it."""
    for module in modules:
        for slot, wanted in slots_named(isa, module, exported.name):
            value = int.from_bytes(read(slot, 8), "little")
            is_unbound = module.holds(value) and value != module.bias + wanted.value
            if value == address or (
                is_unbound and _binds_to(modules, wanted) == (home, exported.value)
            ):
                yield slot


def _binds_to(modules: Iterable[Module], wanted: Symbol) -> tuple[Module, int] | None:
    for module in modules:
        for symbol in code_of(module.binary).tables[0].hashed(wanted.name):
            is_version = symbol.version in (wanted.version, None) or (
                wanted.version is None and symbol.is_default_version
            )
            if symbol.section != "UND" and is_version:
                return module, symbol.value
    return None


def redirect_symbol(
    home: Module, symbol: Symbol, target: int, kind: int, read: Read
) -> tuple[Write, ...]:
    """Change a loaded library's own symbol, so that all later binding follows.

    That covers libraries loaded later, their constructors included, without hooking the loader.
    """
    table = DynamicSection(home.binary.file).values[c.DT_SYMTAB]
    entry = home.bias + table + symbol.index * _SYMBOL_SIZE
    info = read(entry + _ST_INFO, 1)
    value = struct.pack("Q", (target - home.bias) % 2**64)
    return (
        Write(entry + _ST_VALUE, struct.pack("Q", symbol.value), value),
        Write(entry + _ST_INFO, info, bytes([info[0] & 0xF0 | kind])),
    )
