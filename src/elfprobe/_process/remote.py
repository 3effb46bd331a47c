"""Another process, one of whose threads we have stopped with ptrace."""

from __future__ import annotations

import errno
import mmap
import os
import signal
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from elfprobe._errors import HookError
from elfprobe._isa.select import isa_of
from elfprobe._process import ptrace
from elfprobe._process.base import Process
from elfprobe._process.libc import ANONYMOUS, MAP_FIXED_NOREPLACE
from elfprobe._process.maps import Mapping, read_maps
from elfprobe._process.plan import Plan

SYS_CLOSE, SYS_MMAP, SYS_MPROTECT, SYS_MUNMAP, SYS_MADVISE, SYS_GETPID = 3, 9, 10, 11, 28, 39
SYS_OPEN, SYS_MEMFD_CREATE = 2, 319

_NO_SYSCALL = 2**64 - 1
_DIRECTION_FLAG = 0x400
_STACK_CLEARANCE = 256  # past the red zone
# Blocking these would make the kernel reset their handlers on a fault.
_FAULTS = (
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGTRAP,
    signal.SIGSYS,
)
_ALL_BUT_FAULTS = 2**64 - 1 - sum(1 << number - 1 for number in _FAULTS)


class ThreadLost(ProcessLookupError):
    """The borrowed thread is exiting. `status` is its wait status, which is still to be handled."""

    def __init__(self, thread: int, status: int) -> None:
        super().__init__(errno.ESRCH, "the process has ended")
        self.thread = thread
        self.status = status


