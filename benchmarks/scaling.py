"""Ten times the input should take ten times as long at most, and hardly more memory."""

import os
import tempfile
from pathlib import Path

import samples
from harness import ELFPROBE, measure, ratio
from llvm_symbolizer import random_addresses

PROGRAM = "/usr/bin/python3.11"


def compare(work, small, one, ten):
    ratio(work, ten.seconds, small, one.seconds, 11)
    ratio(work, ten.mebibytes, small, one.mebibytes, 1.5, "MiB")


def bench_libraries():
    library = samples.member("torch", "libtorch_cuda.so")
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        for number in range(10):
            os.link(library, Path(folder, f"lib{number}.so"))
        for flags in ([], ["-k", "--no-demangle"]):
            costs = (measure([ELFPROBE, "inspect", each, *flags]) for each in (library, folder))
            compare(" ".join(["inspect", *flags[:1], "on ten libraries"]), "one", *costs)


def bench_addresses():
    costs = []
    for count in (100_000, 1_000_000):
        with tempfile.NamedTemporaryFile("w") as listing:
            print(*map(hex, random_addresses(PROGRAM, count)), sep="\n", file=listing, flush=True)
            costs.append(measure([ELFPROBE, "symbolize", "-e", PROGRAM], listing.name))
    compare("a million addresses", "100,000", *costs)
