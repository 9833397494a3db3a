"""The process that runs planned programs, so that there is an outcome however they end.

It serves one `Planner`. Each plan arrives as a socket of its own, with the program's streams.
"""

import contextlib
import dataclasses
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NoReturn

from torchkeel.adapters.trackers import tracker_settings
from torchkeel.base.errors import InputError, TorchkeelError, UsageError
from torchkeel.launch import job
from torchkeel.launch.program import become, environment_for
from torchkeel.plan import processes
from torchkeel.plan.allowances import context_allowance
from torchkeel.plan.channel import POLL_SECONDS, Channel
from torchkeel.plan.evidence import End, Evidence, Halted, Outcome, Started, Stop
from torchkeel.plan.guard.call import Refusal
from torchkeel.plan.guard.guard import FOREIGN_PYTHON, Guard
from torchkeel.plan.guard.sends import SEND
from torchkeel.plan.guard.tracer import Tracer
from torchkeel.plan.ranks import choose_rank
from torchkeel.plan.request import Request
from torchkeel.snapshots.model import Frame

_RUNTIME = "torchkeel.plan.inside.startup"
_REPORT_SECONDS = 60
_IN_MID_WORK = ("signal", "file", "checkpoint")  # such a stop may leave a set of files unfinished


def main(descriptor: int) -> None:
    """Serves until the planner closes this socket, or dies."""
    processes.adopt_orphans()
    signalled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signalled.set())
    with socket.socket(fileno=descriptor) as planner:
        planner.set_inheritable(False)
        while (message := socket.recv_fds(planner, 4, 4))[0]:
            numbers, (own, *streams), *_ = message
            for received in (own, *streams):
                os.set_inheritable(received, False)
            by_number = dict(zip(numbers[1:], streams, strict=True))
            threading.Thread(target=_serve, args=(Connection(own), by_number, signalled)).start()


def _serve(planner: Connection, streams: Mapping[int, int], signalled: threading.Event) -> None:
    """Any further word from the planner, or its end, interrupts the plan."""
    with planner, contextlib.suppress(EOFError, ConnectionError):
        outcome: Outcome | TorchkeelError
        try:
            plan = _Plan(planner.recv(), streams, lambda: signalled.is_set() or planner.poll())
            outcome = plan.run()
        except TorchkeelError as error:
            outcome = error
        finally:
            for descriptor in streams.values():
                os.close(descriptor)
        planner.send(outcome)


class _Plan:
    """The tracer's thread only adds to `_stops`. All else happens on the plan's own."""

    def __init__(
        self, request: Request, streams: Mapping[int, int], is_interrupted: Callable[[], bool]
    ) -> None:
        self._request, self._streams, self._is_interrupted = request, streams, is_interrupted
        try:
            self._channel = Channel.create()
            self._guard = Guard(request.allow_writes, self._note_refusal, self._note_exit)
        except OSError as error:
            reason = f"can't create a temporary file ({error.strerror})"
            raise InputError(f"{reason}; set TMPDIR to a writable folder") from None
        self._messages = self._channel.follow()
        self._stops: queue.SimpleQueue[Stop] = queue.SimpleQueue()
        self._exit_status: int | None = None
        self._held_thread = 0
        self._lineage: list[int] = []  # the process of that thread, then its ancestors
        self._listeners: dict[int, int] = {}  # each Python process's thread that waits for the end
        self._halted: dict[int, Frame | None] = {}
        self._evidence: dict[int, Evidence] = {}

    def run(self) -> Outcome:
        with contextlib.closing(self._channel), contextlib.closing(self._guard):
            try:
                pid = self._start()
                stop = self._wait_for_stop()
                status = self._exit_status if stop.reason == "exit" else None
                if stop.action == FOREIGN_PYTHON:
                    raise _foreign_python(stop.path)
                self._collect_evidence()
            finally:
                self._guard.end()
            files = self._guard.finish(was_cut=stop.reason in _IN_MID_WORK)
        if stop.action:
            line = next(filter(None, map(self._halted.get, self._lineage)), None)
            stop = stop._replace(line=line)
        if status == 0 and pid in self._evidence:
            self._evidence[pid].died_of = None  # test runners keep errors that they expect
        return Outcome(stop, status, list(self._evidence.values()), files)

    def _start(self) -> int:
        environment = self._environment()

        def become_program() -> NoReturn:
            for number, descriptor in self._streams.items():
                os.dup2(descriptor, number)
            become(list(self._request.command), environment | {job.PID: str(os.getpid())})

        return Tracer().start(become_program, self._guard)

    def _environment(self) -> dict[str, str]:
        request = self._request
        options = {
            "spool": self._channel.address,
            "scratch": self._guard.scratch,
            "profile": dataclasses.asdict(request.profile),
            "context_bytes": context_allowance(request.profile).low,
            "steps": request.steps,
            "look_ahead": request.look_ahead,
            "conf": request.conf,
            "keep_going": request.keep_going,
            "keeps_files": bool(request.allow_writes),
            "rank": request.rank,
            "world_size": request.world_size,
            "cards": request.cards,
        }
        environment = environment_for(options, _RUNTIME) | tracker_settings(self._guard.scratch)
        if request.world_size:
            environment |= choose_rank(request.rank, request.world_size).environment()
        return environment

    def _note_refusal(self, refusal: Refusal, thread: int) -> None:
        if not self._held_thread:
            self._held_thread, self._lineage = thread, processes.lineage(thread)
            stop = Stop("file", action=refusal.action, path=refusal.target)
            self._stops.put(stop._replace(reason="upload") if refusal.action == SEND else stop)

    def _note_exit(self, status: int | None) -> None:
        self._exit_status = status
        self._stops.put(Stop("exit"))

    def _wait_for_stop(self) -> Stop:
        while not self._is_interrupted():
            self._read_messages()
            with contextlib.suppress(queue.Empty):
                stop = self._stops.get(timeout=POLL_SECONDS)
                # Ctrl-C reaches the program too, which may be the first to end.
                return Stop("signal") if self._is_interrupted() else stop
        return Stop("signal")

    def _read_messages(self) -> None:
        for message in next(self._messages):
            match message:
                case Stop():
                    self._stops.put(message)
                case Started():
                    self._listeners[message.pid] = message.thread
                case Halted():
                    self._halted[message.pid] = message.line
                case Evidence():
                    if not self._has_reported(message.pid):
                        self._evidence[message.pid] = message

    def _has_reported(self, pid: int) -> bool:
        return pid in self._evidence and self._evidence[pid].is_final

    def _collect_evidence(self) -> None:
        self._channel.post(End(self._held_thread))
        deadline = time.monotonic() + _REPORT_SECONDS
        while time.monotonic() < deadline:
            # Looked up before the messages are read, since a process reports just before it goes.
            gone = {pid for pid, t in self._listeners.items() if not processes.has_thread(pid, t)}
            self._read_messages()
            if all(map(self._has_reported, self._listeners.keys() - gone)):
                return
            time.sleep(POLL_SECONDS / 5)


def _foreign_python(executable: str | None) -> UsageError:
    return UsageError(
        f"the command starts {executable} without torchkeel, so the job would run for real. "
        f"It must use this Python, {sys.executable}, and keep its PYTHONPATH. To plan in another "
        "environment, install torchkeel there and start it from there, as in "
        "`conda run -n NAME torchkeel plan ...`"
    )
