"""The process that runs planned programs, so that there is an outcome however they end.

It serves one `Planner`. Each plan arrives as a socket of its own, with the program's streams.
"""

import contextlib
import dataclasses
import itertools
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from torchkeel.adapters.trackers import tracker_settings
from torchkeel.base.errors import InputError, TorchkeelError, UsageError
from torchkeel.launch import job
from torchkeel.launch.program import become, environment_for
from torchkeel.plan import handover, processes
from torchkeel.plan.allowances import context_allowance
from torchkeel.plan.channel import POLL_SECONDS, Channel
from torchkeel.plan.evidence import End, Evidence, Halted, Outcome, Started, Stop
from torchkeel.plan.guard.call import Refusal
from torchkeel.plan.guard.guard import FOREIGN_PYTHON, Guard
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.prepared import Prepared
from torchkeel.plan.guard.sends import SEND
from torchkeel.plan.ranks import choose_rank
from torchkeel.plan.request import Request
from torchkeel.plan.templates import Template, Templates, split_command
from torchkeel.snapshots.model import Frame

_RUNTIME = "torchkeel.plan.inside.startup"
_REPORT_SECONDS = 60
_TURNS_PER_MEASUREMENT = 10
_IN_MID_WORK = ("signal", "file", "checkpoint")  # such a stop may leave a set of files unfinished


def main(descriptor: int, forks: int) -> None:
    """Serves until the planner closes this socket, or dies."""
    processes.adopt_orphans()
    shared, plans = _Shared(Templates() if forks else None), list[threading.Thread]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: shared.signalled.set())
    with socket.socket(fileno=descriptor) as planner:
        planner.set_inheritable(False)
        while received := handover.receive(planner):
            plans.append(threading.Thread(target=_serve, args=(*received, shared)))
            plans[-1].start()
    for plan in plans:
        plan.join()
    shared.prepared.close()
    if shared.templates:
        shared.templates.close()


@dataclasses.dataclass
class _Shared:
    templates: Templates | None
    prepared: Prepared = dataclasses.field(default_factory=Prepared)
    signalled: threading.Event = dataclasses.field(default_factory=threading.Event)


def _serve(planner: Connection, streams: handover.Streams, shared: _Shared) -> None:
    """Any further word from the planner, or its end, interrupts the plan."""
    with planner, contextlib.suppress(EOFError, ConnectionError):
        outcome: Outcome | TorchkeelError
        try:
            plan = _Plan(planner.recv(), streams, shared, planner.poll)
            outcome = plan.run()
        except TorchkeelError as error:
            outcome = error
        finally:
            for descriptor in streams.values():
                os.close(descriptor)
        planner.send((outcome, plan.most_memory))


