"""Estimates the card's time for the periods that a loop skips, so the clock shows the whole job.

A period's time is a line in the size of its inputs. What happens only at some steps, such as an
evaluation, is timed once and then counted as often as its condition would have turned.
"""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from torchkeel.plan.inside.look_ahead.feeds import Feed
from torchkeel.plan.inside.look_ahead.run import Run
from torchkeel.plan.inside.look_ahead.schedules import Track

_MORE_KERNELS = 1.2  # than usual: logging stays below this
_SPREAD_FOR_A_SLOPE = 1.5  # sizes closer than this say more of a kernel's tiles than of the line


class _Totals(NamedTuple):
    seconds: float  # without those of scheduled work
    kernels: int
    elements: tuple[int, ...]  # of the models' inputs, without gradients and with


class _Timed(NamedTuple):
    seconds: float
    elements: int


class Pace:
    def __init__(self, run: Run) -> None:
        self.mean_seconds: float | None = None  # of a period, if its batches vary
        self._run = run
        self._start = self._totals()
        self._periods: list[_Timed] = []
        self._kernels = 0  # of a period without scheduled work
        self._skipped_periods, self._skipped_elements = 0, 0.0

    def begin_period(self) -> None:
        self._start = self._totals()

    def end_period(self) -> None:
        run, start, now = self._run, self._start, self._totals()
        seconds, kernels = now.seconds - start.seconds, now.kernels - start.kernels
        elements = now.elements[True] - start.elements[True] or now.elements[0] - start.elements[0]
        hits, run.hits = run.hits, []
        if hits and self._periods and kernels > _MORE_KERNELS * self._kernels:
            # Schedules often coincide. What the known ones don't explain is the rarest one's.
            schedule, outcome = min(hits, key=lambda hit: hit[0].counts[hit[1]])
            others = sum(each.seconds.get(at, 0) for each, at in hits if each is not schedule)
            extra = max(seconds - self._median_seconds(), 0)
            schedule.seconds[outcome] = max(extra - others, 0)
            run.scheduled_seconds += extra
        else:
            self._periods.append(_Timed(seconds, elements))
            self._kernels = kernels

    def skip(
        self, periods: int, feeds: Iterable[Feed], tracks: Iterable[Track], at: tuple[int, int]
    ) -> None:
        """`at` is the loop's position, and the iterations of a period."""
        run, seconds = self._run, periods * self._median_seconds()
        survey = next((each.survey for each in feeds if each.survey.is_ragged), None)
        if survey and survey.mean_share < 1 and self._periods:
            # The periods that ran were no fair sample: the first ones, and the largest. The
            # largest is known both as a batch and as the models' inputs, which relates the two.
            ran = sum(each.elements for each in self._periods)
            mean = max(each.elements for each in self._periods) * survey.mean_share
            self._skipped_periods += periods
            due = mean * (len(self._periods) + self._skipped_periods) - ran - self._skipped_elements
            self._skipped_elements += max(due, 0)
            seconds = self._seconds_for(max(due, 0), periods)
            self.mean_seconds = self._seconds_for(mean, 1)
        scheduled = sum(track.scheduled_seconds(*at, periods) for track in tracks)
        run.scheduled_seconds += scheduled
        if run.gpu.clock:
            run.gpu.clock.skip(seconds + scheduled)

    def _totals(self) -> _Totals:
        run = self._run
        seconds = run.seconds - run.scheduled_seconds
        return _Totals(seconds, run.gpu.activity.kernels, tuple(run.input_elements))

    def _median_seconds(self) -> float:
        return statistics.median([each.seconds for each in self._periods[-5:]] or [0])

    def _seconds_for(self, elements: float, periods: int) -> float:
        seconds, sizes = zip(*self._periods, strict=True)
        if max(sizes) > _SPREAD_FOR_A_SLOPE * min(sizes):
            slope, fixed = statistics.linear_regression(sizes, seconds)
            if slope >= 0 and fixed >= 0:
                return float(fixed * periods + slope * elements)
        return float(sum(seconds) * (elements / sum(sizes) if any(sizes) else periods / len(sizes)))
