"""Runs elfprobe and a peer in turn, and prints their ratio beside the target."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]

ELFPROBE = str(Path(sys.executable).with_name("elfprobe"))
ROUNDS = 3


class MissingToolError(Exception):
    pass


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def tool(name):
    folders = [Path(sys.executable).parent, Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin")]
    path = shutil.which(name, path=":".join([*map(str, folders), os.environ["PATH"]]))
    if path is None:
        raise MissingToolError(name)
    return path


def python(program, *arguments):
    return [sys.executable, "-c", program, *arguments]


def output(command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def measure(command, stdin=os.devnull):
    """Wall time and peak RSS. GNU time reports the latter: a child of ours would inherit ours."""
    with open(stdin) as source, tempfile.NamedTemporaryFile("r") as report:
        timed = [tool("time"), "-f", "%M", "-o", report.name, *map(str, command)]
        start = time.perf_counter()
        done = subprocess.run(
            timed, stdin=source, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"{command} failed: {done.stderr.decode(errors='replace')}")
        return Cost(seconds, int(report.read()) / 1024)


def side_by_side(*commands, rounds=ROUNDS, stdin=os.devnull):
    """Each command's median time and highest RSS. They take turns, so that noise hits all alike."""
    runs = [[measure(command, stdin) for command in commands] for _ in range(rounds)]
    return [
        Cost(statistics.median(run.seconds for run in each), max(run.mebibytes for run in each))
        for each in zip(*runs, strict=True)
    ]


def ratio(work, ours, peer, theirs, target, unit="s"):
    verdict = "ok" if ours <= target * theirs else "MISSED"
    figures = f"{ours:.3g} {unit} against {theirs:.3g} {unit} for {peer}"
    print(f"{verdict:6}  {ours / theirs:6.3f} <= {target:<5.3g}  {work}: {figures}", flush=True)


def bound(work, value, limit, unit):
    verdict = "ok" if value <= limit else "MISSED"
    print(f"{verdict:6}  {value:6.3g} <= {limit:<5g}  {work}, in {unit}", flush=True)
