"""Forecasts the iteration at which a condition will next have an outcome that the plan must see."""

import bisect
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchkeel.plan.inside.look_ahead.syntax import Condition

Outcome = tuple[object, ...]
Rates = Sequence[float]

# Periodic conditions are tried step by step, and further if they have never been seen to turn.
_MAX_TRIES, _MAX_FIRST_TRIES = 100_000, 5_000_000
_MAX_SAMPLES = 4096
_MAX_OUTCOMES = 20  # with more, it follows the data and is no schedule


def sightings_to_settle(surprises: int) -> int:
    """How often something must be uneventful, before we trust it after that many surprises."""
    return 1 + 3 * max(surprises - 1, 0)


class Schedule:
    """Which outcomes of one condition the plan has yet to see, or to see again."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition
        self.sightings = 0  # of turns, and of outcomes that were wanted
        self.is_due = False  # a loop has skipped to its turn
        self.counts: Counter[Outcome] = Counter()
        self.seconds: dict[Outcome, float] = {}  # that the card works more with a rare outcome
        self._latest: Outcome | None = None
        self._owed: dict[Outcome, int] = {}
        self._surprises: Counter[Outcome] = Counter()

    @property
    def has_turned(self) -> bool:
        return len(self._owed) > 1

    @property
    def is_owed(self) -> bool:
        return any(self._owed.values())

    def wants(self, outcome: Outcome) -> bool:
        return len(self._owed) < _MAX_OUTCOMES and self._owed.get(outcome, 1) > 0

    def note(self, outcome: Outcome, *, was_surprising: bool) -> bool:
        """Call this when the iteration is over. Returns whether this was a turn that we wanted."""
        is_turn = self.wants(outcome) and self._latest not in (None, outcome)
        self.sightings += self.wants(outcome) or outcome != self._latest
        if self.wants(outcome) and was_surprising:
            self._surprises[outcome] += is_turn
            self._owed[outcome] = sightings_to_settle(self._surprises[outcome])
        else:
            self._owed[outcome] = max(self._owed.get(outcome, 1) - 1, 0)
        self._latest = outcome
        self.counts[outcome] += 1
        return is_turn

    def is_rare(self, outcome: Outcome) -> bool:
        return self.condition.is_periodic and self.counts[outcome] < max(self.counts.values())

    def want_again(self) -> None:
        self._owed = {outcome: max(count, 1) for outcome, count in self._owed.items()}


class _Sample(NamedTuple):
    position: int  # of the iteration, counting those that were skipped
    values: Sequence[Any]


class Track:
    """The values that a condition's leaves take in one loop, from which we extrapolate."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.erratic: set[int] = set()  # leaves that don't move at a steady rate
        self.misses = 0  # how often it failed to turn as forecast
        self.is_unreached = False  # and has not been tested since
        # For each loop inside this one that tests it too: the rates there, and the periods.
        self.inner: list[tuple[Rates, int]] = []
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def add(self, position: int, values: Sequence[Any]) -> None:
        if not self._samples or self._samples[-1].position != position:
            self._samples.append(_Sample(position, values))
            self.is_unreached = False

    def was_tested_since(self, position: int) -> bool:
        return self._samples[-1].position >= position

    def rates(self, period: int) -> Rates | None:
        """How much each leaf gains in a period. None if none does."""
        return next((rates for _, rates in self._trends(period)), None)

    def forecast(self, position: int, period: int, horizon: int) -> int | None:
        """How many periods from `position` on hold nothing that we want, if under `horizon`."""
        found = None
        for start, rates in () if self.is_unreached else self._starts(position, period):
            search = self._scan if self.schedule.condition.is_periodic else self._bisect
            try:
                turn = search(start, rates, horizon if found is None else found)
            except (ArithmeticError, LookupError, TypeError):  # past where the leaves make sense
                continue
            found = found if turn is None else turn
        return found

    def scheduled_seconds(self, position: int, period: int, periods: int) -> float:
        """What its rare outcomes add to that many periods. Of very many, it counts the first."""
        schedule, total = self.schedule, 0.0
        for start, rates in (
            self._starts(position, period) if any(schedule.seconds.values()) else ()
        ):
            points = list(itertools.islice(self._points(start, rates, periods), _MAX_TRIES))
            outcomes = (schedule.condition.outcome(values) for _, values in points)
            seconds = sum(schedule.seconds.get(outcome, 0) for outcome in outcomes)
            total += seconds * periods / (points[-1][0] + 1)
        return total

    def _starts(self, position: int, period: int) -> Iterator[tuple[Sequence[Any], Rates]]:
        for sample, rates in self._trends(period):
            yield _advanced(sample.values, rates, -((sample.position - position) // period)), rates

    def _points(
        self, start: Sequence[Any], rates: Rates, periods: int
    ) -> Iterator[tuple[int, Sequence[Any]]]:
        for number in range(periods):
            for values in _within(_advanced(start, rates, number), self.inner):
                yield number, values

    def _trends(self, period: int) -> Iterator[tuple[_Sample, Rates]]:
        """One for each iteration of the latest period: with accumulation, they differ."""
        phases: dict[int, list[_Sample]] = {}
        for sample in reversed(self._samples):
            if sample.position > self._samples[-1].position - period:
                phases[sample.position % period] = [sample]
            elif 0 < len(series := phases.get(sample.position % period, [])) < 3:
                series.append(sample)
        for latest, *earlier in phases.values():
            slopes = [_slopes(each, latest, period) for each in earlier]
            if slopes:
                pairs = enumerate(zip(slopes[0], slopes[-1], strict=True))
                self.erratic.update(leaf for leaf, pair in pairs if not math.isclose(*pair))
                rates = [0 if leaf in self.erratic else rate for leaf, rate in enumerate(slopes[0])]
                if any(rates):
                    yield latest, rates

    def _scan(self, start: Sequence[Any], rates: Rates, horizon: int) -> int | None:
        schedule, condition = self.schedule, self.schedule.condition
        usual = condition.outcome(self._samples[-1].values)

        def is_wanted(values: Sequence[Any]) -> bool:
            outcome = condition.outcome(values)
            return schedule.wants(outcome) or (condition.may_end_a_loop and outcome != usual)

        points = self._points(start, rates, horizon)
        tries = _MAX_TRIES if schedule.has_turned else _MAX_FIRST_TRIES
        return next((n for n, values in itertools.islice(points, tries) if is_wanted(values)), None)

    def _bisect(self, start: Sequence[Any], rates: Rates, horizon: int) -> int | None:
        """We never skip over such a turn, since it may end the loop.

        A comparison that turns at most once shows that at one end of the inner loops.
        """
        end = start
        for inner_rates, periods in self.inner:
            end = _advanced(end, inner_rates, periods - 1)

        def outcomes(number: int) -> list[Outcome]:
            ends = (_advanced(values, rates, number) for values in (start, end))
            return list(map(self.schedule.condition.outcome, ends))

        if any(map(self.schedule.wants, now := outcomes(0))):
            return 0
        turn = bisect.bisect(range(horizon), False, key=lambda number: outcomes(number) != now)
        return turn if turn < horizon else None


def _slopes(earlier: _Sample, later: _Sample, period: int) -> list[float]:
    periods, slopes = (later.position - earlier.position) // period, []
    for before, after in zip(earlier.values, later.values, strict=True):
        are_numbers = type(before) in (int, float) and type(after) in (int, float)
        gain = after - before if are_numbers and math.isfinite(after - before) else 0
        slopes.append(gain / periods if gain % periods else gain // periods)
    return slopes


def _advanced(values: Sequence[Any], rates: Rates, periods: int) -> list[Any]:
    return [v + rate * periods if rate else v for v, rate in zip(values, rates)]  # noqa: B905


def _within(values: Sequence[Any], inner: list[tuple[Rates, int]]) -> Iterator[Sequence[Any]]:
    if not inner:
        yield values
        return
    rates, periods = inner[0]
    for number in range(periods):
        yield from _within(_advanced(values, rates, number), inner[1:])
