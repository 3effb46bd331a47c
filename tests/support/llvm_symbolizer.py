"""Compares with llvm-symbolizer on random code addresses. The benchmark uses it too."""

import json
import random
import subprocess

import elfprobe


def random_addresses(path, count):
    (text,) = (each for each in elfprobe.open(path).elf.sections if each.name == ".text")
    generator = random.Random(1)
    return [text.address + generator.randrange(text.size) for _ in range(count)]


def agreement(symbolizer, path, addresses):
    """How many addresses it resolves, and for how many every frame's place is the same as ours."""
    lines = subprocess.check_output(
        [symbolizer, "--output-style=JSON", "--no-debuginfod", "-e", path],
        input="".join(f"{address:#x}\n" for address in addresses),
        text=True,
    ).splitlines()
    resolved = same = 0
    for line, ours in zip(lines, elfprobe.symbolize(addresses, image=path), strict=True):
        theirs = [
            (each["FileName"], each["Line"], each["Column"]) for each in json.loads(line)["Symbol"]
        ]
        if theirs[0][1]:
            resolved += 1
            same += theirs == [
                (each.file, each.line or 0, each.column or 0) for each in ours.frames
            ]
    return resolved, same
