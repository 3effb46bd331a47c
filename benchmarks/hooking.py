"""What a hook adds to a call, and how long the first one takes."""

import statistics
import subprocess
import tempfile
from pathlib import Path

import samples
from harness import ROOT, bound, output, python, ratio, tool

CALLS = 2_000_000
PRELUDE = """
import ctypes, sys, time, elfprobe
library = ctypes.CDLL(sys.argv[1])
UNARY = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)
def address(function): return ctypes.cast(function, ctypes.c_void_p).value
def cost(function, calls):
    start = time.perf_counter()
    library.call_many(ctypes.c_void_p(address(function)), calls)
    return (time.perf_counter() - start) / calls * 1e9
"""
NATIVE = f"""
bare = cost(library.work, {CALLS * 20})
hook = elfprobe.hook(library, "work", library.replacement)
ctypes.c_void_p.in_dll(library, "original").value = address(hook.original)
with hook: print(cost(library.work, {CALLS * 20}) - bare)
"""
PYTHON = f"""
real = UNARY(address(library.work))
theirs = cost(bare := UNARY(lambda value: real(value) + 1), {CALLS // 4})
with elfprobe.hook(library, "work", lambda original, value: original(value) + 1, prototype=UNARY):
    print(cost(library.work, {CALLS // 4}), theirs)
"""
WAITING = f"""
print(address(library.work), cost(library.work, {CALLS}), flush=True)
input()
print(cost(library.work, {CALLS}))
"""
FRIDA_SCRIPT = """
globalThis.module = new CModule(`#include <gum/guminterceptor.h>
void onEnter(GumInvocationContext *context) {}
void onLeave(GumInvocationContext *context) {}`);
Interceptor.attach(ptr("%d"), module);
"""


def workload(folder):
    library = Path(folder, "libwork.so")
    output([tool("cc"), "-O2", "-fPIC", "-shared", ROOT / "benchmarks/work.c", "-o", library])
    return library


def frida_cost(library):
    import frida

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(PRELUDE + WAITING, library), **pipes) as process:
        address, bare = process.stdout.readline().split()
        frida.attach(process.pid).create_script(FRIDA_SCRIPT % int(address)).load()
        return float(process.communicate("\n")[0]) - float(bare)


def bench_call_cost():
    with tempfile.TemporaryDirectory() as folder:
        library = workload(folder)
        runs = [
            (
                float(output(python(PRELUDE + NATIVE, library))),
                frida_cost(library),
                *map(float, output(python(PRELUDE + PYTHON, library)).split()),
            )
            for _ in range(5)
        ]
    native, frida, ours, bare = map(statistics.median, zip(*runs, strict=True))
    ratio("a native replacement", native, "Frida's CModule", frida, 1 / 20, "ns")
    ratio("a Python replacement", ours, "a ctypes callback", bare, 2, "ns")


def bench_first_hook():
    program = """
import sys, time, torch, elfprobe
start = time.perf_counter()
elfprobe.fail("libtorch_cpu.so", sys.argv[1], returns=0, times=0, method="inline").apply()
print(time.perf_counter() - start)
"""
    command = python(program, "_ZN2at6native3addERKNS_6TensorERKN3c106ScalarES7_")
    seconds = statistics.median(float(output(command, cwd=samples.cpu_torch())) for _ in range(3))
    bound("the first hook in libtorch_cpu.so", seconds, 2, "s")


def bench_coverage():
    from sweep import sweep

    for library in ("libc.so.6", "libstdc++.so.6"):
        total, inline, hookable = sweep(library)
        work = f"not hookable of {total:,} in {library} ({inline / total:.1%} inline)"
        bound(work, 100 - 100 * hookable / total, 3, "%")
