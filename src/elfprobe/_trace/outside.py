"""Tracing another process: starting a command, or attaching to a running one."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from elfprobe._errors import Error, HookError, NotFoundError, UnsupportedError
from elfprobe._process import ptrace
from elfprobe._process.remote import RemoteProcess
from elfprobe._trace import launches
from elfprobe._trace.follower import Follower
from elfprobe._trace.injection import RemoteProbes
from elfprobe._trace.recorder import Recorder
from elfprobe._trace.results import Trace
from elfprobe._trace.selection import Options

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_RELAYED = (
    *_ENDING,
    *_STOPPING,
    signal.SIGCONT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
)
_SI_KERNEL = 0x80
_POLL_SECONDS = 0.02
# A signal that reaches us and the command this close together was sent to both.
_SAME_SIGNAL_SECONDS = 0.05

_SAFE_POINT_TRIES = 200
_SYS_FUTEX, _FUTEX_WAIT_BITSET = 202, 9
# A thread that sleeps in one of these waits for the outside world, and holds no lock of malloc's
# or the loader's: read, write, poll, select, pause, nanosleep, accept, recvfrom, recvmsg, wait4,
# rt_sigtimedwait, rt_sigsuspend, restart_syscall, clock_nanosleep, the epoll waits, waitid,
# pselect6, ppoll, accept4, sched_yield.
_WAITING_CALLS = (
    0, 1, 7, 23, 34, 35, 43, 45, 47, 61, 128, 130, 219, 230, 232, 281, 441, 247, 270, 271, 288, 24,
)  # fmt: skip


def _require_support() -> None:
    if os.uname().machine != "x86_64":
        raise UnsupportedError(
            f"another process can be traced only on x86_64, not on {os.uname().machine}; "
            "on aarch64, use `with elfprobe.trace(...)` inside the program"
        )


@contextmanager
def _taking_signals(numbers: Sequence[int]) -> Iterator[set[int]]:
    """Block signals, to take them one at a time between events. Yields the earlier mask."""
    # Were SIGCHLD ignored, no stop would raise it.
    disposition = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = {*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *numbers]))}
    try:
        yield mask
    finally:
        while signal.sigtimedwait(numbers, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGCHLD, disposition)


def run(
    command: Sequence[str], options: Options, seconds: float | None, on_start: Callable[[int], None]
) -> Trace:
    """`on_start` gets the process id before the command runs, and may raise to prevent it."""
    _require_support()
    if shutil.which(command[0]) is None:
        cause = (
            "is not executable"
            if os.path.exists(command[0]) and "/" in command[0]
            else "was not found"
        )
        hint = (
            f"; write ./{command[0]}"
            if "/" not in command[0] and os.path.isfile(command[0])
            else ""
        )
        raise NotFoundError(f"the command {command[0]} {cause}{hint}")
    recorder = Recorder(options)
    with _taking_signals(_RELAYED) as mask:
        pid, start, failure = _fork_waiting(command, mask)
        try:
            _seize(pid, is_child=True)
            on_start(pid)
            recorder.open()
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        follower = Follower(pid, recorder)
        follower.process_of[pid] = pid
        os.write(start, b"go")
        try:
            _follow_command(follower, seconds)
        finally:
            follower.detach()
        if number := os.read(failure, 1):
            raise OSError(number[0], os.strerror(number[0]), command[0])
        trace = _finish(recorder, Trace(list(command), pid))
        relay = _Relay(follower)
        while follower.status is None:  # --duration is over, but the command is not
            relay.wait()
            follower.poll()
    trace.status = 0 if options.only_lists else follower.status
    return trace


def _fork_waiting(command: Sequence[str], mask: set[int]) -> tuple[int, int, int]:
    """Returns the child, a pipe that starts it, and one on which it says why it could not."""
    # Python changes its own environment and signals as it starts. The command must not see that.
    with open("/proc/self/environ", "rb") as original:
        pairs = (each.partition(b"=") for each in original.read().split(b"\0"))
        environment = {name: value for name, _, value in pairs if name}
    (started, start), (failure, fail) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(started)
        os.close(fail)
        return pid, start, failure
    try:
        os.close(start)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if os.read(started, 2):
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            try:
                os.execvpe(command[0], list(command), environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                # As in a shell, text without #! is a script.
                os.execve(
                    "/bin/sh", ["sh", shutil.which(command[0]) or "", *command[1:]], environment
                )
    except OSError as error:
        os.write(fail, bytes([error.errno or errno.EINVAL]))
    finally:
        os._exit(127)


def _seize(pid: int, is_child: bool) -> None:
    try:
        ptrace.seize(pid)
    except ProcessLookupError:
        raise NotFoundError(f"there is no process {pid}") from None
    except OSError as error:
        cause = (
            "this system has no ptrace"
            if error.errno == errno.ENOSYS
            else ptrace.why_forbidden(pid, is_child)
        )
        raise UnsupportedError(f"cannot trace process {pid}: {cause}") from None


class _Relay:
    """Makes the command and us one job: it gets the signals meant for it, and we stop with it."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._pending: dict[int, float] = {}
        self._stop_with: int | None = None
        self._was_stopped = False

    def wait(self) -> None:
        follower = self._follower
        info = signal.sigtimedwait([signal.SIGCHLD, *_RELAYED], _POLL_SECONDS)
        if info and info.si_signo != signal.SIGCHLD:
            if info.si_code != _SI_KERNEL and info.si_pid != follower.root:  # a terminal tells both
                self._pending[info.si_signo] = time.monotonic()
            if info.si_signo in (*_STOPPING, signal.SIGCONT):
                self._stop_with = info.si_signo if info.si_signo in _STOPPING else None
        for number, when in list(self._pending.items()):
            if time.monotonic() > when + _SAME_SIGNAL_SECONDS:
                del self._pending[number]
                if follower.signal_times.get(number, 0) < when - _SAME_SIGNAL_SECONDS:
                    os.kill(follower.root, number)
        # It can also stop itself, as editors do on Ctrl-Z. The shell is waiting for us.
        if follower.is_root_stopped and not self._was_stopped and _is_in_foreground():
            self._stop_with = self._stop_with or signal.SIGTSTP
        self._was_stopped = follower.is_root_stopped
        if self._stop_with and (follower.is_root_stopped or not follower.process_of):
            number, self._stop_with = self._stop_with, None
            self._pending.pop(number, None)
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _is_in_foreground() -> bool:
    with open("/proc/self/stat", "rb") as status:
        _, _, group, _, _, foreground, *_ = status.read().rpartition(b")")[2].split()
    return group == foreground


