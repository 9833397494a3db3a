"""Makes many plans of nearly one command, as many at once as the cores and the RAM allow."""

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from torchkeel.hardware.cpu import usable_cores
from torchkeel.hardware.host_memory import total_memory
from torchkeel.plan.planner import Planner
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
    """Any number of threads may call `run`. `Planner` says what the plans share.

    The first plan runs alone: it prepares the data, and shows how much RAM a plan takes.
    """

    def __init__(self, interrupt: threading.Event) -> None:
        self._interrupt, self._planner = interrupt, Planner()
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

    def close(self) -> None:
        self._planner.close()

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
                self._slots = (
                    1
                    if self._is_alone
                    else _affordable_slots(self._planner.most_memory, self._busy)
                )
                self._changed.notify_all()

    def _plan(self, request: Request) -> Tried:
        if self._interrupt.is_set():
            raise Interrupted
        tried = plan_quietly(self._planner, request, self._interrupt)
        if tried.plan.stop.reason == "signal":
            raise Interrupted
        return tried


def plan_quietly(planner: Planner, request: Request, interrupt: threading.Event) -> Tried:
    with tempfile.TemporaryFile() as log, open(os.devnull) as nothing:
        quiet = dataclasses.replace(
            request, stdin=nothing.fileno(), stdout=log.fileno(), stderr=log.fileno()
        )
        plan = planner.plan(quiet, interrupt)
        log.seek(max(log.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES, 0))
        return Tried(plan, log.read().decode(errors="replace"))


def _affordable_slots(plan_bytes: int, busy: int) -> int:
    """Twice the largest plan so far leaves room for its analysis, and for larger values."""
    ram = min(psutil.virtual_memory().available + busy * plan_bytes, total_memory().bytes)
    return max(min(usable_cores().cores, ram // max(2 * plan_bytes, 1), MAX_AT_ONCE), 1)
