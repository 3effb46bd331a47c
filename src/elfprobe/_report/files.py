"""Output files that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write beside `path`, and rename over it only if the block succeeds."""
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if os.path.exists(path) and not os.path.isfile(path):
        with _blaming(path), open(path, "wb") as device:  # a pipe or device is not ours to replace
            yield device
        return
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".elfprobe-{os.urandom(6).hex()}")
    try:
        with _blaming(path, draft):
            with open(draft, "xb") as file:
                with suppress(FileNotFoundError):
                    os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
                yield file
            os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)


@contextmanager
def _blaming(path: str, draft: str | None = None) -> Iterator[None]:
    """Name the user's file in an error, not our draft or no file at all."""
    try:
        yield
    except OSError as error:
        if error.filename in (None, draft):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def write_lines(file: BinaryIO, lines: Iterable[str]) -> None:
    file.writelines(f"{line}\n".encode("utf-8", "backslashreplace") for line in lines)
