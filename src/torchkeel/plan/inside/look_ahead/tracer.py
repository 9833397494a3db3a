"""Follows one thread with a trace function, from its first call of a model on.

The loops that matter are those on the stack when a model is called. We read the conditions in the
user's code, and in the libraries on that stack. Within a model, only the user's code is traced.
"""

import ast
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from torchkeel.adapters.model_calls import MODEL_CALLS, PROGRESS_BARS
from torchkeel.analysis.origins import Owner
from torchkeel.plan.coverage import LoaderCoverage
from torchkeel.plan.inside.look_ahead import _stack, frames
from torchkeel.plan.inside.look_ahead.branches import Branches
from torchkeel.plan.inside.look_ahead.feeds import Batches, Items, items_left_in
from torchkeel.plan.inside.look_ahead.improvement import assume_improvement
from torchkeel.plan.inside.look_ahead.loop import Loop
from torchkeel.plan.inside.look_ahead.run import ModelCall, Run
from torchkeel.plan.inside.look_ahead.schedules import Schedule
from torchkeel.plan.inside.look_ahead.state import State
from torchkeel.plan.inside.look_ahead.survey import Size, Survey
from torchkeel.plan.inside.look_ahead.syntax import Condition, condition_of, source_of
from torchkeel.virtual_gpu import _torch

_MAX_TESTS = 8  # of one condition in one iteration, as by a list of callbacks
_MAX_BLANK_TESTS = 2  # after which a condition is known not to be about numbers


