"""Look inside native programs, CPU and GPU. Only the names exported here are public."""

from typing import TYPE_CHECKING

from elfprobe._errors import Error, FormatError, HookError, NotFoundError, UnsupportedError

if TYPE_CHECKING:
    from elfprobe._elf.view import Elf
    from elfprobe._images.diff import diff
    from elfprobe._images.image import Image, open
    from elfprobe._symbolize.symbolizer import symbolize

__version__ = "0.1.0"

__all__ = [
    "Elf",
    "Error",
    "FormatError",
    "HookError",
    "Image",
    "NotFoundError",
    "UnsupportedError",
    "diff",
    "open",
    "symbolize",
]

# Each job is imported at its first use, so that a program pays only for the ones it runs.
_HOMES = {
    "Elf": "_elf.view",
    "Image": "_images.image",
    "diff": "_images.diff",
    "open": "_images.image",
    "symbolize": "_symbolize.symbolizer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'elfprobe' has no attribute {name!r}")
        value = getattr(__import__(f"elfprobe.{_HOMES[name]}", fromlist=[name]), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
