"""Feeds requests to an engine's scheduler on a simulated clock, and times each token."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torchkeel.serving.result import Load, Spread
from torchkeel.serving.workload import Arrival, Workload

_MAX_WAITING = 1024  # later arrivals wait outside the engine, which changes none of their times
_MAX_IDLE_STEPS = 1000
# Endless requests are followed until this many have finished, or fewer if they are long...
_REQUESTS, _FEWEST_REQUESTS, _OUTPUT_TOKENS = 300, 40, 60_000
_TURNS = 4  # ...and until the largest batch has been replaced this often
_OVERLOAD = 0.03  # the seconds of waiting that each second adds, above which it is no chance


class Step(NamedTuple):
    host_seconds: float  # to prepare it
    card_seconds: float  # 0 if there was nothing to run
    finish: Callable[[], Iterable[tuple[int, bool]]]
    """Returns the number of each request that got a token, and whether that was its last."""


class Engine(Protocol):
    max_length: int
    steps_in_flight: int  # 2 if it schedules a step while the card runs the one before
    preemptions: int

    def submit(self, number: int, request: Arrival) -> None: ...

    def schedule(self) -> Step | None:
        """None if it has no requests."""


def run_load(workload: Workload, engine: Engine) -> Load | None:
    """None if every request is too long for the engine."""

    def is_accepted(request: Arrival) -> bool:
        return request.prompt_tokens + request.output_tokens <= engine.max_length

    rejected = sum(not is_accepted(each) for each in workload.requests)
    if rejected == len(workload.requests):
        return None
    arrivals, tally = filter(is_accepted, workload.arrivals()), _Tally(workload)
    upcoming = next(arrivals, None)
    in_flight: deque[tuple[float, Step]] = deque()
    now = card_is_free_at = 0.0
    idle_steps = 0
    while not tally.has_enough():
        while upcoming and upcoming.seconds <= now and tally.waiting < _MAX_WAITING:
            engine.submit(tally.note_arrival(upcoming.seconds), upcoming)
            upcoming = next(arrivals, None)
        if step := engine.schedule():
            idle_steps = 0 if step.card_seconds else idle_steps + 1
            if idle_steps > _MAX_IDLE_STEPS:
                raise RuntimeError("the engine's scheduler has requests, but runs none of them")
            now += step.host_seconds
            card_is_free_at = max(card_is_free_at, now) + step.card_seconds
            in_flight.append((card_is_free_at, step))
            if step.card_seconds and len(in_flight) < engine.steps_in_flight:
                continue
        if in_flight:
            ends_at, step = in_flight.popleft()
            now = max(now, ends_at)
            tally.note_tokens(now, step.finish())
        elif upcoming:
            now = upcoming.seconds
        else:
            break
    return tally.result(rejected, engine.preemptions)


class _Tally:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._arrived: list[float] = []
        self._waits: dict[int, float] = {}  # for the first token
        self._running: dict[int, float] = {}  # the time of each one's latest token
        self._gaps: list[float] = []
        self._finishes: list[tuple[float, int]] = []  # with the tokens of all requests so far
        self._most_at_once = 0
        affordable = _OUTPUT_TOKENS // workload.requests[0].output_tokens
        self._wanted = min(_REQUESTS, max(_FEWEST_REQUESTS, affordable))

    @property
    def waiting(self) -> int:
        return len(self._arrived) - len(self._waits)

    def has_enough(self) -> bool:
        wanted = max(self._wanted, _TURNS * self._most_at_once)
        return bool(self._workload.endless_rate) and len(self._finishes) >= wanted

    def note_arrival(self, seconds: float) -> int:
        self._arrived.append(seconds)
        return len(self._arrived) - 1

    def note_tokens(self, now: float, tokens: Iterable[tuple[int, bool]]) -> None:
        count = finished = 0
        for number, is_last in tokens:
            count += 1
            if number in self._running:
                self._gaps.append(now - self._running[number])
            else:
                self._waits[number] = now - self._arrived[number]
            self._running[number] = now
            if is_last:
                finished += 1
                del self._running[number]
        self._most_at_once = max(self._most_at_once, count)
        self._finishes += [(now, len(self._waits) + len(self._gaps))] * finished

    def result(self, rejected: int, preemptions: int) -> Load:
        end, tokens = self._finishes[-1]
        start, earlier, served = self._arrived[0], 0, len(self._finishes)
        is_overloaded = self._is_overloaded()
        if rate := self._workload.endless_rate:  # leave out the time in which the server fills up
            start, earlier = self._finishes[served // _TURNS - 1]
        tokens_per_second = (tokens - earlier) / (end - start)
        per_request = self._workload.requests[0].output_tokens if rate else tokens / served
        if rate and not is_overloaded:
            tokens_per_second = rate * per_request
        return Load(
            requests=served,
            rejected=rejected,
            offered_per_second=self._workload.rate,
            served_per_second=tokens_per_second / per_request,
            output_tokens_per_second=tokens_per_second,
            first_token_seconds=_spread(list(self._waits.values())),
            between_tokens_seconds=_spread(self._gaps) if self._gaps else None,
            most_at_once=self._most_at_once,
            preemptions=preemptions,
            is_overloaded=is_overloaded,
        )

    def _is_overloaded(self) -> bool:
        """A queue that keeps up empties now and then, so its shortest wait doesn't rise."""
        numbers = sorted(self._waits)
        if len(numbers) < _FEWEST_REQUESTS:
            return False
        edges = [len(numbers) * quarter // 4 for quarter in range(5)]
        _, early, _, late = (numbers[low:high] for low, high in itertools.pairwise(edges))
        rise = min(map(self._waits.__getitem__, late)) - min(map(self._waits.__getitem__, early))
        return rise > _OVERLOAD * (self._arrived[late[0]] - self._arrived[early[0]]) > 0


def _spread(values: list[float]) -> Spread:
    values.sort()
    p99 = values[math.ceil(0.99 * len(values)) - 1]
    return Spread(statistics.fmean(values), statistics.median(values), p99)