class Tracer:
    def __init__(self, run: Run, branches: Branches) -> None:
        self.run, self.branches = run, branches
        self.loops: list[Loop] = []  # outermost first
        self.packages: set[str] = set()
        self.is_paused = self.is_stopped = False
        self._call: _Call | None = None
        self._tests: Counter[Hashable] = Counter()  # in the running iteration
        self._blanks: Counter[Condition] = Counter()
        self._by_file: dict[str, Callable[[FrameType], Any] | None] = {}
        for function in (Tracer._on_call, _Frame.__call__, _Call.__call__):
            frames.keep_from_compiler(function.__code__)

    def start(self, frame: FrameType) -> None:
        """May be called again, since an error in a trace function switches tracing off."""
        if self.is_paused or self.is_stopped or sys.gettrace() == self._on_call:
            return
        calls = [each for each in frames.outwards(frame) if _is_a_model_call(each.f_code)]
        if calls:
            calls[-1].f_trace = self._begin_call(calls[-1])
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """Call this on its thread, before Python takes our modules apart."""
        self.is_stopped = True
        sys.settrace(None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with frames.untraced():
                yield
        finally:
            self.is_paused = was_paused

    def note_training(self, frame: FrameType, *, is_a_step: bool) -> None:
        """Training may need no module, and a module that takes steps is no model."""
        if is_a_step:
            self._call = None
        if self._call is None and not self.is_paused:
            self._find_loops(frame)
            for loop in self.loops:
                loop.models.add("training")

    def note_fetch(self, batches: Batches) -> None:
        self.run.latest_survey = batches.survey
        for loop in self.loops:
            loop.fetches[batches] += 1
            if loop.is_fetching:
                loop.wraps.add(batches)

    def open(self, frame: FrameType, head: Items | ast.While, built: list[Any] | None) -> Loop:
        state = State(self.packages, built)
        self.loops.append(
            loop := Loop(self.run, self.branches, frames.place_of(frame), state, head)
        )
        loop.hides_results = frames.is_generator(frame)
        return loop

    def end_iteration(self, loop: Loop, frame: FrameType) -> None:
        self._tests.clear()
        if self.run.has_unanswered_overflow:
            self.run.note_dropped_work(loop.line, is_data=loop.has_data)
        try:
            with self.paused(), _torch.without_torch_function():
                loop.end_iteration(frame)
        except torch.OutOfMemoryError:
            raise  # from what the skipped iterations would have kept
        except Exception as error:
            text = f"The plan could not skip in a loop ({type(error).__name__}: {error})."
            self.run.gpu.findings.note("look_ahead", text)
            self.close(loop)

    def close(self, loop: Loop) -> None:
        if loop in self.loops:
            self.loops.remove(loop)
            self._tests.clear()
            with self.paused():
                loop.close(self.loops[-1] if self.loops else None)
            if isinstance(loop.head, Items) and not loop.wraps:
                self.run.note_pass(loop.head.coverage, loop.head.survey)

    def test(self, condition: Condition, frame: FrameType) -> None:
        """The frame is about to evaluate a condition."""
        caller = frame.f_back
        site = (condition, id(caller.f_code), caller.f_lasti) if caller else (condition,)
        self._tests[site] += 1
        if self._blanks[condition] >= _MAX_BLANK_TESTS or self._tests[site] > _MAX_TESTS:
            return
        with _torch.without_torch_function():
            values = condition.read(frames.scope_of(frame))
        if all(value is None for value in values):
            self._blanks[condition] += 1
            return
        self._blanks[condition] = -sys.maxsize
        schedule = self.run.schedules.get(key := (*site, self._tests[site]))
        if schedule is None:
            schedule = self.run.schedules[key] = Schedule(condition)
            # Its rates show only when the way to it has been taken twice.
            self.run.first_tests += condition.is_users or condition.is_periodic
        self.loops[-1].outcomes.append((schedule, condition.outcome(values)))
        for loop in self.loops:
            loop.note_values(schedule, values)

    def end_call(self, call: "_Call", *, has_failed: bool) -> None:
        if self._call is not call:
            return
        self._call = None
        self.run.has_unanswered_overflow &= has_failed
        if call.described and self.run.gpu.activity.kernels > call.kernels:
            self.run.note_call(call.described)
            for loop in self.loops:
                loop.models.add(call.described.model)
                loop.hides_results |= loop.is_fetching

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """This runs for every function of the program, and of PyTorch, so it must be quick."""
        try:
            begin = self._by_file[frame.f_code.co_filename]
        except KeyError:
            begin = self._by_file[frame.f_code.co_filename] = self._choose(frame)
        return begin and begin(frame)

    def _choose(self, frame: FrameType) -> Callable[[FrameType], Any] | None:
        filename = frame.f_code.co_filename
        if filename.endswith(tuple(file for file, _ in MODEL_CALLS)):
            return self._begin_call
        if frames.owner_of(filename) is Owner.USER:
            return self._follow
        if filename.endswith(PROGRESS_BARS):
            return None
        if frames.owner_of(filename) is Owner.LIBRARY and _package_of(frame) in self.packages:
            return lambda frame: None if self._call else self._follow(frame)
        return None

    def _follow(self, frame: FrameType) -> "_Frame":
        return frame.f_trace if isinstance(frame.f_trace, _Frame) else _Frame(self, frame)

    def _begin_call(self, frame: FrameType) -> "_Call | None":
        if self._call or not _is_a_model_call(frame.f_code):
            return None
        frame.f_trace_lines = False
        self._call = _Call(self, self.run.gpu.activity.kernels)
        with contextlib.suppress(Exception), _torch.without_torch_function():
            self._find_loops(frame)
            self._call.described = self.run.running_call = call = self._describe(frame)
            surveys = [feed.survey for loop in self.loops for feed in loop.feeds]
            for survey in filter(None, {*surveys, self.run.latest_survey}):
                survey.notice_trimming(call.shape)
        return self._call

    def _describe(self, frame: FrameType) -> ModelCall:
        variables = frames.local_variables(frame)
        model = next(variables[name] for name in ("model", "fn", "self") if name in variables)
        inputs = [value for value in variables.values() if isinstance(value, tuple | dict)]
        inputs += filter(torch.is_tensor, variables.values())
        # A module without weights, such as a loss, may be made anew each time.
        is_bare = isinstance(model, torch.nn.Module) and next(model.parameters(), None) is None
        callers = frames.outwards(frame)
        caller = next((f for f in callers if _is_the_programs(f)), frame)
        return ModelCall(
            frames.place_of(caller),
            id(type(model)) if is_bare else self.run.number_of(model),
            torch.is_grad_enabled(),
            () if is_bare else Size.of(inputs).shape,
        )

    def _find_loops(self, start: FrameType) -> None:
        for frame in filter(_is_the_programs, frames.outwards(start)):
            if (package := _package_of(frame)) not in self.packages:
                self.packages.add(package)
                self._by_file.clear()
            frame.f_trace = followed = self._follow(frame)
            # A generator's loop is left to the loop that reads from it, if there is one.
            if not (frames.is_generator(frame) and _is_read_by_a_loop(frame)):
                followed.find_loops(frame)


class _Call:
    """The trace function of a model's outermost frame."""

    def __init__(self, tracer: Tracer, kernels: int) -> None:
        self.kernels = kernels
        self.described: ModelCall | None = None
        self._tracer, self._has_failed = tracer, False

    def __call__(self, frame: FrameType, event: str, argument: object) -> "_Call":
        self._has_failed |= event == "exception"
        if event == "return":
            self._tracer.end_call(self, has_failed=self._has_failed)
        return self


class _Frame:
    """The trace function of one frame. It must not hold the frame, or its tensors would stay."""

    def __init__(self, tracer: Tracer, frame: FrameType) -> None:
        filename = frame.f_code.co_filename
        self._tracer, self._source = tracer, source_of(filename)
        is_users = frames.owner_of(filename) is Owner.USER
        self._visits = tracer.branches.visits[filename] if is_users else None
        self._statement = self._source.statements.get(frame.f_lineno)
        self._unwrapped: dict[int, frames.ForLoop] = {}  # by the offsets at which they turn
        self._whiles: dict[ast.While, Loop | None] = {}

    def find_loops(self, frame: FrameType) -> None:
        for loop in frames.for_loops(frame.f_code):
            if loop.start <= frame.f_lasti < loop.end:
                self._unwrapped |= dict.fromkeys(loop.turns, loop)
        if not (frames.is_generator(frame) or frame.f_code.co_name.endswith("comp>")):
            for node in self._source.enclosing(frame.f_lineno):
                if isinstance(node, ast.While):
                    self._whiles.setdefault(node, None)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Frame":
        if event == "line":
            if self._unwrapped and frame.f_lasti in self._unwrapped:
                self._wrap_iterator(frame, self._unwrapped[frame.f_lasti])
            statement = self._source.statements.get(frame.f_lineno)
            if statement and statement is not self._statement:
                self._statement = statement
                self._before(statement, frame)
        elif event == "return":
            self._leave_whiles(0)
        elif event == "exception" and self._visits is not None:
            self._tracer.branches.note_error(argument[1], frame)
        return self

    def _before(self, statement: ast.stmt, frame: FrameType) -> None:
        tracer = self._tracer
        if self._whiles:
            self._leave_whiles(statement.lineno)
            if isinstance(statement, ast.While) and statement in self._whiles:
                loop = self._whiles[statement] or tracer.open(frame, statement, None)
                self._whiles[statement] = loop
                if loop in tracer.loops:
                    tracer.end_iteration(loop, frame)
        if self._visits is not None:
            self._visits[statement.lineno] += 1
        if tracer.loops:
            if self._visits is not None:
                tracer.branches.note_statement(statement, frame)
            if assume_improvement(statement, frame, is_users=self._visits is not None):
                tracer.run.gpu.findings.guess("value", "the model was taken to keep improving")
            if (condition := condition_of(statement, self._visits is not None)).leaves:
                tracer.test(condition, frame)

    def _leave_whiles(self, line: int) -> None:
        for node in [
            n for n in self._whiles if not n.lineno <= line <= (n.body[-1].end_lineno or 0)
        ]:
            if loop := self._whiles.pop(node):
                self._tracer.close(loop)

    def _wrap_iterator(self, frame: FrameType, found: frames.ForLoop) -> None:
        self._unwrapped = {at: each for at, each in self._unwrapped.items() if each is not found}
        iterator = _stack.peek(frame, 0)
        if isinstance(iterator, Iterator) and not isinstance(iterator, _Iterator):
            run = self._tracer.run
            coverage = LoaderCoverage(frames.place_of(frame), items_left_in(iterator))
            survey = Survey(run.coverage.look_ahead_seconds, coverage.batches)
            items = Items(run.gpu, survey, coverage, iterator)
            built = _stack.peek(frame, 1) if found.builds_a_list else None
            loop = self._tracer.open(frame, items, built)
            _stack.replace_top(frame, _Iterator(self._tracer, loop, items))


class _Iterator:
    """Stands in a `for` loop for its iterator. It goes when the loop ends, however that is."""

    def __init__(self, tracer: Tracer, loop: Loop, items: Items) -> None:
        self._tracer, self._loop, self._items = tracer, loop, items

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        loop = self._loop
        if loop in self._tracer.loops:
            self._tracer.end_iteration(loop, sys._getframe(1))
        loop.is_fetching = True
        try:
            return self._items.next()
        finally:
            loop.is_fetching = False

    def __del__(self) -> None:
        if not self._tracer.is_stopped:
            self._tracer.close(self._loop)


def _is_a_model_call(code: CodeType) -> bool:
    return any(code.co_name == name and code.co_filename.endswith(f) for f, name in MODEL_CALLS)


def _is_the_programs(frame: FrameType) -> bool:
    return frames.owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_read_by_a_loop(generator: FrameType) -> bool:
    reader = generator.f_back
    if reader is None or reader.f_code is Items._take.__code__:
        return True
    return any(reader.f_lasti in loop.turns for loop in frames.for_loops(reader.f_code))
