"""A worker's share of the machine: how many threads its operators use, and on which cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.cpu import _torch

MAX_THREADS = 4096  # OpenMP ends the process if it can't create as many as it was told to


class Placement(NamedTuple):
    threads: int | None = None
    cores: tuple[int, ...] | None = None

    def apply(self, started_by_worker: bool) -> None:
        """Place the calling thread. The helper threads of GNU's OpenMP inherit its cores."""
        # PyTorch sets a thread up at its first use. That must come before ours, and under the GIL:
        # after a fork, two threads that do it at once race to rebuild a pool.
        torch.get_num_threads()
        if self.threads:
            # `torch.set_num_threads` would also set the count of every later thread.
            for set_threads in _thread_setters():
                set_threads(self.threads)
        if self.cores:  # last, since LLVM's OpenMP unpins a thread when it first meets it
            os.sched_setaffinity(0, self.cores)
        elif started_by_worker and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, _allowed_cores())  # it has inherited that worker's


ANYWHERE = Placement()


def checked(threads: int | None, cores: Iterable[int] | None) -> Placement:
    chosen = None if cores is None else _checked_cores(cores)
    if threads is None:
        return Placement(len(chosen) if chosen else None, chosen)
    threads = _integer(threads, "threads must be an integer")
    if not 1 <= threads <= MAX_THREADS:
        raise UsageError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if not _thread_setters():
        raise UnsupportedError(
            "can't find this PyTorch's OpenMP, so a stream can't have its own number of threads; "
            "leave `threads` out"
        )
    return Placement(threads, chosen)


def _checked_cores(cores: Iterable[int]) -> tuple[int, ...]:
    rule = "cores must be the numbers of cores, such as [0, 1] or range(4)"
    if not isinstance(cores, Iterable) or isinstance(cores, str | bytes):
        raise TypeError(f"{rule}, not {cores!r}")
    if not hasattr(os, "sched_setaffinity"):
        raise UnsupportedError("pinning a stream to cores needs Linux; leave `cores` out")
    allowed, chosen = _allowed_cores(), set()
    for core in (_integer(core, rule) for core in cores):
        if core not in allowed:
            raise UsageError(f"this process can't use core {core}; it has {sorted(allowed)}")
        chosen.add(core)
    if not chosen:
        raise UsageError("cores is empty; name at least one core, or leave it out")
    return tuple(sorted(chosen))


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(os.getpid())  # the main thread's, whichever thread asks


def _integer(value: Any, rule: str) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{rule}, not {value!r}")


@functools.cache
def _thread_setters() -> list[Callable[[int], object]]:
    """The functions that set the calling thread's count alone. None, without OpenMP."""
    libraries = ctypes.CDLL(_torch.extension_path())
    if not hasattr(libraries, "omp_set_num_threads"):
        return []
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [libraries[name] for name in names if hasattr(libraries, name)]