def _follow_command(follower: Follower, seconds: float | None) -> None:
    relay, deadline = _Relay(follower), time.monotonic() + (seconds or float("inf"))
    while follower.status is None and time.monotonic() < deadline:
        relay.wait()
        follower.poll()


def attach(
    pid: int, options: Options, seconds: float | None, on_start: Callable[[int], None]
) -> Trace:
    """Trace until the process ends, the time is up, or we are interrupted."""
    _require_support()
    recorder = Recorder(options)
    follower = Follower(pid, recorder)
    with _taking_signals(_ENDING):
        try:
            _study(pid, recorder)
            _seize_threads(follower)
            command = _command_of(pid)
            _plant(follower)
            on_start(pid)
            deadline = time.monotonic() + (0 if options.only_lists else seconds or float("inf"))
            while follower.status is None and (left := deadline - time.monotonic()) > 0:
                info = signal.sigtimedwait([signal.SIGCHLD, *_ENDING], min(left, _POLL_SECONDS))
                if info and info.si_signo != signal.SIGCHLD:
                    break
                follower.poll()
        finally:
            follower.detach()
        return _finish(recorder, Trace(command, pid, status=follower.status))


def _study(pid: int, recorder: Recorder) -> None:
    """Read the files first: once it is seized, each of its signals and new threads waits for us."""
    with suppress(Error, OSError):  # seizing will say why
        RemoteProbes(RemoteProcess(pid), recorder).study()


def _command_of(pid: int) -> list[str]:
    with open(f"/proc/{pid}/cmdline", "rb") as arguments:
        return os.fsdecode(arguments.read()).split("\0")[:-1]


