"""Holds each system call that would change a file until we have judged it (seccomp_unotify(2)).

Only the kernel sees every writer: Rust libraries bypass the C library, and a shell script has no
Python in it. Reads don't come here, and cost nothing.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import re
import select
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchkeel.plan.guard.changes import WRITING_FLAGS, Action, Change, opening


class _Call(NamedTuple):
    numbers: tuple[int | None, int | None]  # on x86-64 and on AArch64
    action: Action | None  # None for the kinds of `open`, whose flags decide
    arguments: str  # d: folder's descriptor, p: path, f: flags, h: struct open_how, _: other


_CALLS = {
    "open": _Call((2, None), None, "pf"),
    "openat": _Call((257, 56), None, "dpf"),
    "openat2": _Call((437, 437), None, "dph"),
    "creat": _Call((85, None), "overwrite", "p"),
    "truncate": _Call((76, 45), "overwrite", "p"),
    "unlink": _Call((87, None), "delete", "p"),
    "unlinkat": _Call((263, 35), "delete", "dp"),
    "rmdir": _Call((84, None), "delete", "p"),
    "rename": _Call((82, None), "rename", "pp"),
    "renameat": _Call((264, 38), "rename", "dpdp"),
    "renameat2": _Call((316, 276), "rename", "dpdp"),
    "link": _Call((86, None), "link", "pp"),
    "linkat": _Call((265, 37), "link", "dpdp"),
    "mkdir": _Call((83, None), "create", "p"),
    "mkdirat": _Call((258, 34), "create", "dp"),
    "symlink": _Call((88, None), "create", "_p"),
    "symlinkat": _Call((266, 36), "create", "_dp"),
}


class _Machine(NamedTuple):
    column: int
    audit_arch: int
    seccomp: int


_MACHINES = {"x86_64": _Machine(0, 0xC000003E, 317), "aarch64": _Machine(1, 0xC00000B7, 277)}

# From linux/seccomp.h, linux/bpf_common.h and linux/prctl.h.
_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 38, 1, 8, 32, 1
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PATH_MAX = -100, 4096


class Request(NamedTuple):
    id: int
    thread: int
    call: _Call
    arguments: list[int]

    def change(self) -> Change | None:
        """Raises OSError if the caller's memory can't be read."""
        paths, flags, folder = [], 0, _AT_FDCWD
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            for kind, value in zip(self.call.arguments, self.arguments, strict=False):
                if kind == "d":
                    folder = ctypes.c_int(value).value
                elif kind == "p":
                    name = os.pread(memory.fileno(), _PATH_MAX, value).partition(b"\0")[0]
                    paths.append(self._absolute(os.fsdecode(name), folder))
                elif kind == "f":
                    flags = value
                elif kind == "h":
                    (flags,) = struct.unpack("Q", os.pread(memory.fileno(), 8, value))
        return Change(self.call.action, *paths) if self.call.action else opening(paths[0], flags)

    def _absolute(self, name: str, folder: int) -> str:
        if name.startswith("/"):
            return name
        link = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
        return os.path.join(os.readlink(f"/proc/{self.thread}/{link}"), name)


class Listener:
    """If this is closed, as when we are killed, the calls that it would have heard of fail."""

    def __init__(self, descriptor: int, calls: dict[int, _Call]) -> None:
        self._descriptor, self._calls = descriptor, calls

    def requests(self) -> Iterator[Request]:
        """Ends when no process is left to make one."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            received = bytearray(_NOTIFICATION.size)
            try:
                fcntl.ioctl(self._descriptor, _RECEIVE, received)
            except (FileNotFoundError, InterruptedError):  # the caller has died, or will retry
                continue
            identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
            yield Request(identity, thread, self._calls[number], arguments)

    def answer(self, request: Request, *, allow: bool) -> None:
        error, flags = (0, _CONTINUE) if allow else (-errno.EPERM, 0)
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(request.id, 0, error, flags))


def watch_this_thread() -> Listener | None:
    """Watch the calling thread and every process that it starts, for good. None if we can't."""
    machine = _MACHINES.get(platform.machine())
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if machine is None or version < (5, 5) or not _may_read_children():
        return None
    calls = {n: call for call in _CALLS.values() if (n := call.numbers[machine.column]) is not None}
    code = _filter(machine, calls)
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    # With this flag, a signal that arrives while we judge a call doesn't make it fail.
    flags = _NEW_LISTENER | (_WAIT_KILLABLE if version >= (5, 19) else 0)
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVS, 1, 0, 0, 0)))
    descriptor = libc.syscall(
        *map(ctypes.c_long, (machine.seccomp, _SET_MODE_FILTER, flags)), program
    )
    return Listener(descriptor, calls) if descriptor >= 0 else None


def _may_read_children() -> bool:
    try:
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return True
    return scope < 2


def _filter(machine: _Machine, calls: dict[int, _Call]) -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true and if false, and an operand."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    code = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, machine.audit_arch), allow]
    code.append((_LOAD, 0, 0, _NUMBER_AT))
    for number, call in calls.items():
        body = [notify]
        if "f" in call.arguments:
            load_flags = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * call.arguments.index("f"))
            body = [load_flags, (_IF_ANY_BIT, 0, 1, WRITING_FLAGS), notify, allow]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*code, allow]
