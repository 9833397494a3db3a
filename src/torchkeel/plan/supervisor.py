"""Runs the program as a child, so that there is a verdict however it ends."""

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.program import environment_for
from torchkeel.plan import processes
from torchkeel.plan.allowances import context_allowance
from torchkeel.plan.guard import syscalls
from torchkeel.plan.guard.caches import Caches
from torchkeel.plan.guard.ledger import Ledger
from torchkeel.plan.guard.leftovers import remove_leftovers, remove_temporaries
from torchkeel.plan.inside.uploads import tracker_settings
from torchkeel.plan.messages import AUDIT, Ask, Evidence, Halted, Stop, Wait, receive

_RUNTIME = "torchkeel.plan.inside.runtime"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HALT_SECONDS = 2  # for a process to hear of the end, before its held calls are made to fail
_REPORT_SECONDS = 60


@dataclass(frozen=True)
class Request:
    command: list[str]
    profile: DeviceProfile
    steps: int | None = 5
    conf: str | None = None
    keep_going: bool = False
    allow_writes: Sequence[str] = ()
    stdout: int | None = None  # where the program's output goes, if not to ours


@dataclass
class Outcome:
    stop: Stop
    exit_status: int | None = None  # None if we ended it; negative for a signal
    evidence: list[Evidence] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    guard_sees_all: bool = True


def supervise(request: Request) -> Outcome:
    """Call it from the main thread of a process that has no other children."""
    ledger = Ledger(Caches(os.environ, os.getcwd()), request.allow_writes)
    with tempfile.TemporaryDirectory(prefix="torchkeel-", ignore_cleanup_errors=True) as scratch:
        supervisor = _Supervisor(request, ledger, scratch)
        outcome = supervisor.run()
    outcome.removed = supervisor.tidy_up()
    return outcome


