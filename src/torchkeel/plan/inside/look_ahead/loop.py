"""One running loop: how far the plan may skip in it, and the skip itself."""

import ast
from collections import Counter
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

from torchkeel.base.sizes import format_size
from torchkeel.plan.inside.look_ahead.branches import Branches
from torchkeel.plan.inside.look_ahead.feeds import MAX_READ_AHEAD, Batches, Feed, Items
from torchkeel.plan.inside.look_ahead.repetition import (
    MAX_MISSES,
    PATIENCE,
    PATIENT_PERIODS,
    Repetition,
)
from torchkeel.plan.inside.look_ahead.run import Run
from torchkeel.plan.inside.look_ahead.schedules import Schedule, Track
from torchkeel.plan.inside.look_ahead.state import Gathered, State
from torchkeel.plan.inside.look_ahead.syntax import has_an_exit
from torchkeel.snapshots.model import Frame

_WORTH_SKIPPING, _WORTH_SKIPPING_WITHOUT_TRAINING = 10_000, 200_000  # in kernels
_MAX_ACCUMULATION = 1024
_MAX_SETTINGS = 32  # a list of no more names or numbers than this runs whole
_MAX_HORIZON = 10**12
_SMALL_LEAK = 0.01  # of the card's memory


class Loop(Repetition):
    def __init__(
        self, run: Run, branches: Branches, line: Frame, state: State, head: Items | ast.While
    ) -> None:
        super().__init__(run, branches, line, head if isinstance(head, Items) else None)
        self.head, self.state = head, state
        self.hides_results = False  # it yields them, or passes them on as it fetches
        self.is_fetching = False
        self._unobserved = 0  # periods since we last read the program's state
        self._idle_until = 0  # a position before which skipping isn't worth it
        self._ended: set[Batches] = set()  # the passes to whose end a `while` loop has skipped
        self._empties = self._has_skipped = False
        state.cyclic |= run.cyclic[line]
        for schedule in run.emptying_turns[line]:
            schedule.want_again()

    def note_values(self, schedule: Schedule, values: Sequence[Any]) -> None:
        if schedule not in self.tracks:
            self.tracks[schedule] = Track(schedule)
            leaves = schedule.condition.leaves
            self.state.tested_names.update(e.attr for e in leaves if isinstance(e, ast.Attribute))
        self.tracks[schedule].add(self.position, values)

    def end_iteration(self, frame: FrameType) -> None:
        self._judge_iteration()
        self.position += 1
        self._run.iterations += 1
        now = self._now()
        awaits_a_step = now.steps == self._mark.steps and self._trains(now)
        if awaits_a_step and self.position - self._mark.position < _MAX_ACCUMULATION:
            return
        self._end_period(now)
        self._unobserved += 1
        if self._may_skip():
            self._observe(frame)
            if self.state.is_known and self._is_steady():
                self._skip_ahead(frame)
        self._mark = self._now()
        self._pace.begin_period()

    def close(self, parent: "Loop | None") -> None:
        self._judge_iteration()
        period = self._usual[-1].iterations if self._usual else 1
        left = (self._items.remaining or 0) // period if self._items else 0
        # It may have stopped early because invented losses never improve.
        is_cut = self._has_skipped and any(
            each.condition.statement in self._branches.unforeseeable for each in self.tracks
        )
        for schedule, track in self.tracks.items():
            rates = track.rates(period)
            is_ahead = is_cut and left and track.forecast(self.position, period, left) is not None
            if self._has_skipped and (track.erratic or track.misses >= MAX_MISSES or is_ahead):
                self._branches.unforeseeable.add(schedule.condition.statement)
            if parent and schedule in parent.tracks:
                own = [(rates, self.position // period + 1)] if rates else []
                parent.tracks[schedule].inner = [*own, *track.inner]
        if self.line in self._run.lossy_loops:
            self._run.lossy_loops[self.line] = self._run.gpu.activity.kernels

    def _is_worth_skipping(self, periods: int) -> bool:
        trains = self._run.steps.has_optimizer or self._run.steps.count
        least = _WORTH_SKIPPING if trains else _WORTH_SKIPPING_WITHOUT_TRAINING
        work = self._period.work if self._usual else PATIENCE
        return periods * work > least

    def _periods_left(self) -> int | None:
        """Before the last one."""
        if self._items and self._items.remaining is not None:
            return _periods_in([(self._items, self._period.iterations if self._usual else 1)])
        return _periods_in(each for each in self._loaders.items() if each[0] in self.wraps)

    def _may_skip(self) -> bool:
        left, items = self._periods_left(), self._items
        if self.position < self._idle_until or not (left is None or self._is_worth_skipping(left)):
            return False
        if items is None or items.is_numbered or self.has_data:
            return True
        return self._periods < 2 or (items.has_settings and (left is None or left > _MAX_SETTINGS))

    def _observe(self, frame: FrameType) -> None:
        cyclic, vary = set(self.state.cyclic), any(feed.survey.varies for feed in self.feeds)
        self.state.observe(frame, self._unobserved, batches_vary=vary)
        if self.state.cyclic != cyclic and self._has_fallen:
            # It has moved its results off the card. The next pass must get as far before it skips.
            self._empties = True
            self._run.emptying_turns[self.line] |= self._turned
        else:
            self._run.cyclic[self.line] |= self.state.cyclic - cyclic
        self._unobserved = 0
        self._turned.clear()

    def _skip_ahead(self, frame: FrameType) -> None:
        left, gathered = self._periods_left(), self.state.gathered(frame)
        turn, due = self._next_turn(_MAX_HORIZON if left is None else left)
        periods = left if turn is None else max(turn - self._has_trend(), 0)
        if periods is None and not self._items and len(self._ended) < 3:  # that may end it too
            periods = _periods_in(self._loaders.items())
            self._ended.update(self._loaders)
        if not self._is_worth_skipping(self._periods if periods is None else periods):
            self._await(due if turn == 0 else ())
            self._idle_until = self.position + ((periods or 0) - 3) * self._period.iterations
            return
        hidden = self._hidden_growth(gathered)
        if not self._can_bound(gathered, hidden, MAX_READ_AHEAD if left is None else left):
            return
        self._run.begin_skipping(self.line)
        self._has_skipped = True
        if self._serves_larger_batches(MAX_READ_AHEAD if periods is None else periods):
            return
        if (left := self._periods_left()) is not None:
            periods = left if periods is None else min(periods, left)
        if periods is None:
            self._leave(gathered)
        elif periods:
            self._await(due if periods == turn else ())
            self._skip(frame, periods, gathered, hidden)

    def _next_turn(self, horizon: int) -> tuple[int | None, list[Track]]:
        """The periods before the first turn that we want, and the conditions that are due then."""
        tracks = [track for track in self.tracks.values() if track.misses < MAX_MISSES]
        if self._is_out_of_patience and self._periods > 2 * PATIENT_PERIODS:
            tracks = [track for track in tracks if not self._gives_up_on(track.schedule)]
        found: dict[Track, int] = {}
        for track in sorted(tracks, key=lambda each: each.schedule.condition.is_periodic):
            turn = track.forecast(self.position, self._period.iterations, horizon + 1)
            if turn is not None:
                found[track] = horizon = turn
        due = [track for track, turn in found.items() if turn == horizon]
        return (horizon if found else None), due

    def _gives_up_on(self, schedule: Schedule) -> bool:
        """Each of its turns has brought something new."""
        if is_restless := schedule.sightings > PATIENT_PERIODS // 2 and schedule.is_owed:
            self._run.note_gap("growth" if self._has_risen else "irregular", self.line)
        return is_restless

    def _hidden_growth(self, gathered: Gathered) -> Counter[int] | None:
        """What a period keeps on the card besides the gathered tensors. See `State.advance`."""
        usual = list(self._usual)[-2:]
        is_noisy = self._has_trend() or any(feed.survey.varies for feed in self.feeds)
        if self._empties:  # we have seen the most that it holds
            return None
        if min(each.blocks for each in usual) <= 0 and (is_noisy or gathered.on_card):
            return None
        if is_noisy and gathered.on_card and not gathered.has_graphs:
            return Counter()
        growth = (min(each) for each in zip(*(p.growth for p in usual), strict=True))
        return Counter(dict(enumerate(growth))) - gathered.on_card

    def _can_bound(self, gathered: Gathered, hidden: Counter[int] | None, periods: int) -> bool:
        """If not, the loop runs on as written, until that has taken too long."""
        run, period = self._run, self._period
        is_forward = run.latest_call and run.latest_call.trains and not self._trains(self._mark)
        if is_forward and (gathered.has_graphs or hidden) and run.steps.has_optimizer:
            return False  # it may unroll a model over time, and backward needs every step
        leak = hidden.total() if hidden and not (gathered.has_graphs and gathered.on_card) else 0
        is_leaking = leak * periods > _SMALL_LEAK * run.gpu.profile.total_memory
        passes_on = self.hides_results and (period.blocks > 0 or period.activity.bytes_to_host > 64)
        is_lossy = passes_on or not gathered.is_complete
        if (is_leaking or is_lossy) and not self._is_out_of_patience:
            return False
        if is_leaking and hidden:
            run.note_gap("growth", self.line, format_size(leak))
            hidden.clear()
        if is_lossy:
            run.lossy_loops[self.line] = 2**63
        return True

    def _serves_larger_batches(self, periods: int) -> bool:
        counts: dict[Feed, int] = dict(self._loaders.items())
        if self._items and not self.wraps:
            counts[self._items] = self._period.iterations
        for feed, count in counts.items():
            feed.look_ahead(periods * count, count)
        if any(feed.position <= feed.replays_until for feed in counts):
            return True
        if self._items and self.wraps and not self.hides_results:
            for loader in self.wraps & self._loaders.keys():
                left = ((loader.remaining or 2**63) - 1) // self._loaders[loader]
                periods = min(periods, left)
                loader.loans = periods * self._loaders[loader]
            self._items.pull(periods * self._period.iterations)
            for loader in self.wraps:
                loader.loans = 0
        return False

    def _skip(
        self, frame: FrameType, periods: int, gathered: Gathered, hidden: Counter[int] | None
    ) -> None:
        run, period = self._run, self._period
        kept = gathered.on_card.total() + (hidden.total() if hidden else 0)
        for feed in self.feeds:
            feed.coverage.gathered_bytes = kept * (self.position // period.iterations + periods + 1)
        run.coverage.skipped_steps += periods * period.steps
        on_host = gathered.on_host + sum(period.growth) * self._empties
        run.coverage.uncopied_bytes = max(run.coverage.uncopied_bytes, on_host * periods)
        for loader, count in self._loaders.items():
            loader.skip(periods * count)
            loader.coverage.per_step = max(count // max(period.steps, 1), 1)
        if self._items:
            self._items.skip(periods * period.iterations)
        self._pace.skip(
            periods, self.feeds, self.tracks.values(), (self.position, period.iterations)
        )
        if period.steps == 1:
            run.stages[-1].mean_step_seconds = self._pace.mean_seconds
        self.position += periods * period.iterations
        run.ballast += self.state.advance(frame, periods, hidden)

    def _leave(self, gathered: Gathered) -> None:
        """The loop has nothing more to show, and no end that we can foresee."""
        run = self._run
        run.coverage.has_endless_loop = True
        if isinstance(self.head, ast.While) and not has_an_exit(self.head):
            self._note_endless_gathering(gathered)
            run.stop()
        if streams := [feed for feed in self.feeds if feed.remaining is None]:
            if not self.hides_results or self.wraps:
                self._note_endless_gathering(gathered)
                for feed in streams:
                    feed.end_soon()
        elif self._is_out_of_patience:
            run.stop()
        self._idle_until = self.position + self._periods // 4

    def _note_endless_gathering(self, gathered: Gathered) -> None:
        size = gathered.on_card.total()
        if size * MAX_READ_AHEAD > self._run.gpu.profile.total_memory // 10:
            self._run.note_gap("growth", self.line, format_size(size))


def _periods_in(feeds: Iterable[tuple[Feed, int]]) -> int | None:
    """How many periods come before the last, if each takes that many items from each feed."""
    left = [(n - 1) // count for feed, count in feeds if (n := feed.remaining) is not None]
    return max(min(left), 0) if left else None
