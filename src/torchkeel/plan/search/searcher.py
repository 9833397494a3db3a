"""Answers a question with one row for each card and combination of values."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from torchkeel import virtual_gpu
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.search.forecast import Forecast, Trace
from torchkeel.plan.search.largest import LargestValue
from torchkeel.plan.search.question import Question, Range
from torchkeel.plan.search.result import Fit, Row, Search, Trial
from torchkeel.plan.search.trials import MAX_AT_ONCE, Interrupted, Trials, Tried

# Hears of each plan as it ends, with the values of all names. It is called from several threads.
Progress = Callable[[Plan, Mapping[str, str]], object]

_PROBE_LEAP = 32  # one plan's forecast only guesses which allocations grow


def search(question: Question, progress: Progress, interrupt: threading.Event) -> Search:
    """Setting `interrupt` ends the search, with the rows that are complete."""
    virtual_gpu.prepare(question.request.conf)
    trials, combinations = Trials(interrupt), question.combinations()
    traces: list[list[Trace]] = [[] for _ in combinations]
    rows: dict[tuple[DeviceProfile, int], Row] = {}
    # The largest card goes first, and what its plans show guides the search on the others.
    first, *others = sorted(question.profiles, key=lambda profile: -profile.total_memory)

    def add_row(key: tuple[DeviceProfile, int]) -> None:
        profile, index = key
        planner = _RowPlanner(question, profile, combinations[index], trials, progress)
        try:
            known = traces[index] if profile is first else list(traces[index])
            rows[key] = (
                planner.largest(question.largest, known) if question.largest else planner.one()
            )
        except Interrupted:
            interrupt.set()
        except BaseException:
            interrupt.set()
            raise

    with contextlib.closing(trials), ThreadPoolExecutor(MAX_AT_ONCE) as threads:
        for profiles in ([first], others) if question.largest else ([first, *others],):
            list(threads.map(add_row, [(p, i) for p in profiles for i in range(len(combinations))]))
    order = [(profile, i) for profile in question.profiles for i in range(len(combinations))]
    done = tuple(rows[key] for key in order if key in rows)
    return Search(done, question.largest, was_interrupted=len(done) < len(order))


@dataclasses.dataclass
class _RowPlanner:
    question: Question
    profile: DeviceProfile
    values: dict[str, str]
    trials: Trials
    progress: Progress

    def one(self) -> Row:
        return self._row(self._try({}), {})

    def largest(self, bounds: Range, traces: list[Trace]) -> Row:
        """Adds to `traces`, which holds those of whole plans from the oldest to the newest."""
        chooser, trials = LargestValue(bounds), list[Trial]()
        shown: Tried | None = None
        shown_value = 0

        def predict(candidates: range, known_failures: Collection[int]) -> int | None:
            if len(traces) == 1:
                candidates = candidates[: traces[0].value * _PROBE_LEAP // candidates.step]
            return Forecast(_most_telling(traces), self.profile).largest(candidates, known_failures)

        def try_value(value: int) -> Tried:
            # The second plan has to run whole for the forecast, even if it doesn't fit.
            is_probe = len(traces) == 1 and value > traces[0].value + 1
            return self._try({bounds.name: str(value)}, keep_going=is_probe)

        while values := chooser.next_values(predict if traces else None):
            values = values if self.trials.has_spare_slots and len(traces) > 1 else values[:1]
            with ThreadPoolExecutor(len(values)) as threads:
                results = list(threads.map(try_value, values))
            for value, tried in zip(values, results, strict=True):
                fit = chooser.fits[value] = Fit.of(tried.plan)
                device = tried.plan.devices[0]
                is_whole = fit is not Fit.REJECTED and tried.plan.cards_that_would_do is not None
                trials.append(Trial(value, fit, device.needed_bytes if is_whole else None))
                if is_whole and device.analysis:
                    traces.append(Trace(value, device))
                if not shown or _rank(value, fit) > _rank(shown_value, chooser.fits[shown_value]):
                    shown, shown_value = tried, value
            assert shown
            if _is_pointless(shown.plan, traces, chooser):
                break
        assert shown
        return dataclasses.replace(
            self._row(shown, {bounds.name: str(shown_value)}),
            largest=chooser.best,
            trials=tuple(sorted(trials, key=lambda trial: trial.value)),
            is_settled=chooser.is_settled,
        )

    def _try(self, more: dict[str, str], *, keep_going: bool = False) -> Tried:
        values = self.values | more
        request = self.question.request_for(self.profile, values)
        request = dataclasses.replace(request, keep_going=request.keep_going or keep_going)
        tried = self.trials.run(request)
        self.progress(tried.plan, values)
        return tried

    def _row(self, tried: Tried, more: dict[str, str]) -> Row:
        command = self.question.command_line(self.profile, self.values | more)
        return Row(self.values, tried.plan, command, tried.output)


def _rank(value: int, fit: Fit) -> tuple[int, int]:
    """Greatest for the plan to show: the largest that fits, or else the lowest that ran."""
    return (2, value) if fit is Fit.FITS else (int(fit is not Fit.REJECTED), -value)


def _most_telling(traces: list[Trace]) -> list[Trace]:
    """The newest trace, after the one whose value is farthest from its own."""
    newest = traces[-1]
    other = max(traces, key=lambda each: max(each.value / newest.value, newest.value / each.value))
    return [newest] if other.value == newest.value else [other, newest]


def _is_pointless(shown: Plan, traces: list[Trace], chooser: LargestValue) -> bool:
    """Whether no value would help: the plan can't follow the program, or it ignores the value."""
    if shown.verdict is Verdict.CANNOT_TELL and Fit.of(shown) is Fit.REJECTED:
        return True
    if len(traces) < 2 or traces[-1].value != chooser.best:
        return False
    return traces[-1].value >= 2 * traces[-2].value and traces[-1].sizes == traces[-2].sizes
