"""Puts the whole analysis of a device together."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property

from torchkeel.analysis.block_sizes import block_sizes_for
from torchkeel.analysis.growth import Growth, Steps, StepSource, find_steps, measure_growth
from torchkeel.analysis.kinds import label_recorded, label_trace
from torchkeel.analysis.lifetimes import Allocation, Lifetimes
from torchkeel.analysis.modules import assign_modules
from torchkeel.analysis.moments import Moment, spare_at
from torchkeel.analysis.origins import Origins
from torchkeel.analysis.out_of_memory import Cause, OutOfMemory, diagnose
from torchkeel.analysis.phases import Phases
from torchkeel.snapshots.loading import collector_paused
from torchkeel.snapshots.model import RecordedPeak, Snapshot, Stack

MAX_DIAGNOSES = 5  # a search for the largest batch fails many times


def analyse(snapshot: Snapshot) -> list["DeviceAnalysis"]:
    """One analysis for each device that was used, or of device 0 if none was."""
    with collector_paused():
        return [DeviceAnalysis(snapshot, device) for device in snapshot.devices() or [0]]


def urgency(device: "DeviceAnalysis") -> tuple[bool, int]:
    """Greatest for the device to look at first: one that ran out, or else the fullest."""
    return bool(device.failures), device.peak_allocated_bytes


def most_urgent(devices: Sequence["DeviceAnalysis"]) -> int:
    urgencies = [urgency(device) for device in devices]
    return urgencies.index(max(urgencies))


class DeviceAnalysis:
    def __init__(self, snapshot: Snapshot, device: int) -> None:
        self.source, self.device, self.recording = snapshot.source, device, snapshot.recording
        trace, segments = snapshot.trace_of(device), snapshot.segments_of(device)
        recorded = self._recorded_peak()
        self.event_count = len(trace)
        self.times_us = [event.time_us for event in trace]
        self.is_cpu = bool(self.recording and self.recording.device_type == "cpu")
        self.is_plan = bool(self.recording and self.recording.is_plan)
        self.knows_peak = bool(trace or recorded)  # otherwise `peak` is the final state
        self.sizes = block_sizes_for(snapshot, device)
        self.lifetimes = lifetimes = Lifetimes(trace, segments, self.sizes)
        self._origins = Origins(self._stacks(snapshot, recorded))
        self.phases = Phases(trace, lifetimes, self._origins)
        self.failures = [(tick, e) for tick, e in enumerate(trace, 1) if e.action == "oom"]
        label_trace(lifetimes, self.phases, self._origins)
        if self.recording and self.recording.modules:
            assign_modules(lifetimes.allocations, self.recording.modules)
        self.step_source, self.step_ends, self.checkpoints = self._steps()

        self.peak = self._find_peak(recorded)
        self.peak_allocated_bytes = self.peak.allocated_bytes
        self.peak_reserved_bytes = max(
            lifetimes.most_reserved(),
            self.peak.reserved_bytes,
            recorded.max_reserved_bytes if recorded else 0,
        )

    @cached_property
    def end(self) -> Moment:
        return self.moment_at(self.lifetimes.last_tick)

    @cached_property
    def growth(self) -> Growth | None:
        """None when the trace has too few steps to tell."""
        return measure_growth(self.lifetimes, self.checkpoints)

    @cached_property
    def out_of_memory(self) -> list[OutOfMemory]:
        """The latest failures, oldest first."""
        return [
            diagnose(
                event,
                self.moment_at(tick),
                self._origins[event.frames].site,
                self.sizes.growth_for(event.size),
                self.peak_allocated_bytes if self.is_plan else 0,
            )
            for tick, event in self.failures[-MAX_DIAGNOSES:]
        ]

    @property
    def limit_bytes(self) -> int | None:
        """The recorded limit, or else the capacity that the last failure revealed."""
        if self.recording and self.recording.limit_bytes:
            return self.recording.limit_bytes
        revealing = [each for each in self.out_of_memory if each.cause is not Cause.OTHER_LIMIT]
        return revealing[-1].capacity_bytes if revealing else None

    @property
    def starts_empty(self) -> bool:
        is_cut = self.recording and self.recording.dropped_events
        return not is_cut and not self.lifetimes.starts_in_use

    def seconds_at(self, moment: Moment) -> float | None:
        """Since the trace's first event, if times were recorded."""
        start = self.times_us[0] if self.times_us else None
        return None if start is None or moment.time_us is None else (moment.time_us - start) / 1e6

    def moment_at(self, tick: int) -> Moment:
        live = self.lifetimes.live_at(tick)
        reserved = sum(r.size for r in self.lifetimes.reservations if r.born <= tick < r.died)
        step = bisect_left(self.step_ends, tick) + 1
        return Moment(
            tick=tick,
            time_us=self.times_us[max(tick - 1, 0)] if self.times_us else None,
            step=step if step <= len(self.step_ends) else None,
            phase=self.phases.phase_at(tick),
            reserved_bytes=max(reserved, sum(each.size for each in live)),
            spare=spare_at(tick, self.lifetimes, self.sizes),
            allocations=live,
        )

    def _steps(self) -> Steps:
        if self.recording and self.recording.step_ends is not None:
            ends = [end for end in self.recording.step_ends if end <= self.event_count]
            return Steps(StepSource.RECORDED, ends, ends[: self.recording.ordinary_steps])
        return find_steps(self.lifetimes, self.phases)

    def _recorded_peak(self) -> RecordedPeak | None:
        peaks = self.recording.peaks if self.recording else ()
        return next((peak for peak in peaks if peak.device == self.device), None)

    def _stacks(self, snapshot: Snapshot, recorded: RecordedPeak | None) -> Iterator[Stack]:
        yield from {id(e.frames): e.frames for e in snapshot.trace_of(self.device)}.values()
        yield from (each.frames for each in self.lifetimes.allocations if not each.born)
        for block in recorded.blocks if recorded else ():
            yield from (block.frames, block.free_frames)

    def _find_peak(self, recorded: RecordedPeak | None) -> Moment:
        peak = self.moment_at(self.lifetimes.peak_tick())
        most = peak.allocated_bytes
        if recorded is None or most > recorded.allocated_bytes:
            return peak
        if most == recorded.allocated_bytes:
            self._restore_stacks(peak, recorded)
            return peak
        held = self._holders_of(recorded)
        last = max(range(len(held)), key=lambda n: recorded.blocks[n].time_us or 0, default=None)
        phase = None if last is None else held[last].origin.phase
        return Moment(None, recorded.time_us, None, phase, recorded.reserved_bytes, None, held)

    def _restore_stacks(self, peak: Moment, recorded: RecordedPeak) -> None:
        """A block that is older than the trace, and freed in it, has no stack there."""
        known = {(each.address, each.size): each for each in self._holders_of(recorded)}
        for each in peak.allocations:
            if not each.born and not each.frames and (old := known.get((each.address, each.size))):
                each.origin, each.kind = old.origin, old.kind

    def _holders_of(self, recorded: RecordedPeak) -> list[Allocation]:
        held = []
        for block in recorded.blocks:
            died = self.lifetimes.never if block.freed_us is None else 0
            held.append(Allocation.of_block(block, block.stream, died))
            held[-1].free_frames = block.free_frames
        label_recorded(held, self.lifetimes, self._origins)
        return held
