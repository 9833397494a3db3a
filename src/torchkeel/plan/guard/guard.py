"""The guard of one plan: it knows the plan's threads, and answers their calls and messages."""

import contextlib
import errno
import importlib.util
import json
import os
import signal
import threading
from collections.abc import Sequence
from typing import Protocol

from torchkeel.base.cache import cache_folder
from torchkeel.base.guard import DESCRIPTOR, PARK_SIGNAL
from torchkeel.plan import processes
from torchkeel.plan.guard import publishing
from torchkeel.plan.guard.call import Call, Refusal
from torchkeel.plan.guard.changes import ancestors, find_changes, outermost
from torchkeel.plan.guard.emulator import Emulator
from torchkeel.plan.guard.keeping import Keeper
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.report import FileChanges
from torchkeel.plan.guard.sends import Sends
from torchkeel.plan.guard.tracer import Held, Tracer

FOREIGN_PYTHON = "run without torchkeel"  # the action of that refusal

# That a plan's processes add to.
_CACHES = ("bytecode", "driver", "self-tests", "torchinductor_virtual")
_LOADED_WITH_TORCH = "/lib/libtorch_global_deps.so"


class Owner(Protocol):
    """Its methods are called on the tracer's thread."""

    def note_refusal(self, refusal: Refusal, thread: int) -> None: ...
    def note_exit(self, status: int | None) -> None: ...
    def note_template(self, guard: "Guard | None", knows_its_card: bool) -> None: ...
    def note_prepared(self, overlay: Overlay, paths: list[str]) -> None: ...


