"""Predicts the largest value that fits, from plans at other values.

Each allocation of a plan grows with a power of the value: weights with none, activations with the
first, attention scores with the square of the context. Comparing two plans gives the powers. The
resized allocations then go through the allocator model, so the forecast includes fragmentation.
It only chooses what to try: every answer is confirmed by real plans.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

from torchkeel.analysis.origins import Kind, Phase
from torchkeel.base.sizes import MAX_SIZE
from torchkeel.gpu_allocator.replay.room import Card, Demand
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.allowances import allowances
from torchkeel.plan.result import PlannedDevice

_REPLAYED_ALLOCATIONS = 500_000  # the budget for seeking a fit above a failure: under a second
_MAX_POWER = 3


class Trace:
    """The allocations of one whole plan, without the rest of its result."""

    def __init__(self, value: int, device: PlannedDevice) -> None:
        assert device.analysis
        assert device.snapshot
        allocations = [each for each in device.analysis.lifetimes.allocations if each.born]
        sites = {id(each.frames): each.frames for each in allocations}
        hashes = {key: hash(frames) for key, frames in sites.items()}
        self.value = value
        self.sizes = [each.requested for each in allocations]
        self.sites = [hashes[id(each.frames)] for each in allocations]
        self.likely_powers = [_likely_power(each.kind, each.origin.phase) for each in allocations]
        self.demand = Demand(device.snapshot, device.device)
        self.cudnn_bytes = sum(each.typical for each in device.allowances if each.name == "cudnn")
        self.nccl_groups = device.nccl_groups


def _likely_power(kind: Kind, phase: Phase | None) -> int:
    is_model_state = kind in (Kind.PARAMETERS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
    return 0 if is_model_state or phase in (Phase.SETUP, Phase.OPTIMIZER) else 1


class Forecast:
    def __init__(self, traces: Sequence[Trace], profile: DeviceProfile) -> None:
        """The last trace is resized, and the one before it, if any, gives the powers."""
        self._trace, self._profile = traces[-1], profile
        self._powers: Sequence[float] = self._trace.likely_powers
        self._cudnn_power = 1.0
        if len(traces) > 1:
            other = traces[-2]
            self._powers = _powers(self._trace, other)
            ratio = other.value / self._trace.value
            self._cudnn_power = _power(self._trace.cudnn_bytes, other.cudnn_bytes, ratio)

    def largest(self, candidates: range, known_failures: Collection[int] = ()) -> int | None:
        """The largest of the candidates that is expected to fit."""

        def fails(value: int) -> bool:
            return value in known_failures or not self._survives(value)

        candidates = candidates[: bisect_left(candidates, True, key=self._overflows)]
        budget = max(_REPLAYED_ALLOCATIONS // max(len(self._trace.sizes), 1), 2)
        for value in reversed(candidates[-budget:]):
            if not fails(value):
                return value
        rest = candidates[:-budget]
        first_failure = bisect_left(rest, True, key=fails)
        return rest[first_failure - 1] if first_failure else None

    def _sizes(self, value: int) -> list[int]:
        factors = {power: (value / self._trace.value) ** power for power in set(self._powers)}
        pairs = zip(self._trace.sizes, self._powers, strict=True)
        return [min(max(round(size * factors[power]), 1), MAX_SIZE) for size, power in pairs]

    def _room(self, value: int) -> int:
        """As for the verdict "fits": what the highest allowances leave."""
        trace = self._trace
        cudnn = round(trace.cudnn_bytes * (value / trace.value) ** self._cudnn_power)
        highest = sum(each.high for each in allowances(self._profile, cudnn, trace.nccl_groups))
        return self._profile.total_memory - highest

    def _overflows(self, value: int) -> bool:
        """Even without fragmentation."""
        return self._trace.demand.play(sizes=self._sizes(value)).peak_allocated > self._room(value)

    def _survives(self, value: int) -> bool:
        total = self._profile.total_memory
        card = Card(total, context=total - self._room(value))
        return not self._trace.demand.play(card=card, sizes=self._sizes(value)).failure


def _powers(trace: Trace, other: Trace) -> list[float]:
    """A power is right if it gives a size that the same line allocated in the other plan."""
    ratio, seen = other.value / trace.value, defaultdict(set)
    for site, size in zip(other.sites, other.sizes, strict=True):
        seen[site].add(size)

    def exact_power(site: int, size: int, likely: int) -> int | None:
        if site not in seen:
            return likely
        return next((k for k in (likely, 0, 1, 2) if round(size * ratio**k) in seen[site]), None)

    found = list(map(exact_power, trace.sites, trace.sizes, trace.likely_powers))
    # The rest, such as batches of uneven length, share the power by which their total changed.
    uneven = {site for site, power in zip(trace.sites, found, strict=True) if power is None}
    shared = _power(_largest_at(uneven, trace), _largest_at(uneven, other), ratio)
    return [shared if power is None else power for power in found]


def _largest_at(sites: set[int], trace: Trace) -> int:
    largest = dict.fromkeys(sites, 0)
    for site, size in zip(trace.sites, trace.sizes, strict=True):
        if site in sites:
            largest[site] = max(largest[site], size)
    return sum(largest.values())


def _power(size: int, other_size: int, ratio: float) -> float:
    return min(max(math.log(other_size / size, ratio), 0), _MAX_POWER) if size and other_size else 1
