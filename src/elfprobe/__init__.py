"""Look inside native programs, CPU and GPU. Only the names exported here are public."""

from typing import TYPE_CHECKING

from elfprobe._errors import Error, FormatError, HookError, NotFoundError, UnsupportedError

if TYPE_CHECKING:
    from elfprobe._elf.view import Elf
    from elfprobe._images.diff import diff
    from elfprobe._images.image import Image, open
    from elfprobe._isa.ia64 import Ia64Bundle
    from elfprobe._isa.select import encode_jump
    from elfprobe._patch.hooks import Hook, active_hooks, fail, hook, restore_all
    from elfprobe._recording import Recording, trace
    from elfprobe._symbolize.symbolizer import symbolize

__version__ = "0.1.0"

__all__ = [
    "Elf",
    "Error",
    "FormatError",
    "Hook",
    "HookError",
    "Ia64Bundle",
    "Image",
    "NotFoundError",
    "Recording",
    "UnsupportedError",
    "active_hooks",
    "diff",
    "encode_jump",
    "fail",
    "hook",
    "open",
    "restore_all",
    "symbolize",
    "trace",
]

# Each job is imported at its first use, so that a program pays only for the ones it runs.
_HOMES = {
    "Elf": "_elf.view",
    "Hook": "_patch.hooks",
    "Ia64Bundle": "_isa.ia64",
    "active_hooks": "_patch.hooks",
    "encode_jump": "_isa.select",
    "fail": "_patch.hooks",
    "hook": "_patch.hooks",
    "restore_all": "_patch.hooks",
    "Recording": "_recording",
    "trace": "_recording",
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