class Guard:
    """The tracer's thread does all the answering. Any other may call `end`, and then `finish`."""

    def __init__(
        self, owner: Owner | None, allow_writes: Sequence[str] = (), base: "Guard | None" = None
    ) -> None:
        """The program will be a fork of one that `base` guards, if that is given."""
        self._owner = owner
        self.tracer: Tracer = base.tracer if base else Tracer()
        self.overlay: Overlay = Overlay(_own_caches(), base.overlay if base else None)
        self.program = 0  # the first process
        self.has_started = threading.Event()
        self.heir: Guard | None = None  # which takes the next process that this one's starts
        self._emulator = Emulator(self.overlay)
        self._sends: Sends = Sends(self.overlay, self.pids)
        if base:
            self._sends.requests.known |= base._sends.requests.known
        self._keeper = Keeper(self.overlay, allow_writes)
        self._threads: set[int] = set()
        self._changed = threading.Condition()
        self._is_ending = self._has_invention = False
        self._runtimes: set[int] = set()  # the processes that have the virtual GPU
        self._downloaded: list[str] = []
        self._unfinished: set[str] = set()
        self._refusal: str | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._threads)

    def note_thread(self, thread: int) -> "Guard":
        if heir := self.heir:
            self.heir = None
            return heir.note_thread(thread)
        with self._changed:
            self.program = self.program or thread
            self._threads.add(thread)
            if self._is_ending:
                processes.kill(thread)
        self.has_started.set()
        return self

    def note_exec(self, pid: int) -> None:
        self._runtimes.discard(pid)

    def note_exit(self, thread: int, status: int | None) -> None:
        self._runtimes.discard(thread)
        if thread == self.program and self._owner:
            self._owner.note_exit(status)
        with self._changed:
            self._threads.discard(thread)
            self._changed.notify_all()

    def answer(self, call: Call) -> int | None:
        handler = call.signature.handler
        try:
            if handler == "send":
                return self._send(call)
            if handler == "connect":
                self._sends.note_connect(call)
            elif handler == "open" and call.thread not in self._runtimes:
                self._check_python(call)
            return self._emulator.answer(call)
        except Refusal as refusal:
            return self._hold(refusal, call.thread)

    def end(self) -> None:
        """Kill every process of the plan, and wait until they have gone."""
        if self._keeper.allowed:
            for pid in self.pids():
                self._unfinished.update(processes.files_being_written(pid))
        with self._changed:
            self._is_ending = True
            # All are stopped first, so that none sees another die and acts on it.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for thread in self._threads:
                    processes.kill(thread, number)
            self._changed.wait_for(lambda: not self._threads)

    def finish(self, *, was_cut: bool) -> FileChanges:
        """Apply what may stay. `was_cut` says that a series of changes may be unfinished."""
        overlay, downloaded = self.overlay, set(self._downloaded)
        folders = {os.path.dirname(path) for path in downloaded}
        changes = [
            change
            for change in find_changes(overlay, [*self._keeper.allowed, *folders])
            if downloaded.isdisjoint((change.path, *ancestors(change.path)))
            and not overlay.is_of_the_plan(change.path)
        ]
        kept, obstacles = self._keeper.keep(changes, self._unfinished, was_cut=was_cut)
        dropped = [
            change
            for change in set(changes).difference(kept)
            if change.real not in overlay.temporary and "/__pycache__" not in change.path
            if not change.is_in_place
        ]
        return FileChanges(
            removed=outermost(change.path for change in dropped if not change.is_old),
            unchanged=outermost(change.path for change in dropped if change.is_old),
            kept=outermost(change.path for change in kept),
            downloaded=tuple(sorted(downloaded)),
            obstacles=tuple(obstacles),
            refusal=self._refusal,
        )

    def close(self) -> None:
        self.end()
        self.overlay.discard_all()

    def pids(self) -> set[int]:
        with self._changed:
            return set(map(processes.process_of, self._threads)) - {0}

    def _send(self, call: Call) -> int | None:
        try:
            if call.descriptor == DESCRIPTOR:
                return self._take(call, json.loads(call.read(call["b"], call["n"])))
            if self._has_invention:
                self._sends.check(call)
            return self._emulator.connect(call) if call["a"] else None
        except OSError as error:
            return -(error.errno or errno.EIO)

    def _take(self, call: Call, message: list[object]) -> int:
        """Act on a message of `base.guard` or of `inside`."""
        match message:
            case ["runtime"]:
                self._runtimes.add(processes.process_of(call.thread))
            case ["foreign_python", str(executable)]:
                raise Refusal(FOREIGN_PYTHON, executable)
            case ["invention"]:
                self._has_invention = True
                self._keeper.note_invention()
            case ["invented_tensor"]:
                self._has_invention = True
            case ["requests", str(pattern)]:
                self._sends.requests.known.add(pattern.encode())
            case ["tls", int(descriptor)]:
                self._sends.note_tls(call, descriptor)
            case ["plaintext", int(descriptor), str(start), int(size)] if self._has_invention:
                self._sends.check_plaintext(call, descriptor, start.encode("latin-1"), size)
            case ["download", str(path)]:
                self._downloaded += filter(None, [publishing.add_download(self.overlay, path)])
            case ["withhold", str(path)]:
                self._keeper.withhold(path)
            case ["share", list(paths)] if self._owner and not self._keeper.has_seen_an_invention:
                self._owner.note_prepared(self.overlay, paths)
            case ["template", int(pid), bool(knows_its_card)] if self._owner:
                self._owner.note_template(self._set_aside(pid), knows_its_card)
            case ["no_template"] if self._owner:
                self._owner.note_template(None, False)
        return self._has_invention

    def _set_aside(self, pid: int) -> "Guard":
        """Give a process a guard of its own, with the files as they are now."""
        other = Guard(None, base=self)
        self.overlay.swap_stores(other.overlay)
        self.note_exit(pid, None)
        self.tracer.watch(pid, other)
        return other

    def _check_python(self, call: Call) -> None:
        """A Python that imports torch without our runtime would run the job for real.

        Helpers that a planned process starts on its own torch, as compilers do, are left alone.
        """
        with contextlib.suppress(OSError):
            path = call.read_text(call["p"])
            if not path.endswith(_LOADED_WITH_TORCH) or call.flags & os.O_ACCMODE:
                return
            lineage = processes.lineage(call.thread)
            if not lineage or lineage[0] in self._runtimes or "python" not in call.link("exe"):
                return
            spec = importlib.util.find_spec("torch")
            ours = os.path.dirname((spec and spec.origin) or "") + _LOADED_WITH_TORCH
            if self._runtimes.isdisjoint(lineage) or os.path.realpath(ours) != os.path.realpath(
                path
            ):
                raise Refusal(FOREIGN_PYTHON, processes.program_of(lineage[0]))

    def _hold(self, refusal: Refusal, thread: int) -> int:
        """Native code may have the GIL, which its process needs in order to report. So a signal
        that arrives as the call returns parks the thread, and that code never learns of a refusal.
        """
        self._refusal = self._refusal or refusal.reason
        if self._owner:
            self._owner.note_refusal(refusal, thread)
        pid = processes.process_of(thread)
        if pid not in self._runtimes or not processes.will_handle(thread, PARK_SIGNAL):
            raise Held
        processes.signal_thread(pid, thread, PARK_SIGNAL)
        return -errno.EPERM


def _own_caches() -> list[str]:
    """Only folders with our names, since TORCHKEEL_CACHE itself may name a whole volume."""
    folders = [os.path.realpath(cache_folder() / name) for name in _CACHES]
    for folder in folders:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return folders
