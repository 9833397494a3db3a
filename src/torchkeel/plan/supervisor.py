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

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.program import environment_for
from torchkeel.plan import processes
from torchkeel.plan.allowances import context_allowance
from torchkeel.plan.guard import leftovers, syscalls
from torchkeel.plan.guard.caches import Caches
from torchkeel.plan.guard.ledger import Ledger
from torchkeel.plan.inside.uploads import tracker_settings
from torchkeel.plan.messages import AUDIT, PARK, Ask, Evidence, Halted, Stop, Wait, receive, send
from torchkeel.plan.ranks import choose_rank
from torchkeel.snapshots.model import Frame

_RUNTIME = "torchkeel.plan.inside.runtime"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HALT_SECONDS = 0.5  # for a process to hear of the end, before we suspect that it can't
_REPORT_SECONDS = 60


@dataclass(frozen=True)
class Request:
    command: list[str]
    profile: DeviceProfile
    steps: int | None
    conf: str | None
    keep_going: bool
    allow_writes: Sequence[str]
    stdout: int | None  # where the program's output goes, if not to ours
    rank: int = 0
    world_size: int | None = None  # if None, a launcher may tell


@dataclass
class Outcome:
    stop: Stop
    exit_status: int | None = None  # None if we ended it; negative for a signal
    evidence: list[Evidence] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    guard_sees_all: bool = True


def supervise(request: Request) -> Outcome:
    """Call it from the main thread of a process that has no other children."""
    processes.adopt_orphans()
    supervisor = _Supervisor(request)
    with _on_signals(lambda: supervisor.end(Stop("signal"))):
        try:
            with tempfile.TemporaryDirectory(prefix="torchkeel-") as scratch:
                outcome = supervisor.run(scratch)
        finally:
            removed = supervisor.tidy_up()
    return dataclasses.replace(outcome, removed=removed)


class _Supervisor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._listener: syscalls.Listener | None = None
        self._changed = threading.Condition()  # guards all that follows
        self._ledger = Ledger(Caches(os.environ, os.getcwd()), request.allow_writes)
        self._stop: Stop | None = None
        self._exit_status: int | None = None
        self._culprit = 0  # the thread that was about to harm a file
        self._held: list[syscalls.Request] = []
        self._waiting: dict[socket.socket, int] = {}  # each living Python, by its connection
        self._halted: dict[int, Frame | None] = {}
        self._evidence: dict[int, Evidence] = {}

    def run(self, scratch: str) -> Outcome:
        with _serving(scratch, self._serve) as address:
            # On a thread of its own, since the kernel's filter stays on the thread that sets it.
            with ThreadPoolExecutor(1) as starter:
                program = starter.submit(self._start, address, scratch).result()
            try:
                if self._listener:
                    _in_background(self._watch_calls, self._listener)
                _in_background(processes.reap, program, self._exited)
                with self._changed:
                    while self._stop is None:
                        self._changed.wait(0.1)  # a signal may go to another thread
                    self._collect_evidence()
                    return self._outcome(program.pid)
            finally:
                self.end(Stop("signal"))
                processes.kill_descendants()

    def end(self, stop: Stop) -> None:
        with self._changed:
            if self._stop is None:
                self._stop = stop
                for connection in self._waiting:
                    self._answer(connection)
                self._changed.notify_all()

    def tidy_up(self) -> list[str]:
        evidence, status = self._evidence.values(), self._exit_status
        leftovers.remove_temporaries(self._ledger, was_killed=status is None or status < 0)
        since = min((each.weights_since for each in evidence if each.weights_since), default=None)
        any_format = any(each.host_has_invented_values or not each.is_final for each in evidence)
        return leftovers.remove_checkpoints(self._ledger, since, any_format=any_format)

    def _start(self, address: str, scratch: str) -> subprocess.Popen[bytes]:
        request = self._request
        options = {
            "address": address,
            "profile": dataclasses.asdict(request.profile),
            "context_bytes": context_allowance(request.profile).low,
            "steps": request.steps,
            "conf": request.conf,
            "keep_going": request.keep_going,
            "rank": request.rank,
            "world_size": request.world_size,
        }
        environment = environment_for(options, _RUNTIME) | tracker_settings(scratch)
        if request.world_size:
            environment |= choose_rank(request.rank, request.world_size).environment()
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
        if self._stop is None and (harm := self._ledger.admit(ask.change, ask.holds)):
            self._culprit = ask.thread
            self.end(Stop("file", change=harm))
        return self._stop is None

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                message = receive(connection)
                with self._changed:
                    if self._take(message, connection):
                        self._answer(connection)
                    self._changed.notify_all()
                connection.recv(1)  # until the sender is done, or dead
            with self._changed:
                self._waiting.pop(connection, None)
                self._changed.notify_all()

    def _take(self, message: object, connection: socket.socket) -> bool:
        """Returns whether to answer now."""
        match message:
            case Stop():
                self.end(message)
                return False
            case Ask():
                return self._admit(message)
            case Wait():
                self._waiting[connection] = message.pid
                connection.sendall(b"!", socket.MSG_NOSIGNAL)
                return self._stop is not None
            case Halted():
                self._halted[message.pid] = message.line
            case Evidence() if not self._has_reported(message.pid):
                self._evidence[message.pid] = message
        return True

    def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            send(connection, self._culprit)

    def _has_reported(self, pid: int) -> bool:
        return pid in self._evidence and self._evidence[pid].is_final

    def _exited(self, status: int) -> None:
        with self._changed:
            if self._stop is None:
                self._exit_status = status
                self.end(Stop("exit"))

    def _collect_evidence(self) -> None:
        started = time.monotonic()
        while (waited := time.monotonic() - started) < _REPORT_SECONDS:
            late = {pid for pid in self._waiting.values() if not self._has_reported(pid)}
            if not late:
                return
            if waited > _HALT_SECONDS:
                self._park_held_threads(late - self._halted.keys())
            self._changed.wait(0.1)

    def _park_held_threads(self, pids: set[int]) -> None:
        """Native code may be held with the GIL, which its process needs in order to report.

        The signal arrives as the refused call returns, so that code never learns of the refusal.
        """
        for request in list(self._held):
            owner = processes.lineage(request.thread)[:1]
            if self._listener and pids.intersection(owner):
                processes.signal_thread(owner[0], request.thread, PARK)
                self._listener.answer(request, allow=False)
                self._held.remove(request)

    def _outcome(self, program_pid: int) -> Outcome:
        assert self._stop
        stop = self._stop
        if stop.reason == "file":
            lines = map(self._halted.get, processes.lineage(self._culprit))
            stop = stop._replace(line=next(filter(None, lines), None))
        if self._exit_status == 0 and program_pid in self._evidence:
            self._evidence[program_pid].died_of = None  # test runners keep errors that they expect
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
    before = {number: signal.signal(number, lambda *_: act()) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
