"""Starts a program under the filter, and hands each stopped call to a watcher (ptrace(2)).

A signal can't interrupt a thread that is stopped in this way, so no call fails or is repeated
because of one. Any number of other filters may be in place, and gVisor has all that is used here.
If this process dies, the kernel kills every process that it traces.
"""

import contextlib
import ctypes
import errno
import os
import platform
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn, Protocol

from torchkeel.base.errors import InputError, TorchkeelError, UnsupportedError
from torchkeel.base.guard import DESCRIPTOR
from torchkeel.plan import processes
from torchkeel.plan.guard import seccomp, syscalls
from torchkeel.plan.guard.call import Call
from torchkeel.plan.guard.seccomp import AARCH64, MACHINE, MACHINES

# From linux/ptrace.h, linux/wait.h and linux/elf.h.
_CONTINUE, _UNTIL_SYSCALL, _GET_EVENT, _GET_REGISTERS, _SET_REGISTERS = (
    7,
    24,
    0x4201,
    0x4204,
    0x4205,
)
_SEIZE, _LISTEN = 0x4206, 0x4208
_NEW_THREAD_EVENTS, _EXEC_EVENT, _SECCOMP_EVENT, _STOP_EVENT = (1, 2, 3), 4, 7, 128
_MARK_SYSCALLS, _KILL_AT_EXIT = 1, 1 << 20
_OPTIONS = sum(1 << event for event in (*_NEW_THREAD_EVENTS, _EXEC_EVENT, _SECCOMP_EVENT))
_AT_SYSCALL = signal.SIGTRAP | 0x80
_OF_THIS_THREAD = 0x40000000 | 0x20000000  # __WALL and __WNOTHREAD
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404

_MAX_OPEN_MEMORIES = 64

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


class Held(Exception):
    """Leaves the thread stopped until it is killed."""


class Watcher(Protocol):
    def answer(self, call: Call) -> int | None:
        """The call's result, or minus an errno. None lets the kernel make it, with its changes."""

    def note_thread(self, thread: int) -> "Watcher":
        """Returns the watcher of a thread that one of this watcher's has started."""

    def note_exec(self, pid: int) -> None: ...
    def note_exit(self, thread: int, status: int | None) -> None: ...


