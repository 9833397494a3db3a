"""Divides a trace into runs of forward, backward, optimizer step and setup."""

from bisect import bisect_right

from torchkeel.analysis.lifetimes import Lifetimes
from torchkeel.analysis.origins import Origins, Phase
from torchkeel.snapshots.model import Event, Stack


class Phases:
    """Run n has `phases[n]`, and lasts from `starts[n]` to the next start.

    Events of no known phase don't end a run: other threads put theirs in between. `ends[n]` is the
    tick of the run's last event that had a stack of its phase, or no stack.
    """

    def __init__(self, trace: list[Event], lifetimes: Lifetimes, origins: Origins) -> None:
        self.starts, self.ends = [0], [0]
        self.phases: list[Phase | None] = [None]
        # With context="alloc", PyTorch gives a free the stack of its allocation.
        self.frees_have_stacks = any(
            each.free_frames and each.frames and each.free_frames is not each.frames
            for each in lifetimes.allocations
        )
        self._backward_calls: dict[int, Stack] = {}
        self._divide(trace, origins)
        self._attribute(lifetimes, origins)

    def run_at(self, tick: int) -> int:
        return bisect_right(self.starts, tick) - 1

    def phase_at(self, tick: int) -> Phase | None:
        run = self.run_at(tick)
        return self.phases[run] if tick <= self.ends[run] else None

    def ends_of(self, phase: Phase) -> list[int]:
        return [end for end, each in zip(self.ends, self.phases, strict=True) if each is phase]

    def _divide(self, trace: list[Event], origins: Origins) -> None:
        telling = ("alloc", "free_requested") if self.frees_have_stacks else ("alloc",)
        by_id, ends = origins.by_id, self.ends
        previous: Stack = ()
        is_inside = False
        for tick, event in enumerate(trace, 1):
            if event.action in telling and (frames := event.frames) and frames is not previous:
                previous, origin = frames, by_id[id(frames)]
                is_inside = origin.phase is not None
                if is_inside and origin.phase is not self.phases[-1]:
                    self.starts.append(tick)
                    self.phases.append(origin.phase)
                    ends.append(tick)
                if origin.calls_backward:
                    self._backward_calls.setdefault(len(ends) - 1, frames)
            if is_inside:
                ends[-1] = tick

    def _attribute(self, lifetimes: Lifetimes, origins: Origins) -> None:
        """On a GPU, backward runs in threads whose stacks don't reach the user's code."""
        by_id = origins.by_id
        for each in lifetimes.allocations:
            origin = each.origin = by_id[id(each.frames)]
            if origin.calls_backward or (each.frames and origin.phase is not Phase.BACKWARD):
                continue
            run = self.run_at(each.born)
            if each.born <= self.ends[run] and (caller := self._backward_calls.get(run)):
                each.origin = origins.under_backward(each.frames, caller)
