"""Makes a search's plans, as many at once as the cores and the RAM allow."""

import contextlib
import dataclasses
import os
import resource
import tempfile
import threading
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from torchkeel.hardware.cpu import usable_cores
from torchkeel.hardware.host_memory import total_memory
from torchkeel.plan.planner import make_plan
from torchkeel.plan.request import Request
from torchkeel.plan.result import Plan, Verdict

MAX_AT_ONCE = 8
_KEPT_OUTPUT_BYTES = 4096


class Interrupted(Exception):
    """The search was told to stop."""


class Tried(NamedTuple):
    plan: Plan
    output: str


class Trials:
    """The first plan runs alone: it fills the caches, and shows how much RAM a plan takes."""

    def __init__(self, interrupt: threading.Event) -> None:
        self._interrupt = interrupt
        self._changed = threading.Condition()
        self._slots, self._busy = 1, 0
        self._is_alone = False

    @property
    def has_spare_slots(self) -> bool:
        return self._slots - self._busy > 1

    def run(self, request: Request) -> Tried:
        with self._slot():
            tried = self._plan(request)
        if tried.plan.verdict is Verdict.FAILED and "already in use" in tried.output.lower():
            self._is_alone = True  # the program listens on a fixed port
            with self._slot():
                tried = self._plan(request)
        return tried

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._busy < (1 if self._is_alone else self._slots))
            self._busy += 1
        try:
            yield
        finally:
            with self._changed:
                self._busy -= 1
                self._slots = 1 if self._is_alone else _affordable_slots()
                self._changed.notify_all()

    def _plan(self, request: Request) -> Tried:
        if self._interrupt.is_set():
            raise Interrupted
        with tempfile.TemporaryFile() as log, open(os.devnull) as nothing:
            quiet = dataclasses.replace(
                request, stdin=nothing.fileno(), stdout=log.fileno(), stderr=log.fileno()
            )
            plan = make_plan(quiet, self._interrupt)
            log.seek(max(log.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES, 0))
            output = log.read().decode(errors="replace")
        if plan.stop.reason == "signal":
            raise Interrupted
        return Tried(plan, output)


def _affordable_slots() -> int:
    """Twice the largest process so far leaves room for the supervisor and for larger values."""
    largest_process = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
    ram = min(psutil.virtual_memory().available, total_memory().bytes)
    return max(min(usable_cores().cores, ram // max(2 * largest_process, 1), MAX_AT_ONCE), 1)
