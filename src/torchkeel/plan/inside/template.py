"""Leaves a copy of the program at its fork point, from which later plans are forked.

They then skip the imports, and all else that the program did before it looked at its arguments.
Where a fork might differ from a fresh process there is no copy, and later plans start afresh.
"""

import contextlib
import importlib
import json
import os
import random
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchkeel.base import guard
from torchkeel.base.import_hook import when_imported
from torchkeel.launch import job
from torchkeel.launch.job import Job
from torchkeel.plan import handover, processes
from torchkeel.plan.inside.fork_point import ForkPoint
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import card_module

_exit_at_once = os._exit
_HARMLESS_FILES = ("/proc/", "/dev/null", "/dev/urandom")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # it only returns idle memory


_Order = tuple[dict[str, Any], list[str]]  # a later plan's options and arguments
Begin = Callable[[dict[str, Any]], object]
"""Gets the options of a later plan, in the process that was forked for it."""


def offer(gpu: VirtualGpu, own: Job, begin: Begin) -> "Template | None":
    """Only the command itself can be copied: a wrapper may have acted on the arguments."""
    if not (invitation := os.environ.pop(handover.INVITATION, "")):
        return None
    descriptor, count, name = invitation.split(" ", 2)
    is_named = name.startswith("python") or name == os.path.basename(sys.argv[0])
    if own.is_launched and is_named and len(sys.argv) - 1 == int(count):
        return Template(gpu, socket.socket(fileno=int(descriptor)), own.options["spool"], begin)
    guard.tell("no_template")
    return None


class Template:
    def __init__(
        self, gpu: VirtualGpu, supervisor: socket.socket, spool: list[Any], begin: Begin
    ) -> None:
        self.is_forking = False  # the runtime's own work after a fork then waits for `begin`
        self._gpu, self._supervisor, self._begin = gpu, supervisor, begin
        supervisor.set_inheritable(False)
        self._pid, self._threads_at_start = os.getpid(), _threads()
        self._files_at_start = _open_files() | {(spool[1], spool[2])}
        self._point = ForkPoint(self._arrive)
        when_imported("torch", self._note_torch)

    def _note_torch(self) -> None:
        self._point.has_torch = True

    def _arrive(self) -> list[str] | None:
        with self._supervisor:
            if not (os.getpid() == self._pid and self._point.has_torch and self._is_forkable()):
                guard.tell("no_template")
                return None
            with contextlib.suppress(Exception):
                importlib.import_module("torch._dynamo")  # as the first optimizer would
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            with self._forking():
                order = self._leave_copy()
        if order is None:
            return None
        options, arguments = order
        os.environ[job.OPTIONS] = json.dumps(options)  # for the Pythons that it starts
        os.environ[job.PID] = os.environ[job.LEADER] = str(os.getpid())
        self._begin(options)
        return arguments

    def _is_forkable(self) -> bool:
        """Forks would share what is open or mapped, and lack threads, children and timers."""
        with open("/proc/self/maps") as mappings:
            shares_memory = any(line.split()[1] == "rw-s" for line in mappings)
        return not (
            card_module().is_initialized()
            or not guard.allows_sending()
            or threading.active_count() > 1
            or threading.current_thread() is not threading.main_thread()
            or shares_memory
            or _has_children()
            or any(signal.getitimer(signal.ITIMER_REAL))
            or _open_files() - self._files_at_start
        )

    @contextlib.contextmanager
    def _forking(self) -> Iterator[None]:
        seed, self.is_forking = random.getstate(), True  # which a fork would replace
        try:
            yield
        finally:
            self.is_forking = False
            random.setstate(seed)

    def _leave_copy(self) -> _Order | None:
        """Returns None in this process, and its order in each later plan's."""
        reader, writer = os.pipe()
        if not (child := os.fork()):
            if copy := os.fork():  # twice, so that the program has no child
                os.write(writer, str(copy).encode())
                _exit_at_once(0)
            os.close(reader)
            os.close(writer)
            return self._serve()
        os.close(writer)
        with open(reader, "rb") as pipe, contextlib.suppress(ChildProcessError):
            copy = int(pipe.read())
            os.waitpid(child, 0)
        # Only now, since thread pools that can survive a fork have just shut themselves down.
        if _threads() <= self._threads_at_start:
            guard.tell("template", copy, self._gpu.has_shown_its_card)
        else:
            processes.kill(copy)
            guard.tell("no_template")
        return None

    def _serve(self) -> _Order:
        try:
            ignored = (signal.SIGINT, signal.SIGCHLD)
            handlers = {number: signal.signal(number, signal.SIG_IGN) for number in ignored}
            nothing = os.open(os.devnull, os.O_RDWR)
            _take_streams(dict.fromkeys(range(3), nothing))
            while received := handover.receive(self._supervisor):
                connection, streams = received
                with connection:
                    order: _Order = connection.recv()
                if not os.fork():
                    _take_streams(streams)
                    for number, handler in handlers.items():
                        signal.signal(number, handler or signal.SIG_DFL)
                    return order
                for descriptor in streams.values():
                    os.close(descriptor)
        except BaseException:  # which must not unwind into the program
            return _exit_at_once(1)
        return _exit_at_once(0)


def _take_streams(streams: handover.Streams) -> None:
    for number, descriptor in streams.items():
        os.dup2(descriptor, number)
    for descriptor in set(streams.values()):
        os.close(descriptor)


def _threads() -> set[int]:
    found = set()
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):
            is_alive = processes.field(thread, "State:") != "Z"
            if is_alive and processes.field(thread, "Name:") not in _HARMLESS_THREADS:
                found.add(thread)
    return found


def _open_files() -> set[tuple[int, int]]:
    found = set()
    for link, status in processes.open_files(os.getpid()):
        with contextlib.suppress(OSError):
            if not os.readlink(link).startswith(_HARMLESS_FILES):
                found.add((status.st_dev, status.st_ino))
    return found


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