def _seize_threads(follower: Follower) -> None:
    pid = follower.root
    _seize(pid, is_child=False)
    follower.process_of[pid] = pid
    if (leader := ptrace.status_field(pid, "Tgid")) != str(pid):
        raise NotFoundError(f"{pid} is a thread: its process is {leader}")
    seen = {pid}
    while fresh := {*map(int, os.listdir(f"/proc/{pid}/task"))} - seen:
        seen |= fresh
        for thread in fresh:
            # One that a seized thread has just made is ours already, and its event will say so.
            with suppress(OSError):
                ptrace.seize(thread)
                follower.process_of[thread] = pid


def _plant(follower: Follower) -> None:
    """If the process execs meanwhile, the follower takes on the new program as it does any."""
    pid = follower.root
    with follower.holding(pid, only=pid):  # lets an exec that is under way finish
        process = None if follower.is_at_exec(pid) else RemoteProcess(pid)
    try:
        if process:
            _plant_in(follower, process)
    except (Error, OSError):
        if not process or not process.is_gone or follower.status is not None:
            raise
    if follower.recorder.descriptor < 0:
        follower.recorder.open()


def _plant_in(follower: Follower, process: RemoteProcess) -> None:
    """All the slow work is done while the process runs. It stands still only to be patched."""
    pid, program = follower.root, process.program()
    if program is None or not program.binary.file.is_64:
        raise UnsupportedError(f"process {pid} is not a 64-bit program whose file can be read")
    probes = RemoteProbes(process, follower.recorder)
    threads = [thread for thread, owner in follower.process_of.items() if owner == pid]
    for attempt in range(_SAFE_POINT_TRIES + 1):
        thread = threads[attempt % len(threads)]
        with follower.holding(pid, only=thread) as stopped:
            is_safe = bool(stopped) and _holds_no_lock(process, ptrace.registers(thread))
            is_safe = is_safe and probes.loader_is_consistent()
            if is_safe or (stopped and attempt >= _SAFE_POINT_TRIES - len(threads)):
                with process.borrowing(thread):
                    if is_safe:
                        probes.load_agent()
                    probes.find_or_copy_agent()
                    probes.connect_running()
                break
        if follower.status is not None:
            raise Error(f"process {pid} has ended")
        if process.is_gone:
            return
        time.sleep(0.0005)
    else:
        raise HookError(f"no thread of process {pid} would stop")
    process.lender = partial(_lend, follower, thread)
    probes.prepare(are_relocated=True)
    process.lender = None
    with follower.holding(pid) as stopped:
        if process.is_gone:
            return
        follower.probes[pid] = probes
        probes.commit_among(stopped)
        # A library may have come while we planned, before the loader was watched.
        if stopped and probes.is_behind and probes.loader_is_consistent():
            with process.borrowing(stopped[0]):
                probes.prepare(are_relocated=True)
            probes.commit_among(stopped)


@contextmanager
def _lend(follower: Follower, preferred: int) -> Iterator[int]:
    """Stop one thread for a moment."""
    others = (
        thread for thread, owner in list(follower.process_of.items()) if owner == follower.root
    )
    for thread in (preferred, *others):
        with follower.holding(follower.root, only=thread) as stopped:
            if stopped:
                yield thread
                return
    raise Error(f"process {follower.root} has ended")


def _holds_no_lock(process: RemoteProcess, values: ptrace.Registers) -> bool:
    """Whether dlopen can run on a thread that was stopped here."""
    if values.orig_rax == _SYS_FUTEX:  # a condition or a semaphore, rather than one of libc's locks
        return bool(values.rsi & 0x7F == _FUTEX_WAIT_BITSET)
    module = process.module_at(values.rip)
    if module is None or module == process.loader():
        return False
    return values.orig_rax in _WAITING_CALLS or module.exported("malloc") is None


def _finish(recorder: Recorder, trace: Trace) -> Trace:
    if recorder.options.kernels and not any(map(launches.is_driver, recorder.binaries.values())):
        recorder.note("no GPU driver library was loaded")
    recorder.finish(trace)
    if trace.kernels:
        launches.describe_kernels(trace, recorder.binaries.values())
    return trace
