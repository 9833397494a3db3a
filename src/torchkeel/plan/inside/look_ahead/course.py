"""Starts the look-ahead, ends a plan that would take too long, and says what was covered."""

import ast
import atexit
import contextlib
import copy
import os
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import psutil
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import default_collate

from torchkeel.analysis.origins import Owner
from torchkeel.base import patching
from torchkeel.base.text import tell
from torchkeel.launch import job
from torchkeel.plan.coverage import Coverage, LoaderCoverage
from torchkeel.plan.evidence import StopReason
from torchkeel.plan.inside.look_ahead import effects, frames
from torchkeel.plan.inside.look_ahead.branches import Branches
from torchkeel.plan.inside.look_ahead.feeds import Batches, length_of
from torchkeel.plan.inside.look_ahead.run import Run, Stage
from torchkeel.plan.inside.look_ahead.survey import Survey
from torchkeel.plan.inside.look_ahead.syntax import has_an_exit
from torchkeel.plan.inside.look_ahead.tracer import Tracer
from torchkeel.plan.inside.steps import Steps
from torchkeel.report.wording import count, place
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu import Overflow, VirtualGpu, _torch
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.stacks import current_lines, line_of_thread

# For each second of --look-ahead: the kernels of a whole plan, and the seconds for which a program
# whose loops we have shortened may leave the card alone, as one does that has become a server.
_KERNELS, _IDLE_SECONDS = 300_000, 12
_MIN_IDLE_SECONDS = 60
_PROGRESS_SECONDS = 20
_MIN_FREE_RAM = 0.03  # what a program does with its gathered results may fill this machine

_LOADERS = "torch.utils.data.dataloader:"
_SHELLS = ("sh", "dash", "bash", "zsh", "make")
_FEED = "_torchkeel_batches"


