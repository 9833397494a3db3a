"""Answers one request in full: its plan, what the whole job needs, and what would make it fit."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable

from torchkeel.plan.planner import Planner
from torchkeel.plan.remedies.finder import Finder
from torchkeel.plan.remedies.for_servers import ServerFinder
from torchkeel.plan.remedies.shortfall import is_tight, lacks_room, with_shortfall
from torchkeel.plan.request import LOOK_AHEAD_SECONDS, Request
from torchkeel.plan.result import Plan, Remedy
from torchkeel.plan.search.trials import Interrupted, Tried, plan_quietly

# Only its running out of memory may have ended the program, so a trial has a time limit.
_TRIAL_SECONDS, _TRIAL_FACTOR = 120, 10  # the second is a multiple of the first plan's time

Progress = Callable[[Remedy | None], object]
"""Hears None when the trials begin, and then of each remedy that has been planned."""


def answer(
    request: Request, interrupt: threading.Event | None = None, progress: Progress = lambda _: None
) -> Plan:
    """Setting `interrupt` ends it early, with what is known by then."""
    interrupt, started = interrupt or threading.Event(), time.monotonic()
    # A copy to fork from costs seconds, and most plans need no second run.
    with contextlib.closing(Planner(forks=request.remedies)) as planner:
        plan = planner.plan(request, interrupt)
        if request.remedies:
            plan = dataclasses.replace(plan, remedies=())
        seconds = _TRIAL_SECONDS + _TRIAL_FACTOR * (time.monotonic() - started)
        run = functools.partial(_trial, planner, interrupt, seconds)
        if plan.lone_server:
            if request.remedies and lacks_room(plan):
                trial = dataclasses.replace(request, allow_writes=(), remedies=False, workload=None)
                found = ServerFinder(trial, plan, run, progress).find()
                plan = dataclasses.replace(plan, remedies=found)
            return plan
        was_refused = any(device.was_refused for device in plan.devices)
        if not (lacks_room(plan) if was_refused else request.remedies and is_tight(plan)):
            return plan if was_refused else with_shortfall(plan)
        progress(None)
        trial = dataclasses.replace(request, keep_going=True, allow_writes=(), remedies=False)
        if trial.steps is None:  # a job that leaks might never end
            trial = dataclasses.replace(trial, steps=Request.steps, look_ahead=LOOK_AHEAD_SECONDS)
        with contextlib.suppress(Interrupted):
            whole = with_shortfall(run(dataclasses.replace(trial, watches=request.remedies)).plan)
            plan = _with_need_of(whole, plan)
            if request.remedies and whole.shortfall:
                plan = dataclasses.replace(
                    plan, remedies=Finder(trial, whole, run, progress).find()
                )
        return plan


def _trial(planner: Planner, interrupt: threading.Event, seconds: float, request: Request) -> Tried:
    tried = plan_quietly(planner, request, _Deadline(interrupt, time.monotonic() + seconds))
    if interrupt.is_set():
        raise Interrupted
    return tried


class _Deadline(threading.Event):
    def __init__(self, interrupt: threading.Event, end: float) -> None:
        super().__init__()
        self._interrupt, self._end = interrupt, end

    def is_set(self) -> bool:
        return self._interrupt.is_set() or time.monotonic() > self._end


def _with_need_of(whole: Plan, plan: Plan) -> Plan:
    """The verdict, the peaks and the failure stay those of the program as it would really run."""
    if not whole.shortfall:  # it didn't get as far, as when it reads its standard input
        return plan
    seen = {(each.program, each.rank, each.device): each for each in reversed(whole.devices)}
    devices = []
    for device in plan.devices:
        other = seen.get((device.program, device.rank, device.device), device)
        needed, headroom = other.needed_bytes, other.headroom_bytes
        devices.append(dataclasses.replace(device, needed_bytes=needed, headroom_bytes=headroom))
    return dataclasses.replace(
        plan,
        devices=tuple(devices),
        cards_that_would_do=whole.cards_that_would_do,
        shortfall=whole.shortfall,
        offers=whole.offers,
    )