class _Plan:
    """The tracer's thread calls the `note_` methods. All else happens on the plan's own."""

    def __init__(
        self,
        request: Request,
        streams: handover.Streams,
        shared: _Shared,
        has_word: Callable[[], bool],
    ) -> None:
        self._request, self._streams, self._shared = request, streams, shared
        self._has_word = has_word
        self.most_memory = 0
        self._awaited: Template | None = None  # which this plan's program may leave
        self._stops: queue.SimpleQueue[Stop] = queue.SimpleQueue()
        self._exit_status: int | None = None
        self._held_thread = 0
        self._lineage: list[int] = []  # the process of that thread, then its ancestors
        self._listeners: dict[int, int] = {}  # each Python process's thread that waits for the end
        self._halted: dict[int, Frame | None] = {}
        self._evidence: dict[int, Evidence] = {}

    def run(self) -> Outcome:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.note_template, None, False)
            try:
                pid = self._start(cleanup)
            except OSError as error:
                raise InputError(
                    f"can't start a plan ({error.strerror}); TMPDIR must name a writable folder"
                ) from None
            stop = self._wait_for_stop()
            status = self._exit_status if stop.reason == "exit" else None
            if stop.action == FOREIGN_PYTHON:
                raise _foreign_python(stop.path)
            self._collect_evidence()
            self._measure_memory()
            self._guard.end()
            files = self._guard.finish(was_cut=stop.reason in _IN_MID_WORK)
        if stop.action:
            line = next(filter(None, map(self._halted.get, self._lineage)), None)
            stop = stop._replace(line=line)
        if status == 0 and pid in self._evidence:
            self._evidence[pid].died_of = None  # test runners keep errors that they expect
        return Outcome(stop, status, list(self._evidence.values()), files)

    def note_template(self, guard: Guard | None, knows_its_card: bool) -> None:
        if self._awaited and self._shared.templates:
            self._shared.templates.settle(self._awaited, guard, knows_its_card)

    def note_prepared(self, overlay: Overlay, paths: list[str]) -> None:
        if self._shared.templates:
            self._shared.prepared.add(overlay, paths)

    def _start(self, cleanup: contextlib.ExitStack) -> int:
        templates = self._shared.templates
        template = templates.find(self._request) if templates else None
        self._awaited = template if template and template.is_awaited else None
        self._channel = cleanup.enter_context(contextlib.closing(Channel.create()))
        self._messages = self._channel.follow()
        if self._request.workload:  # too large for the environment
            self._channel.post(self._request.workload)
        if template and template.guard:
            self._guard = self._new_guard(cleanup, template.guard)
            order = self._options(), split_command(self._request.command)[1]
            if pid := template.fork(self._guard, order, self._streams):
                return pid
        self._guard = self._new_guard(cleanup, None)
        environment, command = self._environment(), list(self._request.command)

        def become_program() -> NoReturn:
            for number, descriptor in self._streams.items():
                os.dup2(descriptor, number)
            if self._awaited:
                environment[handover.INVITATION] = self._awaited.invite(command)
            become(command, environment | {job.PID: str(os.getpid())})

        try:
            return self._guard.tracer.start(become_program, self._guard)
        finally:
            if self._awaited:
                self._awaited.program_end.close()

    def _new_guard(self, cleanup: contextlib.ExitStack, base: Guard | None) -> Guard:
        guard = Guard(self, self._request.allow_writes, base)
        cleanup.callback(guard.close)
        if not self._request.allow_writes:
            self._shared.prepared.show_in(guard.overlay)
        return guard

    def _options(self) -> dict[str, object]:
        request = self._request
        return {
            "spool": self._channel.address,
            "scratch": self._guard.overlay.scratch,
            "profile": dataclasses.asdict(request.profile),
            "context_bytes": context_allowance(request.profile).low,
            "steps": request.steps,
            "look_ahead": request.look_ahead,
            "conf": request.conf,
            "keep_going": request.keep_going,
            "verbose": request.verbose,
            "watches": request.watches,
            "edits": pickle.dumps(request.edits).hex(),
            "keeps_files": bool(request.allow_writes),
            "rank": request.rank,
            "world_size": request.world_size,
            "cards": request.cards,
        }

    def _environment(self) -> dict[str, str]:
        request, scratch = self._request, self._guard.overlay.scratch
        environment = environment_for(self._options(), _RUNTIME) | tracker_settings(scratch)
        if request.world_size:
            environment |= choose_rank(request.rank, request.world_size).environment()
        return environment

    def note_refusal(self, refusal: Refusal, thread: int) -> None:
        if not self._held_thread:
            self._held_thread, self._lineage = thread, processes.lineage(thread)
            stop = Stop("file", action=refusal.action, path=refusal.target)
            self._stops.put(stop._replace(reason="upload") if refusal.action == SEND else stop)

    def note_exit(self, status: int | None) -> None:
        self._exit_status = status
        self._stops.put(Stop("exit"))

    def _is_interrupted(self) -> bool:
        return self._shared.signalled.is_set() or self._has_word()

    def _wait_for_stop(self) -> Stop:
        for turn in itertools.count():
            if self._is_interrupted():
                break
            self._read_messages()
            if turn % _TURNS_PER_MEASUREMENT == 0:
                self._measure_memory()
            with contextlib.suppress(queue.Empty):
                stop = self._stops.get(timeout=POLL_SECONDS)
                # Ctrl-C reaches the program too, which may be the first to end.
                return Stop("signal") if self._is_interrupted() else stop
        return Stop("signal")

    def _measure_memory(self) -> None:
        now = sum(map(processes.own_memory, self._guard.pids()))
        self.most_memory = max(self.most_memory, now)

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
                    if message.cards:  # it is too late for a copy, so nobody should wait for one
                        self.note_template(None, False)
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
