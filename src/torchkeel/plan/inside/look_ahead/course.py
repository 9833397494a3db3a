"""Follows a program through its DataLoaders, and says when a plan has seen all that it can."""

import copy
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torchkeel.adapters.schedule import schedule
from torchkeel.base import patching
from torchkeel.plan.coverage import Coverage, Stage
from torchkeel.plan.evidence import StopReason
from torchkeel.plan.inside.look_ahead.activity import Activity
from torchkeel.plan.inside.look_ahead.gathering import Gathering
from torchkeel.plan.inside.look_ahead.passes import Pass
from torchkeel.plan.inside.steps import Steps
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu import Overflow, VirtualGpu
from torchkeel.virtual_gpu.state.stacks import current_lines

_MAX_EXTRA_STEPS = 40
_MAX_TRAINING_SETS = 3  # stages or folds
_STEPS_TO_SETTLE = 2  # after a pass or an evaluation, and at the start of a new pass
# A loader or an evaluation may never end. This and a multiple of the first steps' time is enough.
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 120, 6
_LEAVES_THE_MACHINE = {"socket.connect", "subprocess.Popen", "os.system", "os.exec"}

_LOADERS = "torch.utils.data.dataloader:"


class Course:
    def __init__(
        self,
        gpu: VirtualGpu,
        steps: Steps,
        first_steps: int,
        seconds: float,
        stop: Callable[[StopReason], object],
    ) -> None:
        self.gpu, self.coverage = gpu, Coverage(seconds)
        self.activity, self.gathering = Activity(gpu), Gathering(gpu)
        self._steps, self._first_steps, self._stop = steps, first_steps, stop
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._unread: weakref.WeakKeyDictionary[Any, Frame] = weakref.WeakKeyDictionary()
        self._read_datasets: set[int] = set()
        self._covered_datasets: set[int] = set()  # whose largest batch training has had
        self._fetching = threading.local()
        self._stage: Stage | None = None
        self._last_fetch_step = self._settling_since = 0
        self._first_step_at: float | None = None
        self._deadline: float | None = None
        gpu.on_overflow(self._note_overflow)

    @property
    def steps(self) -> int:
        return self._steps.count

    @property
    def trains(self) -> bool:
        return self._steps.has_optimizer

    def install(self) -> None:
        @patching.wrap(f"{_LOADERS}DataLoader.__init__")
        def construct(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            self._unread[loader] = current_lines()[0]

        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter.__init__")
        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter._reset")  # for persistent workers
        def begin(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(iterator, loader, *args, **kwargs)
            self._read_datasets.add(id(loader.dataset))
            if not getattr(self._fetching, "now", False):  # else it serves another loader's dataset
                self._passes[iterator] = Pass(self, loader)

        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter.__next__")
        def next_batch(original: Any, iterator: Any) -> Any:
            current = self._passes.get(iterator)
            if current is None or getattr(self._fetching, "now", False):
                return original(iterator)
            self._note_fetch(current)
            self._fetching.now = True
            try:
                return current.next_batch(lambda: original(iterator))
            finally:
                self._fetching.now = False

    def result(self) -> Coverage:
        coverage = copy.deepcopy(self.coverage)
        # Lightning's sanity check, and a look at one batch, are no evaluations.
        coverage.evaluations = [
            each
            for each in coverage.evaluations
            if each.has_ended or each.measured > each.served or each.served == each.batches
        ]
        if coverage.evaluations and not any(each.uncopied_bytes for each in coverage.evaluations):
            coverage.evaluations[0].uncopied_bytes = self.gathering.bytes_to_host
        unread = [
            line
            for loader, line in list(self._unread.items())
            if id(getattr(loader, "dataset", None)) not in self._read_datasets
        ]
        coverage.unread_loaders = list(dict.fromkeys(unread))
        return coverage

    def goes_on_after_step(self) -> bool:
        """Call this at the end of each step."""
        now, steps = time.monotonic(), self.steps
        self._first_step_at = self._first_step_at or now
        passes = [each for each in list(self._passes.values()) if not each.coverage.has_ended]
        for each in passes:
            each.note_step()
        if steps < self._first_steps:
            return True
        if self._deadline is None:
            patience = _PATIENCE_SECONDS + _PATIENCE_FACTOR * (now - self._first_step_at)
            self._deadline = now + patience
            schedule.wants_evaluation = schedule.wants_checkpoint = True
            self.coverage.ordinary_steps = steps
        if steps >= self._first_steps + _MAX_EXTRA_STEPS:
            return False
        is_reading = steps - self._last_fetch_step < self._first_steps
        if is_reading and any(self._has_more_to_show(each) for each in passes):
            return True
        return bool(self._settling_since) and steps < self._settling_since + _STEPS_TO_SETTLE

    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def note_checkpoint(self) -> None:
        """From here on, the program may take its invented weights for a trained model's."""
        if self.steps and not self.coverage.has_saved_a_checkpoint:
            self.coverage.has_saved_a_checkpoint = True
            sys.addaudithook(self._stop_before_uploads)

    # What a pass asks and tells.

    def is_time_to_look_ahead(self, current: Pass) -> bool:
        is_settled = self.steps >= max(self._first_steps, current.first_step + _STEPS_TO_SETTLE)
        return is_settled and self._is_uncovered(current)

    def begin_skipping(self) -> float:
        """Returns the seconds for which the pass may read ahead."""
        self.coverage.has_skipped_batches = True
        if self._deadline is not None:
            self._deadline += self.coverage.look_ahead_seconds
        return self.coverage.look_ahead_seconds

    def begin_largest_batch(self) -> None:
        self._stage, self._settling_since = "largest_batch", self.steps

    def note_role(self, current: Pass) -> None:
        coverage = self.coverage
        if current.role == "evaluation":
            self._stage = "evaluation"
            coverage.evaluations.append(current.coverage)
            return
        self._stage = None
        coverage.evaluations = [e for e in coverage.evaluations if e is not current.coverage]
        if self._is_uncovered(current):
            coverage.training.append(current.coverage)
        else:
            coverage.has_begun_another_epoch = True

    def note_end(self, current: Pass) -> None:
        if current.role == "training":
            self._covered_datasets.add(current.dataset)
            self._settling_since = self.steps + 1  # a batch that was fetched ahead is yet to run
        elif current.role == "evaluation":
            self._settling_since = self.steps

    def _is_uncovered(self, current: Pass) -> bool:
        covered = self._covered_datasets
        return current.dataset not in covered and len(covered) < _MAX_TRAINING_SETS

    def _has_more_to_show(self, current: Pass) -> bool:
        is_read = current.coverage.served > 0 and current.role != "evaluation"
        return is_read and current.is_pending and self._is_uncovered(current)

    def _note_fetch(self, current: Pass) -> None:
        self._last_fetch_step = self.steps
        if not current.coverage.served and self._covered_datasets:
            self._settling_since = self.steps
        if not current.coverage.served and self.steps:
            is_training = current.dataset in self._covered_datasets
            self._stage = None if is_training else "evaluation"

    def _note_overflow(self, overflow: Overflow) -> None:
        self.coverage.stage_at_overflow = self._stage
        if overflow.raised:  # the program may start again, with smaller batches
            self._covered_datasets.clear()
            if self._deadline is not None:
                self._deadline = max(self._deadline, time.monotonic() + _PATIENCE_SECONDS)

    def _stop_before_uploads(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LEAVES_THE_MACHINE and self.coverage.has_skipped_batches:
            is_local = event == "socket.connect" and not isinstance(arguments[1], tuple)
            if not is_local and not getattr(self._fetching, "now", False):
                self._stop("upload")