class Course:
    def __init__(
        self,
        gpu: VirtualGpu,
        steps: Steps,
        first_steps: int,
        seconds: float,
        stop: Callable[[StopReason], object],
    ) -> None:
        self._gpu, self._stop = gpu, stop
        self._run = Run(gpu, steps, first_steps, seconds, self._end_in_endless_loop)
        self._branches = Branches()
        self._tracers: dict[int, Tracer] = {}  # by thread
        self._surveys: dict[tuple[object, ...], tuple[weakref.ref[Any] | None, Survey]] = {}
        self._unread: weakref.WeakKeyDictionary[Any, Frame] = weakref.WeakKeyDictionary()
        self._latest_batches: Batches | None = None
        self._is_the_pass_that_overflowed = False  # a retry may fetch ahead, but begins a new pass
        self._spent_loop: ast.AST | None = None
        self._first_call: Any = None
        self._kernels, self._busy_at = 0, time.monotonic()
        self._told_at = self._checked_at = self._busy_at
        self.pid = os.getpid()

    def install(self) -> None:
        self._gpu.on_overflow(self._note_overflow)
        self._run.steps.on_new_optimizer = self._run.begin_stage
        self._run.steps.on_backward = lambda: self._note_training(is_a_step=False)
        self._first_call = register_module_forward_pre_hook(self._before_first_call)
        warnings.filterwarnings("ignore", ".*when there are global hooks")  # ours is about to go
        self._follow_loaders()
        atexit.register(lambda: self._tracer().stop())

        @patching.wrap("torch._dynamo.convert_frame:_compile")
        def compile_untraced(original: Any, *args: Any, **kwargs: Any) -> Any:
            tracer = self._start_tracing()
            with tracer.paused():
                return original(*args, **kwargs)

    def note_step(self) -> None:
        self._note_training(is_a_step=True)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """This thread's loops run whole meanwhile."""
        return self._tracer().paused()

    def note_checkpoint(self) -> None:
        self._run.coverage.has_saved_a_checkpoint |= self._run.steps.count > 0

    def is_overdue(self) -> bool:
        """Call this many times a second, from another thread. It also shows the progress."""
        now, kernels, coverage = time.monotonic(), self._gpu.activity.kernels, self._run.coverage
        if kernels != self._kernels or any(each.is_paused for each in list(self._tracers.values())):
            self._kernels, self._busy_at = kernels, now
            if now - self._told_at > _PROGRESS_SECONDS and self._tracers:
                self._told_at, steps = now, count(self._run.steps.count, "step")
                line = line_of_thread(0)
                tell(f"still planning, after {steps}{f', at {place(line)}' if line else ''}")
        if kernels > _KERNELS * max(coverage.look_ahead_seconds, 1):
            return True
        if not coverage.has_skipped or now < self._checked_at + 1:
            return False
        self._checked_at = now
        memory = psutil.virtual_memory()
        is_idle = now - self._busy_at > max(
            _IDLE_SECONDS * coverage.look_ahead_seconds, _MIN_IDLE_SECONDS
        )
        return is_idle or memory.available < _MIN_FREE_RAM * memory.total

    def result(self) -> Coverage:
        run = self._run
        coverage = copy.copy(run.coverage)
        coverage.gaps = [*coverage.gaps, *self._branches.gaps(), *run.lossy_gaps()]
        coverage.gaps += run.report_passes(coverage)
        coverage.unfinished_at = next(self._unfinished(), None)
        trace = traceback.walk_tb(getattr(sys, "last_traceback", None))
        lines = [frames.place_of(*each) for each in trace]
        users = [each for each in lines if frames.owner_of(each.filename) is Owner.USER]
        coverage.failed_at = next(reversed(users or lines), None)
        coverage.unread_loaders = list(dict.fromkeys(self._unread.values()))
        # The time of a step is that of the stage which takes longest.
        stages = pairwise([*run.stages, Stage(run.steps.count, run.seconds)])
        main, end = max(stages, key=lambda pair: pair[1].seconds_before - pair[0].seconds_before)
        if end.steps_before == main.steps_before:
            main, end = run.stages[0], Stage(run.steps.count, 0)
        coverage.mean_step_seconds = main.mean_step_seconds
        last = min(main.steps_before + run.first_steps, end.steps_before)
        coverage.timed_steps = range(main.steps_before + 2, last + 1)
        return coverage

    def _tracer(self) -> Tracer:
        thread = threading.get_ident()
        if thread not in self._tracers:
            self._tracers[thread] = Tracer(self._run, self._branches)
        return self._tracers[thread]

    def _start_tracing(self) -> Tracer:
        self._first_call.remove()
        tracer = self._tracer()
        if not _torch.is_in_backward():
            tracer.start(sys._getframe(1))
        return tracer

    def _before_first_call(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        """Tracing slows Python down, so it waits until imports and preparations are over."""
        tensors = (next(module.parameters(), None), *inputs)
        if any(is_on_card(each) for each in tensors):
            self._start_tracing()

    def _note_training(self, *, is_a_step: bool) -> None:
        if not _torch.is_in_backward() and self._gpu.activity.kernels:
            self._run.running_call = None
            self._start_tracing().note_training(sys._getframe(1), is_a_step=is_a_step)

    def _follow_loaders(self) -> None:
        @patching.wrap(f"{_LOADERS}DataLoader.__init__")
        def construct(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            self._unread[loader] = current_lines()[0]

        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter.__init__")
        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter._reset")  # for persistent workers
        def begin(original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(iterator, loader, *args, **kwargs)
            for each in list(self._unread):
                if getattr(each, "dataset", None) is loader.dataset:
                    del self._unread[each]
            coverage = LoaderCoverage(current_lines()[0], length_of(loader))
            survey = self._survey_of(loader, coverage)
            setattr(iterator, _FEED, Batches(self._gpu, survey, coverage, iterator, loader))

        @patching.wrap(f"{_LOADERS}_BaseDataLoaderIter.__next__")
        def next_batch(original: Any, iterator: Any) -> Any:
            batches: Batches | None = getattr(iterator, _FEED, None)
            if batches is None or torch.utils.data.get_worker_info():
                return original(iterator)
            batches.fetch = original
            tracer = self._tracers.get(threading.get_ident())
            if tracer is None:
                return self._serve(batches)
            if tracer.is_paused:  # it is being skipped, or it serves another loader's data set
                return batches.next()
            tracer.note_fetch(batches)
            with tracer.paused():
                return self._serve(batches)

    def _survey_of(self, loader: Any, coverage: LoaderCoverage) -> Survey:
        """Loaders are often made anew for each pass."""
        dataset = loader.dataset
        key = id(dataset), coverage.line, coverage.batches, loader.batch_size
        known, survey = self._surveys.get(key, (None, None))
        if survey is None or (known and known() is not dataset):
            stacks = loader.collate_fn is default_collate and (loader.batch_size or 0) > 1
            survey = Survey(self._run.coverage.look_ahead_seconds, coverage.batches, stacks=stacks)
            can_be_watched = hasattr(type(dataset), "__weakref__")
            self._surveys[key] = weakref.ref(dataset) if can_be_watched else None, survey
        return survey

    def _serve(self, batches: Batches) -> Any:
        run, coverage = self._run, batches.coverage
        self._is_the_pass_that_overflowed &= batches is self._latest_batches
        if run.has_unanswered_overflow and self._is_the_pass_that_overflowed:
            run.note_dropped_work(coverage.line, is_data=True)
        run.latest_survey, self._latest_batches = batches.survey, batches
        if (length := coverage.batches or 0) > 1 and batches.position % length == 0:
            # An endless sampler's iterator also lives through what happens between its passes.
            batches.started = self._gpu.activity
        work = self._gpu.activity.since(batches.started)
        if coverage.served and work.kernels:
            run.note_pass(coverage, batches.survey, trains=work.backward_kernels > 0)
        return batches.next()

    def _note_overflow(self, overflow: Overflow) -> None:
        run, batches = self._run, self._latest_batches
        call = run.running_call
        if call and not call.trains and (run.steps.count or batches):
            run.coverage.stage_at_overflow = "evaluation"
        elif batches and batches.position <= batches.replays_until + 1:
            run.coverage.stage_at_overflow = "largest_batch"
            run.note_pass(batches.coverage, batches.survey, trains=True)
        else:
            run.coverage.stage_at_overflow = None
        run.has_unanswered_overflow |= overflow.raised
        self._is_the_pass_that_overflowed = True

    def _end_in_endless_loop(self) -> None:
        self._spent_loop = self._tracer().loops[-1].head  # type: ignore[assignment]
        self._stop("steps")

    def _unfinished(self) -> Iterator[Frame]:
        """Where a program that is still running has work before it that may use the card."""
        spent = self._spent_loop
        if not threading.main_thread().is_alive():  # it has run to its end
            return
        if isinstance(spent, ast.While) and not has_an_exit(spent):
            return
        if os.getpid() != self.pid:  # a fork has its parent's stack, but not its future
            return
        for tracer in list(self._tracers.values()):
            yield from (loop.line for loop in reversed(tracer.loops) if loop.head is not spent)
        stacks = sys._current_frames()
        for thread in {threading.main_thread().ident or 0, *self._tracers} & stacks.keys():
            for frame in frames.outwards(stacks[thread]):
                if frames.owner_of(frame.f_code.co_filename) is Owner.USER:
                    for node in effects.still_to_run(frame, spent):
                        if effects.may_use_the_card([node], frames.scope_of(frame)):
                            yield frames.place_of(frame, getattr(node, "lineno", None))
        if self._tracers:
            yield from _shell_scripts()


def _shell_scripts() -> Iterator[Frame]:
    """Those of the plan's processes above this one. They may have further commands."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if job.RUNTIME not in parent.environ():
                return
            if os.path.basename(parent.exe()) in _SHELLS:
                yield Frame(" ".join(parent.cmdline()), 1, "")
