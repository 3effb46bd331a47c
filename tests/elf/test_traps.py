"""Valid files that common readers get wrong."""

import re
import struct

import pytest

import elfprobe
from elfprobe._elf.symbols import SymbolTable
from support import run, writers


@pytest.fixture
def elf(elf_case):
    return lambda name: elfprobe.open(elf_case(name)).elf


@pytest.mark.parametrize(
    "name", ["plain", "sysv_hash", "versions_bfd", "relr", "android", "patchelf"]
)
def test_without_section_headers(elf, name):
    whole, bare = elf(f"{name}.so"), elf(f"{name}.no_sections.so")
    assert not bare.sections
    assert list(bare.dynamic_symbols) == list(whole.dynamic_symbols)
    assert bare.dynamic == whole.dynamic
    assert bare.build_id == whole.build_id
    assert sorted(each[:-1] for each in bare.relocations) == sorted(
        each[:-1] for each in whole.relocations
    )


def test_66000_sections(elf):
    many = elf("many_sections.o")
    assert len(many.sections) > 66_000
    for name in ("f0", "f65517", "f65999"):  # the second lies in section 0xfff1, like SHN_ABS
        assert many.sections[many.find_symbol(name).section].name == f".t{name[1:]}"


@pytest.mark.parametrize(
    ("packed", "plain"),
    [("relr.so", "unpacked.so"), ("android.so", "unpacked.so"), ("crel.o", "rela.o")],
)
def test_packed_relocations_expand(elf, packed, plain):
    def meaning(file):
        table = file.find_symbol("table").value
        return sorted(
            (each.type, each.symbol or "", each.offset - table if "RELATIVE" in each.type else 0)
            for each in file.relocations
        )

    assert len(elf(packed).relocations) > 100
    assert meaning(elf(packed)) == meaning(elf(plain))


@pytest.mark.parametrize(
    "name",
    ["android.so", "crel.o", "mips64el-linux-gnuabi64.cross.o", "mips64-linux-gnuabi64.cross.o"],
)
def test_relocations_equal_llvm(elf_case, name):
    text = run("llvm-readobj-19", "-r", elf_case(name)).replace("/R_MIPS_NONE", "")
    expected = re.findall(r"^ +0x(\w+) (R_\S+) (\S+) 0x(\w+)", text, re.MULTILINE)
    assert expected
    assert [
        (f"{each.offset:X}", each.type, each.symbol or "-", f"{each.addend % 2**64:X}")
        for each in elfprobe.open(elf_case(name)).elf.relocations
    ] == expected


def test_notes_aligned_to_8(elf):
    notes = [note for note in elf("aligned_notes.so").notes if note.name == "DEMO"]
    assert [(note.type, note.data) for note in notes] == [
        ("0x101", b"\x11" * 4),
        ("0x102", b"\x22" * 8),
    ]


def test_names_that_are_not_utf8_stay_distinct(elf):
    names = {"café", "caf\udce9"}
    assert names <= {symbol.name for symbol in elf("names.so").dynamic_symbols}
    assert all(map(elf("names.so").has_symbol, names))
    assert not elf("names.so").has_symbol("caf\udce7")


@pytest.mark.parametrize("name", ["versions_bfd.so", "versions_lld.so"])
def test_a_bare_name_means_the_default_version(elf, name):
    library = elf(name)
    assert library.find_symbol("api").version == "V2"
    assert library.find_symbol("api").value == library.find_symbol("api_new").value
    assert library.find_symbol("api@V1").value == library.find_symbol("api_old").value
    assert library.find_symbol("api@@V1") is None


@pytest.mark.parametrize("name", ["plain.so", "sysv_hash.so"])
def test_has_symbol(elf, name, monkeypatch):
    library = elf(name)
    assert library.has_symbol(lambda name: name.startswith("private"))
    assert not library.has_symbol(lambda name: name.startswith("absent"))
    monkeypatch.setattr(SymbolTable, "__iter__", None)
    assert library.has_symbol("private_fn")
    assert library.has_symbol("puts")
    assert not any(map(library.has_symbol, ["absent", "lic_fn", "public", "", "a\0b"]))
    monkeypatch.setattr(SymbolTable, "search", lambda *_: [])
    assert library.has_symbol("public_fn")


def test_symbol_tables_are_sequences(elf):
    symbols = elf("plain.so").symbols
    assert symbols[-1] == list(symbols)[-1]
    assert symbols[2:7:2] == list(symbols)[2:7:2]
    with pytest.raises(IndexError):
        symbols[len(symbols)]


@pytest.mark.parametrize("machine", [3, 8, 20, 21, 22, 23, 40, 43, 50, 62, 183, 224, 243, 258])
def test_relocation_type_names_equal_readelf(tmp_path, machine):
    bits, count, layout = (64, 1100, "<QQq") if machine == 183 else (32, 256, "<IIi")
    table = b"".join(struct.pack(layout, 0, r_type, 0) for r_type in range(count))
    (tmp_path / "r.o").write_bytes(writers.elf([(".rela", 4, table)], machine, bits))
    ours = [each.type for each in elfprobe.open(tmp_path / "r.o").elf.relocations]
    theirs = re.findall(
        r"^0+ +(\w+) (R_\w+)", run("readelf", "-rW", tmp_path / "r.o"), re.MULTILINE
    )
    named = [
        (ours[int(number, 16)], name) for number, name in theirs if ours[int(number, 16)][0] == "R"
    ]
    assert len(named) > 10
    assert all(our_name == name for our_name, name in named)
