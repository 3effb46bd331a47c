"""The device code inside a host ELF file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from elfprobe._containers import fatbin
from elfprobe._containers.entry import Entry
from elfprobe._elf import constants as c
from elfprobe._elf.file import ElfFile


def entries(file: ElfFile) -> Iterator[Entry]:
    return numbered(_announced(file))


def numbered(containers: Iterable[Entry]) -> Iterator[Entry]:
    """Containers have no names, so count them: fatbin0, fatbin1."""
    counts = Counter[str]()
    for entry in containers:
        yield entry._replace(step=f"{entry.step}{counts[entry.step]}")
        counts[entry.step] += 1


def _announced(file: ElfFile) -> Iterator[Entry]:
    # A device link reads __nv_relfatbin and writes .nv_fatbin, and the host link keeps both.
    is_linked = file.header.e_type != c.ET_REL and ".nv_fatbin" in file.section_names
    for section, name in zip(file.sections, file.section_names, strict=True):
        if name == ".nv_fatbin":
            yield from fatbin.containers(file.stored(section))
        elif name == "__nv_relfatbin":
            for entry in fatbin.containers(file.stored(section)):
                yield entry._replace(is_link_input=is_linked)
