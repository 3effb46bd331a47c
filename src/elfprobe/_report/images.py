"""Libraries, images and kernels as text and as JSON rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from elfprobe._devices import targets
from elfprobe._devices.kernel import Kernel
from elfprobe._images.inventory import Holding, Library
from elfprobe._images.node import FOLDER_KINDS, Node
from elfprobe._names import printable
from elfprobe._report.table import UNKNOWN, byte_size, counted, number, table

_IMAGE_NOUNS = {
    "ptx": ("PTX", "PTX"),
    "opaque": ("opaque", "opaque"),
    "link input": ("link input", "link inputs"),
}


def image_row(node: Node) -> dict[str, object]:
    return {
        "locator": node.locator,
        "kind": node.kind,
        "arch": node.arch,
        "name": node.name,
        "size": node.size,
        "stored_size": node.stored_size,
        "error": node.error,
        "description": node.entry.description,
    }


def kernel_row(kernel: Kernel, demangle: bool = True) -> dict[str, object]:
    return {"name": kernel.name, "demangled": kernel.demangled if demangle else None} | (
        kernel._asdict()
    )


def name_within(root: Node, node: Node) -> str:
    """A locator without the input's own, which the heading shows."""
    if not node.locator.startswith(root.locator) or node is root:
        return node.name
    return node.locator[len(root.locator) :].lstrip(":/")


def overview(root: Node, libraries: Sequence[Library], total: int) -> Iterator[str]:
    """One row for each library and architecture. `total` counts those that --top hid too."""
    facts = [" ".join(filter(None, (root.kind, root.arch))), byte_size(root.size)]
    if root.kind in FOLDER_KINDS:
        facts.append(counted(total, "native file"))
    yield printable(f"{root.locator}: {', '.join(facts)}")
    if libraries:
        rows = (row for library in libraries for row in _library_rows(root, library))
        yield from table("LIBRARY >SIZE ARCH >STORED >UNPACKED IMAGES", rows)


def _library_rows(root: Node, library: Library) -> Iterator[list[str]]:
    node = library.node
    lead = [name_within(root, node), byte_size(node.size)]
    for arch in sorted(library.holdings, key=targets.sort_key):
        holding = library.holdings[arch]
        yield [
            *lead,
            arch,
            byte_size(holding.stored_size),
            byte_size(holding.size),
            _images(holding),
        ]
        lead = ["", ""]
    for damaged in library.damaged:
        name, size = name_within(root, damaged), byte_size(damaged.size)
        yield [name, size, UNKNOWN, UNKNOWN, UNKNOWN, f"error: {damaged.error}"]
    if not library.holdings and not library.damaged:
        yield [*lead, UNKNOWN, UNKNOWN, UNKNOWN, node.entry.description or "no device code"]


def _images(holding: Holding) -> str:
    return ", ".join(
        counted(count, *_IMAGE_NOUNS.get(kind, (kind,)))
        for kind, count in sorted(holding.counts.items())
    )


def image_table(nodes: Iterable[Node]) -> Iterator[str]:
    def cells(node: Node) -> list[str]:
        where = f"{node.locator}  (error: {node.error})" if node.failure else node.locator
        return [node.kind, node.arch or UNKNOWN, number(node.stored_size), number(node.size), where]

    return table("KIND ARCH >STORED >UNPACKED LOCATOR", map(cells, nodes))


def kernel_table(
    kernels: Iterable[tuple[Node, Kernel]], *, demangle: bool, locators: bool, width: int | None
) -> Iterator[str]:
    @lru_cache(maxsize=1)
    def home(node: Node) -> str:
        return node.locator if locators else os.path.basename(node.library.name)

    rows = (
        (
            home(node),
            kernel.arch,
            *map(number, kernel[3:10]),
            kernel.demangled if demangle else kernel.name,
        )
        for node, kernel in kernels
    )
    first = "LOCATOR" if locators else "LIBRARY"
    return table(
        f"{first} ARCH >SIZE >REGS >STACK >SHARED >CONST >THREADS >SPILLS KERNEL", rows, width
    )
