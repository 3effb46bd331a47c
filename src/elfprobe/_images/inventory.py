"""What each library holds, from headers alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from elfprobe._devices import targets
from elfprobe._images.node import FOLDER_KINDS, Node

_HOST_KINDS = (*FOLDER_KINDS, "archive", "elf", "fatbin")


@dataclass
class Holding:
    """The images of one architecture in one library."""

    counts: Counter[str] = field(default_factory=Counter)
    stored_size: int = 0
    size: int = 0


@dataclass
class Library:
    node: Node
    holdings: dict[str, Holding] = field(default_factory=dict)
    damaged: list[Node] = field(default_factory=list)


def is_device_image(node: Node) -> bool:
    return node.kind not in _HOST_KINDS and node.arch is not None


def libraries(nodes: Iterable[Node], archs: Sequence[str]) -> list[Library]:
    found: dict[Node, Library] = {}
    for node in nodes:
        if node.kind in FOLDER_KINDS and not node.failure:
            continue
        owner = node.library
        library = found.get(owner) or found.setdefault(owner, Library(owner))
        if node.failure:
            library.damaged.append(node)
        elif is_device_image(node) and (not archs or targets.selects(archs, node.arch)):
            holding = library.holdings.setdefault(node.arch or "", Holding())
            holding.counts["link input" if node.is_link_input else node.kind] += 1
            holding.stored_size += node.stored_size or 0
            holding.size += node.size or 0
    return list(found.values())


def archs_in(root: Node) -> set[str]:
    return {node.arch or "" for node in root.walk() if is_device_image(node)}
