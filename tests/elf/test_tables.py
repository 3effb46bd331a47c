"""Every table of ordinary files, of each class and byte order, against readelf."""

import re

import pytest

import elfprobe
from support import CUDA, run

TARGETS = [
    "i386-linux-gnu",
    "armv7-linux-gnueabihf",
    "aarch64-linux-gnu",
    "powerpc-linux-gnu",
    "powerpc64-linux-gnu",
    "s390x-linux-gnu",
    "riscv64-linux-gnu",
]
CASES = [
    "plain.so",
    "pointers.o",
    "sysv_hash.so",
    "patchelf.so",
    "versions_bfd.so",
    "versions_lld.so",
]
CASES += [f"{target}.cross.{suffix}" for target in TARGETS for suffix in ("o", "so")]


@pytest.fixture(params=CASES)
def path(request, elf_case):
    return elf_case(request.param)


def readelf(flag, path, pattern):
    return re.findall(pattern, run("readelf", "-W", flag, path), re.MULTILINE)


def test_header(path):
    fields = dict(readelf("-h", path, r"^  (.*?): +(.*)"))
    header = elfprobe.open(path).elf.header
    assert f"ELF{header.bits}" == fields["Class"]
    assert f"{header.byte_order} endian" in fields["Data"]
    assert header.type == fields["Type"].split()[0]
    assert header.entry == int(fields["Entry point address"], 16)
    assert header.flags == int(fields["Flags"].split(",")[0], 16)


def test_sections(path):
    rows = readelf("-S", path, r"^  \[ *[1-9]\d*\] (\S+) +(\S+) +(\w+) (\w+) (\w+)")
    sections = elfprobe.open(path).elf.sections[1:]
    assert [(each.name, each.address, each.offset, each.size) for each in sections] == [
        (name, *(int(number, 16) for number in numbers)) for name, _, *numbers in rows
    ]
    for section, (_, label, *_) in zip(sections, rows, strict=True):
        assert section.type == label or label.startswith("LOOS")


def test_segments(path):
    rows = readelf("-l", path, r"^  (\S+) +0x(\w+) 0x(\w+) 0x\w+ 0x(\w+) 0x(\w+)")
    segments = elfprobe.open(path).elf.segments
    assert [
        (each.type[:14], each.offset, each.address, each.file_size, each.memory_size)
        for each in segments
    ] == [(label, *(int(number, 16) for number in numbers)) for label, *numbers in rows]


def test_symbols(path):
    pattern = r"^ *(\d+): (\w+) +(\d+) (\w+) +(\w+) +\w+ (?:\[.*\])? *(\w+) ?(\S*)"
    elf = elfprobe.open(path).elf

    def spelled(symbol):
        if symbol.type == "SECTION":
            return elf.sections[symbol.section].name
        if symbol.version in (None, symbol.name):
            return symbol.name.strip()
        return symbol.name + ("@@" if symbol.is_default_version else "@") + symbol.version

    assert sorted(
        (each.index, each.value, each.size, each.type, each.bind, str(each.section), spelled(each))
        for each in [*elf.dynamic_symbols, *elf.symbols]
    ) == sorted(
        (int(index), int(value, 16), int(size), *rest)
        for index, value, size, *rest in readelf("-s", path, pattern)
    )


def test_dynamic_entries(path):
    rows = readelf("-d", path, r"^ 0x\w+ \((\w+)\) *(?:.*\[(.*)\])?")
    elf = elfprobe.open(path).elf
    assert [(entry.tag, entry.name or "") for entry in elf.dynamic] == rows
    assert elf.needed == [name for tag, name in rows if tag == "NEEDED"]


def test_relocations(path):
    pattern = r"^(\w{8,}) +\w+ (R_\w+) *(?:\w+ +([^\s@]+)\S*)? *([+-]? ?\w+)?$"
    assert [
        (each.offset, each.type, each.symbol and each.symbol.strip(), each.addend)
        for each in elfprobe.open(path).elf.relocations
    ] == [
        (
            int(offset, 16),
            label,
            symbol or None,
            int(addend.replace(" ", ""), 16) if addend else None,
        )
        for offset, label, symbol, addend in readelf("-r", path, pattern)
    ]


def test_build_id(elf_case):
    path = elf_case("plain.so")
    assert [elfprobe.open(path).elf.build_id] == readelf("-n", path, r"Build ID: (\w+)")
    assert elfprobe.open(elf_case("pointers.o")).elf.build_id is None


def test_section_data(elf_case):
    sections = {each.name: each for each in elfprobe.open(elf_case("plain.so")).elf.sections}
    assert b"hello\0" in sections[".rodata"].read()
    assert sections[".bss"].size > 0
    assert sections[".bss"].read() == b""


def test_opens_bytes_and_offsets(tmp_path):
    data = (CUDA / "linked.so").read_bytes()
    (tmp_path / "blob").write_bytes(b"x" * 0x123 + data + b"trailer")
    expected = list(elfprobe.open(CUDA / "linked.so").elf.dynamic_symbols)
    embedded = elfprobe.open(tmp_path / "blob", offset=0x123)
    assert embedded.read() == data
    assert embedded.locator == f"{tmp_path}/blob::@0x123"
    for image in (elfprobe.open(data), embedded, elfprobe.open(embedded.locator)):
        assert list(image.elf.dynamic_symbols) == expected
    with pytest.raises(elfprobe.FormatError, match="no ELF image starts there"):
        elfprobe.open(tmp_path / "blob", offset=0x122)
