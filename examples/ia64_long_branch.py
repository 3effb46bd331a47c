"""Write eight IA-64 programs that branch across the address space.

Each takes, or must not take, one `brl` between two far-apart blobs. It exits 0 if the right
code ran, and 2 if not.
"""

import argparse
import itertools
import struct
from pathlib import Path

from elfprobe import Ia64Bundle

ENTRY, LOW, HIGH = 0x4000000000000100, 0x6000000000000180, 0x7FFFFFFF00000200
PASSED, FAILED = 0, 2
PREDICATE = 15

NOP = 1 << 27
ALLOC_ONE_OUTPUT = 1 << 37 | 6 << 33 | 1 << 13 | 2 << 6  # alloc r2 = ar.pfs, 0, 0, 1, 0
STATUS_FROM_R8 = 8 << 37 | 2 << 34 | 8 << 20 | 32 << 6  # mov r32 = r8
SYSTEM_CALL = 1 << 36  # break.i 0x100000
SYS_EXIT = 1025


def mii(*slots):
    bundle = Ia64Bundle(bytes(16)).with_bits(0, 5, 1)
    for start, instruction in zip((5, 46, 87), slots, strict=True):
        bundle = bundle.with_bits(start, 41, instruction)
    return bundle


def move(register, value):
    """The middle slot of an epilogue is `mov r8 = value`: aim it at another register."""
    return Ia64Bundle.returning(value).with_bits(52, 7, register).bits(46, 41)


EXIT = [
    mii(ALLOC_ONE_OUTPUT, NOP, NOP),
    mii(STATUS_FROM_R8, move(15, SYS_EXIT), NOP),
    mii(NOP, SYSTEM_CALL, NOP),
]


def segments(is_call, taken, source, target):
    if_taken, if_not = (PASSED, FAILED) if taken else (FAILED, PASSED)
    link = 0 if is_call else None
    branch = Ia64Bundle.brl(source, target, link=link, predicate=PREDICATE, taken=taken)
    # Enter a call test without setting b0, or a stale return address would hide a wrong opcode.
    enter = Ia64Bundle.brl(ENTRY + 16, source, link=None if is_call else 0)
    return {
        ENTRY: [mii(NOP, move(8, if_not), NOP), enter, *EXIT],
        source: [branch, *(EXIT if is_call else [Ia64Bundle.returning(if_not)])],
        target: [Ia64Bundle.returning(if_taken)],
    }


def elf_file(blobs):
    """One executable segment for each blob, at the offset that its address has in a page."""
    ident, executable, machine, flags = b"\x7fELF\2\1\1", 2, 50, 0x10
    fields = (ident, executable, machine, 1, ENTRY, 64, 0, flags, 64, 56, len(blobs), 0, 0, 0)
    headers, body = struct.pack("<16sHHIQQQI6H", *fields), b""
    for address, bundles in sorted(blobs.items()):
        code, offset = b"".join(map(bytes, bundles)), address % 0x10000
        headers += struct.pack(
            "<II6Q", 1, 5, offset, address, address, len(code), len(code), 0x10000
        )
        body = body.ljust(offset, b"\0") + code
    return headers + body[len(headers) :]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=".")
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)
directions = {"forward": (LOW, HIGH), "backward": (HIGH, LOW)}
for kind, taken, direction in itertools.product(("call", "cond"), (True, False), directions):
    path = folder / f"{kind}_{str(taken).lower()}_{direction}.elf"
    path.write_bytes(elf_file(segments(kind == "call", taken, *directions[direction])))
    print(path)
