"""What the whole run has shown so far, which all of its loops share."""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchkeel.base import guard
from torchkeel.base.text import tell
from torchkeel.plan.coverage import Coverage, Gap, GapKind, LoaderCoverage
from torchkeel.plan.inside.look_ahead.schedules import Outcome, Schedule
from torchkeel.plan.inside.look_ahead.state import Path
from torchkeel.plan.inside.look_ahead.survey import Shape, Survey
from torchkeel.plan.inside.steps import Steps
from torchkeel.report.wording import place
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu import VirtualGpu


class ModelCall(NamedTuple):
    line: Frame
    model: Hashable
    trains: bool
    shape: Shape  # of its largest input


@dataclass
class Stage:
    """The part of a run that begins with a new optimizer, as each job of a sweep does."""

    steps_before: int
    seconds_before: float
    mean_step_seconds: float | None = None  # if its batches vary
    # By loop, the states of the allocator at the ends of its periods.
    layouts: defaultdict[Frame, list[int]] = field(default_factory=lambda: defaultdict(list))


class Run:
    def __init__(
        self,
        gpu: VirtualGpu,
        steps: Steps,
        first_steps: int,
        seconds: float,
        stop: Callable[[], object],
    ) -> None:
        self.gpu, self.steps, self.first_steps, self.stop = gpu, steps, first_steps, stop
        self.coverage = Coverage(seconds)
        self.stages = [Stage(0, 0)]
        self.schedules: dict[Hashable, Schedule] = {}
        self.surprises = 0  # counts what happened for the first time, and nothing explains
        self.first_tests = 0  # counts the conditions that were tested for the first time
        self.iterations = 0  # that loops have really run
        self.turns = 0  # counts the conditions that turned as we wanted
        self.hits: list[tuple[Schedule, Outcome]] = []  # rare outcomes that are yet to be timed
        self.scheduled_seconds = 0.0  # the card's time for those
        self.input_elements = [0, 0]  # of all calls of models, without gradients and with
        self.has_new_shape = False  # until the innermost loop has judged it
        self.latest_call: ModelCall | None = None  # that has returned
        self.running_call: ModelCall | None = None  # or returned, with no backward pass since
        self.latest_survey: Survey | None = None  # of the DataLoader that was read last
        self.has_unanswered_overflow = False  # no call of a model has succeeded since
        # By loop: its variables that start again, and the turns at which it empties a gathering.
        self.cyclic: defaultdict[Frame, set[Path]] = defaultdict(set)
        self.emptying_turns: defaultdict[Frame, set[Schedule]] = defaultdict(set)
        self.step_of_loop: dict[Frame, int] = {}  # in which each last began
        self.lossy_loops: dict[Frame, int] = {}  # the count of kernels when each was over
        self.ballast: list[torch.Tensor] = []  # for small leaks in iterations that were skipped
        self._shapes: dict[Hashable, set[Shape]] = {}
        self._serials: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._numbers: dict[int, int] = {}
        self._next_number = itertools.count()
        self._passes: dict[Survey, tuple[LoaderCoverage, bool | None]] = {}
        self._announced: set[Frame] = set()

    @property
    def stage_steps(self) -> int:
        return self.steps.count - self.stages[-1].steps_before

    @property
    def seconds(self) -> float:
        return self.gpu.clock.seconds if self.gpu.clock else 0

    def begin_stage(self) -> None:
        """Another model must show its evaluation and its checkpoint anew."""
        if self.stage_steps:
            self.stages.append(Stage(self.steps.count, self.seconds))
            for schedule in self.schedules.values():
                schedule.want_again()

    def number_of(self, model: object) -> int:
        """Unlike its id, no later model gets it."""
        if self._serials.get(id(model)) is not model:
            self._serials[id(model)], self._numbers[id(model)] = model, next(self._next_number)
        return self._numbers[id(model)]

    def note_call(self, call: ModelCall) -> None:
        self.latest_call = call
        self.input_elements[call.trains] += math.prod(call.shape)
        key = call.line, call.model, call.trains
        if key not in self._shapes:
            self._shapes[key] = {call.shape}
            self.surprises += 1
        elif call.shape not in self._shapes[key]:
            self._shapes[key].add(call.shape)
            self.has_new_shape = True

    def note_gap(self, kind: GapKind, line: Frame, detail: str = "") -> None:
        if not self.has_gap(kind, line):
            self.coverage.gaps.append(Gap(kind, line, detail))

    def has_gap(self, kind: GapKind, line: Frame) -> bool:
        return any((each.kind, each.line) == (kind, line) for each in self.coverage.gaps)

    def note_dropped_work(self, line: Frame, *, is_data: bool) -> None:
        """A loop goes on, though its iteration ran out of memory and wasn't tried again."""
        if is_data:
            self.has_unanswered_overflow = False
            self.coverage.dropped_batches += 1
        elif self.stage_steps > 1:  # or else it is still looking for a size that fits
            self.note_gap("dropped", line)

    def note_pass(
        self, coverage: LoaderCoverage, survey: Survey, trains: bool | None = None
    ) -> None:
        """The first pass over some data stands for all. Only a DataLoader's has `trains`."""
        first, trained = self._passes.get(survey, (coverage, False))
        if first is not coverage and trained:
            self.coverage.has_begun_another_epoch = True
        elif first is coverage or not first.is_shortened:
            if trains is not None or (survey.has_missed_batches and not survey.shows_a_limit):
                self._passes[survey] = coverage, trains
            if trains is None:
                survey.drop_batches()  # they may be on the card

    def report_passes(self, coverage: Coverage) -> Iterator[Gap]:
        """Fills in the passes of `coverage`, and yields the gaps that they leave."""
        coverage.training, coverage.evaluations = [], []
        for survey, (each, trains) in list(self._passes.items()):
            each.measured = survey.count
            each.largest_shape = survey.largest.shape or None
            each.shapes = (
                "varied" if survey.varies else "fixed" if survey.is_fixed else "same_so_far"
            )
            each.has_missed_batches = survey.has_missed_batches
            if trains is not None:
                (coverage.training if trains else coverage.evaluations).append(each)
            if survey.has_missed_batches and not survey.shows_a_limit:
                seconds = survey.budget * (each.batches or 0) / max(survey.count, 1)
                yield Gap("unmeasured", each.line, f"{1.2 * seconds:.0f}" if seconds else "")

    def lossy_gaps(self) -> Iterator[Gap]:
        kernels = self.gpu.activity.kernels
        return (Gap("gathered", line) for line, n in list(self.lossy_loops.items()) if n < kernels)

    def begin_skipping(self, line: Frame) -> None:
        guard.note_invention()
        self.coverage.has_skipped = True
        self.coverage.ordinary_steps = self.coverage.ordinary_steps or self.steps.count or None
        if line not in self._announced:
            self._announced.add(line)
            tell(f"the loop at {place(line)} repeats itself, so the plan skips ahead in it")