class _Supervisor:
    def __init__(self, request: Request, ledger: Ledger, scratch: str) -> None:
        self._request, self._ledger, self._scratch = request, ledger, scratch
        self._changed = threading.Condition()  # guards all that follows
        self._stop: Stop | None = None
        self._exit_status: int | None = None
        self._culprit = 0  # the thread that was about to harm a file
        self._held: list[syscalls.Request] = []
        self._waiting: set[int] = set()
        self._lines: dict[int, Any] = {}  # of the processes that have halted
        self._evidence: dict[int, Evidence] = {}
        self._files: dict[str, set[str]] = {"weights": set(), "genuine": set()}
        self._listener: syscalls.Listener | None = None

    def run(self) -> Outcome:
        processes.adopt_orphans()
        with _serving(self._scratch, self._serve) as address, _on_signals(self._interrupt):
            # On a thread of its own, since the filter stays on the thread that sets it.
            with ThreadPoolExecutor(1) as starter:
                program = starter.submit(self._start, address).result()
            try:
                if self._listener:
                    _in_background(self._watch_calls, self._listener)
                _in_background(processes.reap, program, self._exited)
                with self._changed:
                    self._changed.wait_for(lambda: self._stop)
                self._collect()
                return self._outcome()
            finally:
                processes.kill_descendants()

    def tidy_up(self) -> list[str]:
        times = [each.weights_since for each in self._evidence.values() if each.weights_since]
        weights, genuine = self._files["weights"], self._files["genuine"]
        if self._exit_status is None or self._exit_status < 0:
            remove_temporaries(self._ledger)
        return remove_leftovers(
            self._ledger, weights_since=min(times, default=None), weights=weights, genuine=genuine
        )

    def _start(self, address: str) -> subprocess.Popen[bytes]:
        request = self._request
        options = {
            "address": address,
            "profile": dataclasses.asdict(request.profile),
            "context_bytes": context_allowance(request.profile).low,
            "steps": request.steps,
            "conf": request.conf,
            "keep_going": request.keep_going,
        }
        environment = environment_for(options, _RUNTIME) | tracker_settings(self._scratch)
        self._listener = syscalls.watch_this_thread()
        environment[AUDIT] = "" if self._listener else "1"
        return processes.spawn(request.command, environment, request.stdout)

    def _watch_calls(self, listener: syscalls.Listener) -> None:
        for request in listener.requests():
            try:
                change = request.change()
            except PermissionError:  # a process that hides its memory could be doing anything
                listener.answer(request, allow=False)
                continue
            except (OSError, OverflowError):  # a bad argument, which the kernel will refuse
                change = None
            with self._changed:
                if change is None or self._admit(Ask(change, request.thread)):
                    listener.answer(request, allow=True)
                else:
                    self._held.append(request)

    def _admit(self, ask: Ask) -> bool:
        if self._stop:
            return False
        if harm := self._ledger.admit(ask.change, of_weights=ask.holds == "weights"):
            self._culprit = ask.thread
            self._end(Stop("file", change=harm))
            return False
        if ask.holds:
            self._files[ask.holds].add(os.path.realpath(ask.change.path))
        return True

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            message = receive(connection)
            with self._changed:
                is_answered = self._take(message)
                self._changed.notify_all()
                if isinstance(message, Wait):
                    self._changed.wait_for(lambda: self._stop)
            if is_answered:
                connection.sendall(pickle.dumps(self._culprit))
            connection.recv(1)  # until the sender is done, or dead

    def _take(self, message: object) -> bool:
        """Returns whether its sender may go on."""
        match message:
            case Stop():
                self._end(message)
                return False
            case Ask():
                return self._admit(message)
            case Wait():
                self._waiting.add(message.pid)
            case Halted():
                self._lines[message.pid] = message.line
            case Evidence() if not self._has_reported(message.pid):
                self._evidence[message.pid] = message
        return True

    def _has_reported(self, pid: int) -> bool:
        return pid in self._evidence and self._evidence[pid].is_final

    def _end(self, stop: Stop) -> None:
        with self._changed:
            self._stop = self._stop or stop
            self._changed.notify_all()

    def _interrupt(self) -> None:
        self._end(Stop("signal"))

    def _exited(self, status: int) -> None:
        with self._changed:
            if self._stop is None:
                self._exit_status = status
                self._end(Stop("exit"))

    def _collect(self) -> None:
        """Wait for the evidence of each process that is still there."""
        started = time.monotonic()
        with self._changed:
            while (waited := time.monotonic() - started) < _REPORT_SECONDS:
                late = [pid for pid in self._waiting if not self._has_reported(pid)]
                if not (late := list(filter(processes.is_running, late))):
                    return
                # Native code may be held with the GIL, which its process needs in order to report.
                if waited > _HALT_SECONDS and self._listener and set(late) - set(self._lines):
                    while self._held:
                        self._listener.answer(self._held.pop(), allow=False)
                self._changed.wait(0.1)

    def _outcome(self) -> Outcome:
        assert self._stop
        stop = self._stop
        if stop.reason == "file":
            lines = (self._lines.get(pid) for pid in processes.lineage(self._culprit))
            stop = stop._replace(line=next(filter(None, lines), None))
        evidence = list(self._evidence.values())
        return Outcome(stop, self._exit_status, evidence, guard_sees_all=bool(self._listener))


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


@contextlib.contextmanager
def _serving(folder: str, serve: Callable[[socket.socket], object]) -> Iterator[str]:
    """Yields the socket's address, which goes through /proc to be short enough for one."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                _in_background(serve, server.accept()[0])

    descriptor = os.open(folder, os.O_RDONLY)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"/proc/{os.getpid()}/fd/{descriptor}/socket")
        server.listen(socket.SOMAXCONN)
        _in_background(accept)
        yield address
    os.close(descriptor)


@contextlib.contextmanager
def _on_signals(act: Callable[[], object]) -> Iterator[None]:
    wanted = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: _in_background(act)) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
