"""Test what a program does when the disk fills up, without filling one."""

import errno
import os
import tempfile
from pathlib import Path

import elfprobe


def save(path, text):
    """The code under test: it must leave the old file whole if writing fails."""
    draft = path.with_suffix(".draft")
    try:
        draft.write_text(text)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


with tempfile.TemporaryDirectory() as folder:
    settings = Path(folder, "settings")
    save(settings, "old")
    try:
        with elfprobe.fail("libc.so.6", "write", returns=-1, errno=errno.ENOSPC) as fault:
            save(settings, "new")
    except OSError as error:
        print(f"{error.strerror}: {fault.failed} of {fault.calls} writes failed")
    assert settings.read_text() == "old"
    assert os.listdir(folder) == ["settings"]
