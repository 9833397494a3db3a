"""What /proc says of the processes and threads that a planned program grows into."""

import contextlib
import ctypes
import os
import signal
import stat
from collections.abc import Iterator

import psutil

_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Then a process whose parent has ended is ours to reap, which a container's init may not."""
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))


def field(thread: int, name: str, file: str = "status") -> str:
    """The value of a "name: value" line in one of the thread's files, or "" if there is none."""
    with open(f"/proc/{thread}/{file}", "rb") as lines:
        values = (line.split()[1] for line in lines if line.startswith(name.encode()))
        return next(values, b"").decode()


def process_of(thread: int) -> int:
    """0 if the thread has gone."""
    try:
        return int(field(thread, "Tgid:") or 0)
    except OSError:
        return 0


def lineage(thread: int) -> list[int]:
    """The process of a thread, then its ancestors."""
    try:
        pid = process_of(thread)
        return [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
    except psutil.Error:
        return []


def program_of(pid: int) -> str:
    with open(f"/proc/{pid}/cmdline", "rb") as words:
        return os.fsdecode(words.read().partition(b"\0")[0])


def open_files(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    """The link of each of a process's descriptors, and the status of what it leads to."""
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield (link := f"/proc/{pid}/fd/{number}"), os.stat(link)


def files_being_written(pid: int) -> Iterator[str]:
    for link, _ in open_files(pid):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def own_memory(pid: int) -> int:
    """Its resident bytes, without the mapped files that the system can drop or share."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)


def will_handle(thread: int, number: int) -> bool:
    """Whether a signal would reach a handler at once. False if the kernel doesn't say."""
    try:
        caught, blocked = (int(field(thread, name), 16) for name in ("SigCgt:", "SigBlk:"))
    except (OSError, ValueError):
        return False
    return bool((caught & ~blocked) >> (number - 1) & 1)


def signal_thread(pid: int, thread: int, number: int) -> None:
    """Does nothing unless the thread is one of that process's."""
    ctypes.CDLL(None).tgkill(pid, thread, number)


def kill(thread: int, number: int = signal.SIGKILL) -> None:
    """Signal the thread's whole process."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(thread, number)


def has_thread(pid: int, thread: int) -> bool:
    return os.path.exists(f"/proc/{pid}/task/{thread}")
