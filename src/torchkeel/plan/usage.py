"""What one process's evidence says about its use of one card."""

from functools import cached_property
from itertools import accumulate, pairwise

from torchkeel.analysis.devices import DeviceAnalysis, analyse
from torchkeel.analysis.growth import Leak
from torchkeel.analysis.origins import Kind, Phase
from torchkeel.gpu_allocator.replay.room import Demand
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.allowances import Allowance, allowances
from torchkeel.plan.evidence import CardEvidence, Evidence
from torchkeel.plan.job import over_all_data
from torchkeel.snapshots.model import Frame, Recording, Snapshot
from torchkeel.snapshots.parsing import from_dict
from torchkeel.timing.card import Card
from torchkeel.timing.estimate import Timing, estimate

# Growth is too slow to matter if the peak wouldn't double, nor the card fill, in this many steps.
_STEPS_TO_DOUBLE, _STEPS_TO_FILL = 10_000, 1_000_000
_RISES_THAT_PROVE_GROWTH = 3


class Usage:
    def __init__(self, evidence: Evidence, card: CardEvidence, profile: DeviceProfile) -> None:
        self.evidence, self.card, self.profile = evidence, card, profile
        self.allowances = allowances(profile, evidence.cudnn_call_bytes, evidence.nccl_groups)
        if server := evidence.server:  # it has been charged for its libraries and collectives
            context, held = self.allowances[0].low, evidence.outside_bytes
            self.allowances = [
                Allowance("context", context, context, context),
                Allowance("server", max(held - server.doubt_bytes, 0), held, held),
            ]
        self.snapshot: Snapshot | None = None
        if card.snapshot:
            self.snapshot, card.snapshot = from_dict(card.snapshot), None
            self.snapshot.source = evidence.program
            self.snapshot.recording = Recording(
                profile.device_type,
                profile.name,
                evidence.rank,
                self._limit(),
                world_size=evidence.world_size,
                step_ends=tuple(card.step_ends),
                ordinary_steps=evidence.coverage.ordinary_steps,
                modules=card.modules,
            )

    def _limit(self) -> int:
        """For the page: the room in which memory ran out, or that leaves the verdict's headroom."""
        if self.card.overflows:
            return self.profile.total_memory - self.allowances[0].low
        return self.card.peak_reserved + max(self.headroom_bytes, 0)

    @cached_property
    def analysis(self) -> DeviceAnalysis | None:
        return analyse(self.snapshot)[0] if self.snapshot else None

    def timing(self) -> Timing | None:
        calls, coverage = self.evidence.calls, self.evidence.coverage
        if not (calls and calls.entries):
            return None
        timing = estimate(calls, Card(self.profile), self.card.device, coverage.is_ordinary)
        return over_all_data(timing, coverage, self.evidence.steps)

    @property
    def needed_bytes(self) -> int:
        server = None if self.evidence.steps else self.evidence.server
        if server and server.needed_bytes:
            return server.needed_bytes
        return self.card.peak_reserved + sum(each.typical for each in self.allowances)

    @property
    def most_needed_bytes(self) -> int:
        return self.card.peak_reserved + sum(each.high for each in self.allowances)

    @property
    def headroom_bytes(self) -> int:
        return self.profile.total_memory - self.needed_bytes

    def has_room_on(self, card: DeviceProfile) -> bool:
        """With the highest allowances. A smaller card makes the allocator give up its cache."""
        extra = allowances(card, self.evidence.cudnn_call_bytes, self.evidence.nccl_groups)
        room = card.total_memory - sum(each.high for each in extra)
        if self.card.peak_reserved <= room:
            return True
        return self.card.peak_allocated <= room and bool(self.demand and self.demand.fits(room))

    @cached_property
    def demand(self) -> Demand | None:
        is_whole = self.snapshot and not self.evidence.history_is_cut
        return Demand(self.snapshot, self.card.device) if self.snapshot and is_whole else None

    def has_recovered(self, *, ended_well: bool) -> bool:
        """Whether the program caught its last out-of-memory error, and then did its work."""
        evidence = self.evidence
        if not self.card.overflows[-1].raised or evidence.died_of == "out_of_memory":
            return False
        if evidence.steps_since_overflow:
            return True
        if not (ended_well or evidence.died_of) or not self.analysis or not self.analysis.failures:
            return False
        tick, failure = self.analysis.failures[-1]
        later = [each for each in self.analysis.lifetimes.allocations if each.born > tick]
        if evidence.has_optimizer:  # a loop that skips every batch has recovered from nothing
            return evidence.steps > 0 and any(each.frames is failure.frames for each in later)
        return bool(later)

    @property
    def largest_bytes(self) -> int:
        allocations = self.analysis.lifetimes.allocations if self.analysis else ()
        return max((each.requested for each in allocations), default=0)

    @property
    def has_run_a_model(self) -> bool:
        return self.analysis is not None and Phase.FORWARD in self.analysis.phases.phases

    @property
    def line_of_weights(self) -> Frame | None:
        allocations = self.analysis.lifetimes.allocations if self.analysis else ()
        return next(
            (each.origin.site for each in allocations if each.kind is Kind.PARAMETERS), None
        )

    @property
    def leaks(self) -> list[Leak]:
        growth = self.analysis.growth if self.analysis else None
        return growth.leaks if growth else []

    @cached_property
    def growth_per_step(self) -> int:
        """How much more each step takes than the one before, if that is enough to matter."""
        rate = max(sum(leak.bytes_per_step for leak in self.leaks), self._rise_of_peaks())
        matters = (
            rate * _STEPS_TO_DOUBLE >= self.card.peak_allocated
            or rate * _STEPS_TO_FILL >= self.headroom_bytes
        )
        return rate if matters else 0

    def _rise_of_peaks(self) -> int:
        """Ever longer batches are no leak, but they leave a doubt unless the plan looked ahead."""
        if not self.analysis or self.evidence.coverage.look_ahead_seconds:
            return 0
        changes = [0] * (self.analysis.lifetimes.never + 1)
        for each in self.analysis.lifetimes.allocations:
            changes[each.born] += each.size
            changes[each.died] -= each.size
        levels = list(accumulate(changes))
        ends = self.card.step_ends
        peaks = [max(levels[start : end + 1]) for start, end in pairwise(ends)]
        rises = [after - before for before, after in pairwise(peaks)]
        return max(min(rises), 0) if len(rises) >= _RISES_THAT_PROVE_GROWTH else 0
