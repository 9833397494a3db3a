"""One stopped system call, and the way into the thread that made it."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Sequence

from torchkeel.plan.guard.seccomp import MACHINE, failure
from torchkeel.plan.guard.syscalls import AT_EMPTY_PATH, AT_FDCWD, CALLS

_PATH_MAX = 4096
_RED_ZONE = 128  # below the stack pointer, and still the program's


class Refusal(Exception):
    """The call can't be made without harm, so the plan has to end."""

    def __init__(self, action: str, target: str, reason: str | None = None) -> None:
        self.action, self.target, self.reason = action, target, reason


class Call:
    """Its arguments go by their letters in the table of system calls."""

    def __init__(self, thread: int, registers: Sequence[int], memory: Callable[[int], int]) -> None:
        """`memory` gives the descriptor of a thread's memory."""
        self.thread, self._registers, self._memory = thread, registers, memory
        self.signature = CALLS[registers[MACHINE.number] & 0xFFFFFFFF]
        self.changes: dict[int, int] = {}  # new values of registers, for as long as the call runs
        self.on_return: Callable[[int], object] | None = None  # gets the call's result
        self._pushed_bytes = _RED_ZONE

    def __getitem__(self, letter: str) -> int:
        position = self.signature.arguments.find(letter)
        return self._registers[MACHINE.arguments[position]] if position >= 0 else 0

    @property
    def flags(self) -> int:
        return self.signature.flags | self["f"]

    @property
    def descriptor(self) -> int:
        return ctypes.c_int(self["d"]).value

    def path(self, *, last: bool = False) -> tuple[str, str]:
        """A path, and the real folder that it starts from. A descriptor alone has the path ""."""
        letters = self.signature.arguments
        at = letters.rfind("p") if last else letters.find("p")
        address = self._registers[MACHINE.arguments[at]] if at >= 0 else 0
        path = self.read_text(address) if address else ""
        if path.startswith("/"):
            return path, "/"
        may_be_empty = self.signature.handler != "open" and self.flags & AT_EMPTY_PATH
        if address and not path and not may_be_empty:
            raise failure(errno.ENOENT)
        before, descriptor = max(at - 1, 0), AT_FDCWD
        if letters[before] == "d":
            descriptor = ctypes.c_int(self._registers[MACHINE.arguments[before]]).value
        try:
            return path, self.link("cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}")
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def replace(self, letter: str, value: int) -> None:
        self.changes[MACHINE.arguments[self.signature.arguments.index(letter)]] = value

    def push(self, data: bytes) -> int:
        """Put data and a closing zero on the thread's stack. Returns their address."""
        self._pushed_bytes += len(data) + 16
        address = (self._registers[MACHINE.stack] - self._pushed_bytes + 8) & ~7
        self.write(address, data + b"\0")
        return address

    def read(self, address: int, size: int) -> bytes:
        memory = self._memory(self.thread)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None

    def read_words(self, address: int, count: int) -> tuple[int, ...]:
        if len(data := self.read(address, 8 * count)) < 8 * count:
            raise failure(errno.EFAULT)
        return struct.unpack(f"{count}Q", data)

    def read_text(self, address: int) -> str:
        for size in (256, _PATH_MAX):
            path, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return os.fsdecode(path)
        raise failure(errno.ENAMETOOLONG)

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory(self.thread), data, address)

    def link(self, name: str) -> str:
        """The target of one of the thread's links under /proc."""
        return os.readlink(f"/proc/{self.thread}/{name}")
