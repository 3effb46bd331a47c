"""Learn of memory that goes back to the kernel, as Open MPI does to keep its RDMA cache right.

`free` calls `munmap` from inside libc, which only an inline hook sees. It may do so with the
allocator's lock held, so the replacement has to be native.
"""

import ctypes
import subprocess
import tempfile

import elfprobe

WATCHER = """
#include <stddef.h>
int (*original)(void *, size_t);
_Atomic size_t released;
int watch(void *start, size_t size) { released += size; return original(start, size); }
"""

with tempfile.NamedTemporaryFile(suffix=".so") as library:
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library.name]
    subprocess.run(compiler, input=WATCHER, text=True, check=True)
    watcher = ctypes.CDLL(library.name)

hook = elfprobe.hook("libc.so.6", "munmap", watcher.watch, method="inline")
original = ctypes.cast(hook.original, ctypes.c_void_p)
ctypes.c_void_p.in_dll(watcher, "original").value = original.value

with hook:
    bytes(100 << 20)

released = ctypes.c_size_t.in_dll(watcher, "released").value
assert released >= 100 << 20
print(f"free() gave back {released >> 20} MiB")
