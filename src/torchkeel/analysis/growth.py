"""Finds the program's steps, and the lines that hold more after each one."""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from torchkeel.analysis.lifetimes import Lifetimes
from torchkeel.analysis.origins import Kind, Origin, Phase
from torchkeel.analysis.phases import Phases
from torchkeel.snapshot.model import Frame

MIN_STEPS = 3  # one to warm up, and two to compare
_MAX_FIXED_SIZES = 8  # a stack that asks for more sizes than this follows its input's length
_MAX_GAP_SPREAD = 4  # a loop's longest turn against its median one, in events


class Leak(NamedTuple):
    site: Frame | None
    bytes_per_step: int
    total_bytes: int
    kind: Kind  # of the line's latest block that outlived its step


class Growth(NamedTuple):
    """What was allocated at the end of each step, and the lines that keep adding to it."""

    step_ends: list[int]  # ticks
    allocated_bytes: list[int]
    leaks: list[Leak]

    @property
    def bytes_per_step(self) -> int:
        return sum(leak.bytes_per_step for leak in self.leaks)


def find_steps(lifetimes: Lifetimes, phases: Phases) -> list[int]:
    """The tick at which each step ends."""
    backwards = phases.ends_of(Phase.BACKWARD)
    updates = [end for end in phases.ends_of(Phase.OPTIMIZER) if backwards and end > backwards[0]]
    for ends in (updates, backwards):
        if len(ends) >= MIN_STEPS:
            return ends
    return updates or (backwards if len(backwards) > 1 else _turns_of_a_loop(lifetimes))


def measure_growth(lifetimes: Lifetimes, step_ends: list[int]) -> Growth | None:
    if len(step_ends) < MIN_STEPS:
        return None
    totals = [0] * (len(step_ends) + 1)
    byte_changes: dict[Frame | None, Counter[int]] = defaultdict(Counter)
    block_changes: dict[Frame | None, Counter[int]] = defaultdict(Counter)
    kinds: dict[Frame | None, Kind] = {}
    ends, step = [*step_ends, lifetimes.never], 0
    for each in lifetimes.allocations:
        while ends[step] < each.born:
            step += 1
        if each.died > ends[step]:
            kinds[each.origin.site] = each.kind
            for when, sign in ((step, 1), (bisect_left(step_ends, each.died), -1)):
                totals[when] += sign * each.size
                if each.born:  # what an older block's line was is seldom known
                    byte_changes[each.origin.site][when] += sign * each.size
                    block_changes[each.origin.site][when] += sign
    allocated = list(accumulate(totals[:-1]))
    leaks = [
        Leak(site, net // (len(step_ends) - 1), net, kinds[site])
        for site, changes in byte_changes.items()
        if (net := _leaked(changes, block_changes[site], len(step_ends)))
    ]
    if (
        allocated[-1] <= allocated[0]
        and lifetimes.allocations
        and not lifetimes.allocations[0].born
    ):
        leaks = []  # new blocks that only replace those from before the trace
    return Growth(step_ends, allocated, sorted(leaks, key=lambda leak: -leak.total_bytes))


def _leaked(sizes: Counter[int], blocks: Counter[int], steps: int) -> int:
    """A leak keeps growing to the end and is not given back. Noise and warm-up do neither."""
    changes = {step: change for step, change in sizes.items() if 0 < step < steps}
    grown = [step for step, change in changes.items() if change > 0]
    shrunk = sum(change < 0 for change in changes.values())
    net = sum(changes.values())
    if (
        len(grown) < max(2, steps // 20, 10 * shrunk)
        or max(grown) < (steps - 1) * 0.75
        or 2 * net < sum(changes[step] for step in grown)
        # A few longer batches in a row prove nothing, unless there are more blocks too.
        or (len(grown) < 5 and any(blocks[step] <= 0 for step in grown))
    ):
        return 0
    return net


def _turns_of_a_loop(lifetimes: Lifetimes) -> list[int]:
    """Without training, a step is a turn of the first loop that spans most of the trace."""
    by_origin: dict[Origin, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for each in lifetimes.allocations:
        if each.born and each.origin.site and each.kind is not Kind.PARAMETERS:
            by_origin[each.origin][each.requested].append(each.born)
    loops: dict[Frame | None, list[list[int]]] = {}
    for origin, by_size in by_origin.items():
        series = list(by_size.values())
        merged = sorted(tick for ticks in series for tick in ticks)
        # The layers of a single forward repeat too, but what comes before them doesn't.
        if origin.entry not in loops and len(merged) < MIN_STEPS:
            loops[origin.entry] = []
        elif loops.get(origin.entry, True):
            series = series if len(series) <= _MAX_FIXED_SIZES else []
            if regular := [ticks for ticks in (merged, *series) if _is_regular(ticks)]:
                loops.setdefault(origin.entry, []).extend(regular)
    longest = max((_span(ticks) for series in loops.values() for ticks in series), default=0)
    for series in loops.values():
        if lasting := [ticks for ticks in series if _span(ticks) * 2 > longest]:
            return [tick - 1 for tick in min(lasting, key=len)]
    return []


def _span(ticks: list[int]) -> int:
    return (ticks[-1] - ticks[0]) * len(ticks) // (len(ticks) - 1)


def _is_regular(ticks: list[int]) -> bool:
    if len(ticks) < MIN_STEPS:
        return False
    gaps = sorted(later - earlier for earlier, later in pairwise(ticks))
    return gaps[-1] <= _MAX_GAP_SPREAD * gaps[(len(gaps) - 1) // 2]