class Tracer:
    """A thread that lives as long as one tree of processes."""

    def __init__(self) -> None:
        self._watchers: dict[int, Watcher] = {}
        self._unclaimed: dict[
            int, int
        ] = {}  # the status of a thread that its parent has yet to name
        self._running: dict[int, tuple[Call, list[int]]] = {}  # changed calls, and their registers
        self._at_entry: set[int] = set()
        self._stops_at_entry: bool | None = None  # gVisor does, once more after the filter's stop
        self._memories: dict[int, int] = {}
        self._registers = (ctypes.c_ulong * MACHINE.registers)()
        self._vector = (ctypes.c_ulong * 2)(
            ctypes.addressof(self._registers), ctypes.sizeof(self._registers)
        )

    def start(self, become_program: Callable[[], NoReturn], watcher: Watcher) -> int:
        """Call `become_program` in a new process. Returns its id once it runs the program."""
        if platform.machine() not in MACHINES:
            raise _refusal(f"this processor is {platform.machine()}, not x86-64 or AArch64")
        started: Future[tuple[int, int]] = Future()

        def trace() -> None:
            try:
                started.set_result(self._fork(become_program, watcher))
            except BaseException as error:
                started.set_exception(error)
            with contextlib.suppress(ChildProcessError):
                while True:
                    self._handle(*os.waitpid(-1, _OF_THIS_THREAD))

        threading.Thread(target=trace, daemon=True).start()
        pid, errors = started.result()
        with open(errors, "rb") as pipe:
            kind, _, text = os.fsdecode(pipe.read()).partition(" ")
        if kind:
            raise InputError(text) if kind == "input" else _refusal(text)
        return pid

    def watch(self, thread: int, watcher: Watcher) -> None:
        """Only for the tracer's own thread."""
        self._watchers[thread] = watcher.note_thread(thread)

    def _fork(self, become_program: Callable[[], NoReturn], watcher: Watcher) -> tuple[int, int]:
        (go, let_go), (errors, complain) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            try:
                os.close(let_go)
                if os.read(go, 1):
                    _enter_filter()
                    become_program()
            except (TorchkeelError, OSError) as error:
                kind = "input" if isinstance(error, TorchkeelError) else "system"
                text = getattr(error, "strerror", None) or error
                os.write(complain, os.fsencode(f"{kind} {text}"))
            finally:
                os._exit(1)
        try:
            if _ptrace(_SEIZE, pid, 0, _OPTIONS | _MARK_SYSCALLS | _KILL_AT_EXIT):
                os.close(errors)
                raise _refusal(_why_not_traced(pid, ctypes.get_errno()))
            self.watch(pid, watcher)
            os.write(let_go, b"!")
        finally:
            for descriptor in (go, let_go, complain):
                os.close(descriptor)
        return pid, errors

    def _handle(self, thread: int, status: int) -> None:
        event, number = status >> 16, os.WSTOPSIG(status)
        if (watcher := self._watchers.get(thread)) is None:
            self._unclaimed[thread] = status
        elif event == _SECCOMP_EVENT:
            self._answer(thread, watcher)
        elif not os.WIFSTOPPED(status):
            self._forget(thread)
            self._watchers.pop(thread).note_exit(thread, os.waitstatus_to_exitcode(status))
        elif number == _AT_SYSCALL:
            self._finish_call(thread)
        elif event == _STOP_EVENT:  # a new thread's first stop, or job control
            _ptrace(_CONTINUE if number == signal.SIGTRAP else _LISTEN, thread, 0, 0)
        elif event:
            self._note_event(thread, event, watcher)
            _ptrace(_CONTINUE, thread, 0, 0)
        else:
            _ptrace(_CONTINUE, thread, 0, number)

    def _note_event(self, thread: int, event: int, watcher: Watcher) -> None:
        message = ctypes.c_ulong()
        if _ptrace(_GET_EVENT, thread, 0, ctypes.addressof(message)):
            return
        other = message.value
        if event == _EXEC_EVENT:
            self._forget(thread)
            watcher.note_exec(thread)
            if other != thread:  # the thread that called has taken its process's id
                self._forget(other)
                self._watchers.pop(other, watcher).note_exit(other, None)
            return
        self.watch(other, watcher)
        if other in self._unclaimed:
            self._handle(other, self._unclaimed.pop(other))

    def _answer(self, thread: int, watcher: Watcher) -> None:
        if not self._transfer(_GET_REGISTERS, thread):
            return  # it was killed
        registers: list[int] = self._registers[:]
        try:
            result = watcher.answer(call := Call(thread, registers, self._memory))
        except Held:
            return
        except Exception:  # a fault of ours fails one call, and not all that follow
            traceback.print_exc()
            result = -errno.EIO
        if result is not None:
            self._skip_call(thread, result)
        elif call.changes or call.on_return:
            for position, value in call.changes.items():
                self._registers[position] = value
            self._transfer(_SET_REGISTERS, thread)
            self._running[thread] = call, registers
            self._at_entry.add(thread)
            _ptrace(_UNTIL_SYSCALL, thread, 0, 0)
            return
        _ptrace(_CONTINUE, thread, 0, 0)

    def _skip_call(self, thread: int, result: int) -> None:
        self._registers[MACHINE.result] = result
        if MACHINE is AARCH64:
            number = ctypes.c_int(-1)
            vector = (ctypes.c_ulong * 2)(ctypes.addressof(number), ctypes.sizeof(number))
            _ptrace(_SET_REGISTERS, thread, _ARM_CALL_NUMBER, ctypes.addressof(vector))
        else:
            self._registers[MACHINE.number] = -1
        self._transfer(_SET_REGISTERS, thread)

    def _finish_call(self, thread: int) -> None:
        """Put the arguments back: compiled code counts on them, and so does a restarted call."""
        if not self._transfer(_GET_REGISTERS, thread):
            return
        result = ctypes.c_long(self._registers[MACHINE.result]).value
        if self._stops_at_entry is None:
            self._stops_at_entry = result == -errno.ENOSYS
        if self._stops_at_entry and thread in self._at_entry:
            self._at_entry.remove(thread)
            _ptrace(_UNTIL_SYSCALL, thread, 0, 0)
            return
        call, before = self._running.pop(thread)
        for position in call.changes.keys() - {MACHINE.result}:
            self._registers[position] = before[position]
        self._transfer(_SET_REGISTERS, thread)
        if call.on_return:
            with contextlib.suppress(OSError):
                call.on_return(result)
        _ptrace(_CONTINUE, thread, 0, 0)

    def _transfer(self, request: int, thread: int) -> bool:
        return not _ptrace(request, thread, _GENERAL_REGISTERS, ctypes.addressof(self._vector))

    def _memory(self, thread: int) -> int:
        if thread not in self._memories:
            if len(self._memories) >= _MAX_OPEN_MEMORIES:
                os.close(self._memories.pop(next(iter(self._memories))))
            self._memories[thread] = os.open(f"/proc/{thread}/mem", os.O_RDWR)
        return self._memories[thread]

    def _forget(self, thread: int) -> None:
        self._running.pop(thread, None)
        self._at_entry.discard(thread)
        if thread in self._memories:
            os.close(self._memories.pop(thread))


def _enter_filter() -> None:
    """Raises OSError, with the cause as its text, unless the guard is seen to answer."""
    try:
        seccomp.watch_this_thread(syscalls.WATCHED, syscalls.ABSENT)
    except OSError as error:
        cause = f"this system refuses seccomp filters ({error.strerror}), as emulators do"
        raise OSError(error.errno, cause) from None
    try:
        os.write(DESCRIPTOR, b'["ask_invention"]')
    except OSError as error:
        cause = f"this system doesn't let a tracer answer system calls ({error.strerror})"
        raise OSError(error.errno, cause) from None


def _why_not_traced(pid: int, code: int) -> str:
    with contextlib.suppress(OSError):
        if (other := processes.field(pid, "TracerPid:")) != "0":
            return f"process {other} traces it already, as a debugger or another plan would"
        if (scope := int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())) > 1:
            return f"kernel.yama.ptrace_scope is {scope}, and must be 0 or 1"
    return (
        f"this system refuses ptrace ({os.strerror(code)}), as emulators and some containers' "
        "seccomp profiles do; Docker's default profile allows it"
    )


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"a plan traces the program in order to protect your files, but {cause}"
    )
