"""Plans changes of a program, and combines them until it fits."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

from torchkeel.adapters.remedies.changes import STATE, Change, Code, Effect
from torchkeel.adapters.remedies.edits import AllocatorSettings, Arguments, Edit, Flags, Ranks
from torchkeel.plan.remedies import chooser
from torchkeel.plan.remedies.chooser import Changes
from torchkeel.plan.remedies.shortfall import lacks_room, with_shortfall
from torchkeel.plan.request import Request
from torchkeel.plan.result import Plan, Remedy, Verdict
from torchkeel.plan.search.trials import Interrupted, Tried

MAX_PLANS = 8
_USUAL_PLANS = 5  # once something fits, no more than this
_ENOUGH_ANSWERS = 3
_LEAST_GAIN = 0.01


class Finder:
    def __init__(
        self,
        request: Request,
        whole: Plan,
        run: Callable[[Request], Tried],
        on_tried: Callable[[Remedy], object],
    ) -> None:
        """`whole` is the program as written, watched to its end."""
        self._request, self._whole, self._run, self._on_tried = request, whole, run, on_tried
        self._offers = [*self._general_offers(), *whole.offers]
        self._tried: dict[Changes, Remedy] = {}

    def find(self) -> tuple[Remedy, ...]:
        """The best first. An interruption leaves those that were planned by then."""
        with contextlib.suppress(Interrupted):
            self._combine()
            self._add_alternatives()
        return tuple(self._tried[changes] for changes in sorted(self._tried, key=self._rank))

    def _combine(self) -> None:
        made: Changes = ()
        base = self._whole
        while base.shortfall and len(self._tried) < MAX_PLANS:
            changes = chooser.extend(made, self._offers, base.shortfall, {made, *self._tried})
            if changes is None:
                return
            plan, added = self._try(changes), [each for each in changes if each not in made]
            if self._tried[changes].has_room:
                return
            if self._tried[changes].failure:
                self._withdraw_the_culprit(added)
            elif _has_gained(plan, base) or _is_a_new_peak(plan, base):
                made, base = changes, plan
            else:
                self._offers = [each for each in self._offers if each not in added]

    def _withdraw_the_culprit(self, added: list[Change]) -> None:
        """If none fails alone, it is the most harmful one that goes."""
        culprit = added[-1]
        for each in reversed(added[1:] and added):
            if (each,) not in self._tried and len(self._tried) < MAX_PLANS - 1:
                self._try((each,))
            if (each,) in self._tried and self._tried[(each,)].failure:
                culprit = each
                break
        self._offers = [each for each in self._offers if each.code is not culprit.code]

    def _add_alternatives(self) -> None:
        assert self._whole.shortfall
        for changes in chooser.enough_alone(self._offers, self._whole.shortfall):
            answers = [each for each, remedy in self._tried.items() if remedy.has_room]
            most = _USUAL_PLANS if answers else MAX_PLANS
            if len(self._tried) >= most or len(answers) >= _ENOUGH_ANSWERS:
                return
            is_known = any(len(each) == 1 and each[0].code is changes[0].code for each in answers)
            if changes not in self._tried and not is_known:
                self._try(changes)

    def _try(self, changes: Changes) -> Plan:
        edits = _merged([edit for change in changes for edit in change.edits])
        tried = self._run(_edited(self._request, edits))
        plan = with_shortfall(tried.plan)
        device, failure = plan.devices[0], _failure(tried)
        needed = plan.lone_server.needed_bytes if plan.lone_server else device.needed_bytes
        remedy = self._tried[changes] = Remedy(
            changes=tuple(change.code for change in changes),
            summaries=tuple(change.summary for change in changes),
            how=tuple(line for edit in edits for line in edit.how()),
            effect=max((change.effect for change in changes), key=list(Effect).index),
            verdict=Verdict.FAILED if failure else plan.verdict,
            has_room=not (failure or lacks_room(plan)),
            doubt=plan.reasons[0].text if plan.verdict is Verdict.CANNOT_TELL else None,
            failure=failure,
            needed_bytes=None if failure else needed,
            step_seconds=device.step_seconds,
            cards_that_would_do=plan.cards_that_would_do,
        )
        self._on_tried(remedy)
        return plan

    def _rank(self, changes: Changes) -> tuple[object, ...]:
        remedy = self._tried[changes]
        if remedy.has_room:
            return 0, remedy.verdict is not Verdict.FITS, chooser.harm(changes)
        return (2,) if remedy.needed_bytes is None else (1, remedy.needed_bytes)

    def _general_offers(self) -> Iterator[Change]:
        """Those that need no knowledge of the program."""
        shortfall, ranks = self._whole.shortfall, self._whole.world_size
        if shortfall is None:
            return
        if settings := shortfall.expandable_settings:
            edits = (AllocatorSettings(self._whole.card.platform.allocator_variable, settings),)
            yield Change(Code.EXPANDABLE_SEGMENTS, "expandable segments", Effect.NONE, edits)
        for factor in (2, 4) if ranks and shortfall.is_sharded else ():
            count, leaves = (ranks or 1) * factor, dict.fromkeys(STATE, 1 / factor)
            yield Change(Code.SHARD, f"{count} cards", Effect.RESULTS, (Ranks(count),), leaves)


def _merged(edits: list[Edit]) -> list[Edit]:
    """The command gets one edit, and so does each call."""
    merged: dict[object, Edit] = {}
    for edit in dict.fromkeys(edits):
        key = edit.site if isinstance(edit, Arguments) else Flags if type(edit) is Flags else edit
        match merged.get(key), edit:
            case Flags() as earlier, Flags(words):
                edit = Flags(earlier.words + words)
            case Arguments() as earlier, Arguments(values=values):
                edit = dataclasses.replace(earlier, values=earlier.values + values)
        merged[key] = edit
    return list(merged.values())


def _edited(request: Request, edits: list[Edit]) -> Request:
    request = dataclasses.replace(request, edits=tuple(edits))
    for edit in edits:
        match edit:
            case Flags(words):
                request = dataclasses.replace(request, command=(*request.command, *words))
            case AllocatorSettings(_, value):
                request = dataclasses.replace(request, conf=value)
            case Ranks(count):
                request = dataclasses.replace(request, world_size=count, cards=1)
    return request


def _failure(tried: Tried) -> str | None:
    """Why the changed program didn't run to its end."""
    plan = tried.plan
    if plan.lone_server and lacks_room(plan):
        return None
    if plan.exit_status or plan.verdict is Verdict.FAILED:
        errors = [
            line for line in tried.output.splitlines() if re.match(r"\S*(Error|error:)", line)
        ]
        return errors[-1] if errors else f"It exited with status {plan.exit_status}."
    broken = (reason for reason in plan.reasons if reason.code in ("unsupported", "gpu_unused"))
    return next((reason.text for reason in broken), None)


def _has_gained(plan: Plan, base: Plan) -> bool:
    return plan.devices[0].needed_bytes < (1 - _LEAST_GAIN) * base.devices[0].needed_bytes


def _is_a_new_peak(plan: Plan, base: Plan) -> bool:
    """A change may remove one peak, and leave another of the same height."""
    peaks = [device.analysis.peak for p in (plan, base) if (device := p.devices[0]).analysis]
    return len({peak.phase for peak in peaks}) > 1
