import json
import platform
import tempfile
from pathlib import Path

import pytest

from support import cli

needs_ptrace = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86-64 traces other processes"
)


def traced(command, *options, status=0, **run_options):
    """Run a command under trace. Returns the finished process and the saved JSON."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        done = cli("trace", "-o", saved, *options, "--", *command, status=status, **run_options)
        return done, json.loads(saved.read_text())


def only(*names):
    return [part for name in names for part in ("-F", name)]


def rows(document, key="functions"):
    return {row["name"]: row for row in document[key]}


def calls(document, key="functions"):
    return {row["name"]: row["calls"] for row in document[key]}