class RemoteProcess(Process):
    """One address space. After an exec it reads as empty, so the new program is never touched."""

    pid: int

    def __init__(self, pid: int) -> None:
        super().__init__(pid, isa_of(pid))
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        weakref.finalize(self, os.close, self._memory)
        self.thread = pid  # the stopped one
        self.stopped: list[int] = []  # the others, while all are stopped
        self._saved: ptrace.Registers | None = None
        self._stack = 0
        self._syscall_at = 0
        self._is_ours = True
        # Stops a thread for one call, when none is borrowed.
        self.lender: Callable[[], AbstractContextManager[int]] | None = None

    @property
    def is_gone(self) -> bool:
        try:
            return not os.pread(self._memory, 1, 0)
        except OSError:  # only a living address space knows that nothing is mapped there
            return False

    def maps(self) -> Sequence[Mapping]:
        return read_maps(self.thread)  # the first thread may have ended

    def read(self, address: int, size: int) -> bytes:
        with suppress(OSError, OverflowError):
            return os.pread(self._memory, size, address)
        return b""

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def string(self, address: int) -> bytes:
        text = b""
        while (block := self.read(address + len(text), 256)) and b"\0" not in block:
            text += block
        return text + block.partition(b"\0")[0]

    def fill(self, address: int, code: bytes) -> None:
        # This writes to read-only pages without changing their protection.
        os.pwrite(self._memory, code, address)

    def apply(self, plan: Plan) -> None:
        """No thread may be running the code: stop them all, or patch what none has reached."""
        for write in plan.writes:
            if self.read(write.address, len(write.old)) != write.old:
                raise HookError(f"someone else has changed the bytes at {write.address:#x}")
        for index, write in enumerate(plan.writes):
            try:
                self.fill(write.address, write.new)
            except OSError:
                for done in plan.writes[:index]:
                    self.fill(done.address, done.old)
                raise HookError(f"the system forbids writing at {write.address:#x}") from None
        moves = dict(plan.moves)
        for thread in self.stopped:
            with suppress(ProcessLookupError):
                values = ptrace.registers(thread)
                # A system call that will be restarted resumes at its own instruction.
                rewind = 2 * (values.orig_rax != _NO_SYSCALL and -516 <= values.rax - 2**64 <= -512)
                if values.rip in moves:
                    values.rip = moves[values.rip]
                elif rewind and values.rip - rewind in moves:
                    values.rip = moves[values.rip - rewind] + rewind
                ptrace.set_registers(thread, values)

    def auxiliary(self, key: int) -> int:
        with open(f"/proc/{self.thread}/auxv", "rb") as vector:
            value: int = dict(struct.iter_unpack("QQ", vector.read())).get(key, 0)
        return value

    @contextmanager
    def borrowing(self, thread: int) -> Iterator[None]:
        """Run system calls and functions on a stopped thread, which then goes on unaware.

        Its registers are put back after each, so that it survives if we are killed in between.
        """
        if self.is_gone:
            raise ProcessLookupError(errno.ESRCH, "the process has started another program")
        self.thread = thread
        self._is_ours = True
        self._saved = ptrace.registers(thread)
        self._stack = self._saved.rsp - _STACK_CLEARANCE
        try:
            yield
        finally:
            self._saved = None

    def move_stack(self, values: ptrace.Registers) -> None:
        """Give the borrowed thread other registers to go on with."""
        self._saved, self._stack = values, values.rsp - _STACK_CLEARANCE
        ptrace.set_registers(self.thread, values)

    def push(self, data: bytes) -> int:
        """Put data on the borrowed thread's stack, until it is given back."""
        self._stack = (self._stack - len(data) - 1) & -16
        self.fill(self._stack, data + b"\0")
        return self._stack

    def syscall(self, number: int, *arguments: int) -> int:
        if self._saved is None and self.lender:
            with self.lender() as thread, self.borrowing(thread):
                return self.syscall(number, *arguments)

        def prepare(values: ptrace.Registers) -> None:
            values.rip, values.rax = self._syscall_instruction(), number
            for name, value in zip(
                ("rdi", "rsi", "rdx", "r10", "r8", "r9"), arguments, strict=False
            ):
                setattr(values, name, value)

        result = self._run(prepare, is_call=False)
        if result > 2**64 - 4096:
            raise OSError(2**64 - result, os.strerror(2**64 - result))
        return result

    def call(self, function: int, *arguments: int) -> int:
        if self._saved is None and self.lender:
            with self.lender() as thread, self.borrowing(thread):
                return self.call(function, *arguments)

        def prepare(values: ptrace.Registers) -> None:
            # It returns to a system call instruction, where ptrace stops it with no breakpoint.
            values.rip, values.rsp = function, (self._stack & -16) - 8
            values.eflags &= ~_DIRECTION_FLAG
            self.fill(values.rsp, struct.pack("Q", self._syscall_instruction()))
            for name, value in zip(("rdi", "rsi", "rdx", "rcx"), arguments, strict=False):
                setattr(values, name, value)

        state = ptrace.vector_state(self.thread)
        try:
            return self._run(prepare, is_call=True)
        finally:
            with suppress(ProcessLookupError):
                ptrace.set_vector_state(self.thread, state)

    def _run(self, prepare: Callable[[ptrace.Registers], None], is_call: bool) -> int:
        assert self._saved is not None
        values = ptrace.Registers.from_buffer_copy(self._saved)
        prepare(values)
        values.orig_rax = _NO_SYSCALL
        end = (self._syscall_instruction() + 2, values.rsp + 8 * is_call)
        mask = ptrace.swap_signal_mask(self.thread, _ALL_BUT_FAULTS)
        ptrace.set_registers(self.thread, values)
        try:
            while (values.rip, values.rsp) != end or values.orig_rax == _NO_SYSCALL:
                values = self._resume(ptrace.SYSCALL)
            result = values.orig_rax
            if is_call:
                values.orig_rax = SYS_GETPID
                ptrace.set_registers(self.thread, values)
            values = self._resume(ptrace.SYSCALL)
            return int(result if is_call else values.rax)
        finally:
            with suppress(ProcessLookupError):
                # From this kind of stop, the kernel restarts an interrupted system call.
                if self._is_ours:
                    ptrace.request(ptrace.INTERRUPT, self.thread)
                    self._resume(ptrace.CONT)
                    ptrace.set_registers(self.thread, self._saved)
                    ptrace.swap_signal_mask(self.thread, mask)

    def _resume(self, how: int) -> ptrace.Registers:
        """Run to the next system call, or with CONT to the stop that was asked for."""
        must_stop = False
        while True:
            ptrace.request(how, self.thread)
            status = os.waitpid(self.thread, ptrace.WAIT_ALL)[1]
            event, number = status >> 16, status >> 8 & 0xFF
            if not os.WIFSTOPPED(status) or event == ptrace.EVENT_EXIT:
                self._is_ours = False
                raise ThreadLost(self.thread, status)
            if number == ptrace.SYSCALL_STOP or (event == ptrace.EVENT_STOP and how == ptrace.CONT):
                if must_stop:
                    os.kill(self.pid, signal.SIGSTOP)
                return ptrace.registers(self.thread)
            if not event and number in _FAULTS:
                raise HookError(f"a call in the process met {signal.Signals(number).name}")
            must_stop |= not event and number == signal.SIGSTOP

    def _syscall_instruction(self) -> int:
        if not self._syscall_at:
            code = (each for each in self.maps() if "x" in each.permissions)
            for mapping in sorted(code, key=lambda each: each.path != "[vdso]"):
                offset = self.read(mapping.start, mapping.end - mapping.start).find(b"\x0f\x05")
                if offset >= 0:
                    self._syscall_at = mapping.start + offset
                    break
        return self._syscall_at

    def resolve_ifunc(self, resolver: int) -> int:
        return self.call(resolver)

    def map_code_at(self, address: int, size: int) -> bool:
        protection, flags = mmap.PROT_READ | mmap.PROT_EXEC, ANONYMOUS | MAP_FIXED_NOREPLACE
        try:
            mapped = self.syscall(SYS_MMAP, address, size, protection, flags, -1, 0)
        except (FileExistsError, PermissionError):
            return False
        if mapped != address:  # an old kernel took the address for a hint
            self.release(mapped, size)
        return mapped == address

    def release(self, address: int, size: int) -> None:
        self.syscall(SYS_MUNMAP, address, size)

    def biases_in_load_order(self) -> list[int]:
        """From the loader's list, whose head `_r_debug` holds after its version."""
        debug = self.loader_symbol("_r_debug")
        link = self.word(debug + 8) if debug else 0
        biases: dict[int, int] = {}
        while link and link not in biases:
            biases[link] = self.word(link)
            link = self.word(link + 24)
        return list(biases.values())
