"""Reads `cuobjdump -res-usage`, the oracle for kernels. The benchmark uses it too."""

import re
from collections import Counter


def resource_usage(text):
    """Count (arch, name, registers, stack, shared, constant) rows."""
    rows = Counter()
    arch = None
    for found in re.finditer(r"^arch = (\S+)|^ Function (.*):\n(.*)", text, re.MULTILINE):
        if found[1]:
            arch = found[1]
            continue
        figures = dict(field.split(":") for field in found[3].split())
        # Device functions are listed too, but only a kernel has a parameter bank.
        if "CONSTANT[0]" in figures:
            wanted = (figures[key] for key in ("REG", "STACK", "SHARED", "CONSTANT[0]"))
            rows[arch, found[2], *(int(each) if each.isdigit() else None for each in wanted)] += 1
    return rows


def as_resource_usage(kernels):
    return Counter(
        (
            each.arch,
            each.name,
            each.registers,
            each.stack_bytes,
            each.shared_bytes,
            each.constant_bytes,
        )
        for each in kernels
    )
