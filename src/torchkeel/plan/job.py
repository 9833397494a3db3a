"""The time of the whole job, and what loading its data does to that."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from torchkeel.plan.coverage import Coverage
from torchkeel.timing.estimate import Doubt, Split, Timing

_NOTABLE_LOADING_SECONDS = 0.02  # for a step; less is noise on a busy machine


class Job(NamedTuple):
    steps: int
    seconds: float
    cost: float | None


def over_all_data(timing: Timing, coverage: Coverage, steps: int) -> Timing:
    """The first steps were timed. The mean batch may be another, and loading may be slower."""
    if timing.step_seconds and coverage.mean_step_seconds:
        scale = coverage.mean_step_seconds / timing.step_seconds
        timing = dataclasses.replace(
            timing,
            step_seconds=timing.step_seconds * scale,
            low_seconds=timing.low_seconds * scale,
            high_seconds=timing.high_seconds * scale,
            split=Split(*(part * scale for part in timing.split)),
            forward_flops=int(timing.forward_flops * scale),
        )
    loader = next((each for each in coverage.training if each.loading_seconds), None)
    if not (loader and loader.loading_seconds and timing.step_seconds):
        return timing
    work = loader.loading_seconds * loader.per_step
    paced = work / max(loader.workers, 1)
    if paced <= max(timing.step_seconds, _NOTABLE_LOADING_SECONDS):
        return timing
    text = (
        f"loading sets the pace, at {1000 * loader.loading_seconds:,.0f} ms a batch on this "
        f"machine; num_workers={math.ceil(work / timing.step_seconds)} would keep up with the "
        f"card's {1000 * timing.step_seconds:,.3g} ms"
    )
    waiting = paced - timing.step_seconds
    return dataclasses.replace(
        timing,
        step_seconds=paced,
        total_seconds=timing.total_seconds + waiting * (steps + coverage.skipped_steps),
        high_seconds=timing.high_seconds + waiting,
        split=timing.split._replace(waiting=timing.split.waiting + waiting),
        doubts=(Doubt("loading", text), *timing.doubts),
    )


def whole_seconds(timings: Sequence[tuple[int | None, Timing]]) -> float:
    """A process's cards work at once, and its processes are taken to work in turn."""
    by_process: dict[int | None, float] = {}
    for pid, timing in timings:
        by_process[pid] = max(by_process.get(pid, 0), timing.total_seconds)
    return sum(by_process.values())
