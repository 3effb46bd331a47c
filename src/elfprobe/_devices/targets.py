"""GPU architectures as people type them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from elfprobe._errors import NotFoundError


def parse(spellings: str | Iterable[str]) -> list[str]:
    """Turn `SM90`, `9.0`, `compute_90` or a list such as `8.0;9.0` into `sm_90`."""
    text = spellings if isinstance(spellings, str) else ";".join(spellings)
    return list(dict.fromkeys(map(_parse_one, filter(None, re.split(r"[;,\s]+", text)))))


def _parse_one(word: str) -> str:
    cuda = re.fullmatch(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)([af]?)", word.lower())
    if cuda is None:
        raise NotFoundError(f"unknown GPU architecture {word!r}; give one such as sm_90")
    return f"sm_{int(cuda[1])}{cuda[2]}{cuda[3]}"


def selects(wanted: Sequence[str], arch: str | None) -> bool:
    return arch in wanted


def sort_key(arch: str) -> tuple[str, int, str]:
    """Order by generation: sm_90 before sm_100."""
    cuda = re.fullmatch(r"sm_(\d+)(.*)", arch)
    return ("cuda", int(cuda[1]), cuda[2]) if cuda else ("other", 0, arch)
