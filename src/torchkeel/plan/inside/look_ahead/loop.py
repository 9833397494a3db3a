"""One running loop: whether it only repeats itself, and how far the plan may skip in it.

Its unit is the period: one iteration, or with gradient accumulation those of one step.
"""

import ast
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from torchkeel.base.sizes import format_size
from torchkeel.plan.inside.look_ahead.branches import Branches
from torchkeel.plan.inside.look_ahead.feeds import MAX_READ_AHEAD, Batches, Feed, Items
from torchkeel.plan.inside.look_ahead.pace import Pace
from torchkeel.plan.inside.look_ahead.run import Run
from torchkeel.plan.inside.look_ahead.schedules import Outcome, Schedule, Track, sightings_to_settle
from torchkeel.plan.inside.look_ahead.state import Gathered, State
from torchkeel.plan.inside.look_ahead.survey import Shape
from torchkeel.plan.inside.look_ahead.syntax import has_an_exit
from torchkeel.plan.request import LOOK_AHEAD_SECONDS
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.activity import Activity

# Work is counted in kernels, so that a plan does the same on every machine.
_WORK_OF_AN_ITERATION = 500  # besides its kernels: it may load data
_WORTH_SKIPPING, _WORTH_SKIPPING_WITHOUT_TRAINING = 10_000, 200_000
_PATIENCE, _PATIENT_PERIODS = 300_000, 40  # a loop that won't settle gets both
_MAX_ACCUMULATION = 1024
_MAX_SETTINGS = 32  # a list of no more names or numbers than this runs whole
_MAX_MISSES = 3
_MAX_HORIZON = 10**12
_NEARLY_FULL, _MAX_LAYOUTS = 0.7, 12
_SMALL_LEAK, _NOTABLE_RISE = 0.01, 1 / 4096  # of the card's memory


class _Mark(NamedTuple):
    """The run's totals at the end of a period."""

    position: int
    steps: int
    activity: Activity
    allocated: tuple[int, ...]
    blocks: int
    surprises: int
    turns: int
    all_iterations: int  # of inner loops too


class _Period(NamedTuple):
    iterations: int
    steps: int
    activity: Activity
    growth: tuple[int, ...]  # by device
    blocks: int
    models: frozenset[Hashable]
    work: int


class Loop:
    def __init__(
        self, run: Run, branches: Branches, line: Frame, state: State, head: Items | ast.While
    ) -> None:
        self.line, self.head, self.state = line, head, state
        self.position = -1  # it is found in its first iteration, and counts those that follow
        self.tracks: dict[Schedule, Track] = {}
        self.outcomes: list[tuple[Schedule, Outcome]] = []  # of the running iteration
        self.models: set[Hashable] = set()  # called in the running period
        self.fetches: Counter[Batches] = Counter()  # likewise
        self.wraps: set[Batches] = set()  # the DataLoaders that its own iterator reads
        self.hides_results = False  # it yields them, or passes them on as it fetches
        self.is_fetching = False
        self._run, self._branches = run, branches
        self._items = head if isinstance(head, Items) else None
        self._pace = Pace(run)
        self._first = self._mark = self._now()
        self._news = run.surprises + run.first_tests  # at the start of the running iteration
        self._usual: deque[_Period] = deque(maxlen=5)
        self._shapes: deque[tuple[int, Shape]] = deque(maxlen=3)
        self._turned: set[Schedule] = set()
        self._awaited: dict[Track, int] = {}  # the sightings of each, when we forecast its turn
        self._layouts: list[int] = []
        self._loaders: Counter[Batches] = Counter()  # the fetches that each period makes
        self._earlier_fetches: Counter[Batches] = Counter()
        self._periods = self._work = self._quiet = self._irregularities = self._unobserved = 0
        self._since_turn = self._idle_until = 0
        self._ended: set[Batches] = set()  # the passes to whose end a `while` loop has skipped
        self._has_risen = self._has_fallen = self._empties = self._has_skipped = False
        earlier, now = run.step_of_loop.get(line, -2), run.steps.count
        self._is_part_of_a_step = run.stage_steps > 0 and earlier >= now - 1  # as a rollout is
        run.step_of_loop[line] = now
        state.cyclic |= run.cyclic[line]
        for schedule in run.emptying_turns[line]:
            schedule.want_again()

    @property
    def feeds(self) -> list[Feed]:
        own: list[Feed] = [self._items] if self._items and not self.wraps else []
        return [*self._loaders, *own]

    @property
    def has_data(self) -> bool:
        return bool(self.wraps or (self._items and self._items.has_data))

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
        if self._may_skip():
            self._observe(frame)
            if self._is_steady():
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
            if self._has_skipped and (track.erratic or track.misses >= _MAX_MISSES or is_ahead):
                self._branches.unforeseeable.add(schedule.condition.statement)
            if parent and schedule in parent.tracks:
                own = [(rates, self.position // period + 1)] if rates else []
                parent.tracks[schedule].inner = [*own, *track.inner]
        if self.line in self._run.lossy_loops:
            self._run.lossy_loops[self.line] = self._run.gpu.activity.kernels

    # What the iterations show.

    def _now(self) -> _Mark:
        run, gpu = self._run, self._run.gpu
        devices = range(gpu.device_count)
        return _Mark(
            self.position,
            run.steps.count + run.coverage.skipped_steps,
            gpu.activity,
            tuple(map(gpu.allocated, devices)),
            sum(map(gpu.live_blocks, devices)),
            run.surprises,
            run.turns,
            run.iterations,
        )

    def _trains(self, now: _Mark) -> bool:
        return now.activity.backward_kernels > self._first.activity.backward_kernels

    def _judge_iteration(self) -> None:
        run = self._run
        if run.latest_call:
            self._shapes.append((self.position, run.latest_call.shape))
        if run.has_new_shape:
            surveys = [run.latest_survey, *(feed.survey for feed in self.feeds)]
            is_explained = self._has_trend() or any(each and each.is_ragged for each in surveys)
            run.surprises, run.has_new_shape = run.surprises + (not is_explained), False
        was_surprising = run.surprises + run.first_tests > self._news
        self._news = run.surprises + run.first_tests
        for schedule, outcome in self.outcomes:
            # A library's conditions also turn for reasons of its own, as a progress bar's do.
            is_notable = schedule.condition.is_users or schedule.is_due or was_surprising
            if schedule.note(outcome, was_surprising=was_surprising) and is_notable:
                self._turned.add(schedule)
                run.turns += 1
            if schedule.is_rare(outcome):
                run.hits.append((schedule, outcome))
        self.outcomes.clear()

    def _has_trend(self) -> bool:
        """Whether the model's input grows or shrinks by as much in each iteration."""
        slopes = [
            [(after - before) / (j - i) for before, after in zip(a, b, strict=False)]
            for (i, a), (j, b) in pairwise(self._shapes)
            if j > i
        ]
        return len(slopes) == 2 and slopes[0] == slopes[1] and any(slopes[0])

    def _end_period(self, now: _Mark) -> None:
        mark = self._mark
        period = _Period(
            now.position - mark.position,
            now.steps - mark.steps,
            now.activity.since(mark.activity),
            tuple(b - a for a, b in zip(mark.allocated, now.allocated, strict=True)),
            now.blocks - mark.blocks,
            frozenset(self.models),
            now.activity.kernels
            - mark.activity.kernels
            + (now.all_iterations - mark.all_iterations) * _WORK_OF_AN_ITERATION,
        )
        self._loaders = self.fetches & self._earlier_fetches
        self._earlier_fetches, self.fetches, self.models = self.fetches, Counter(), set()
        self._unobserved, self._has_fallen = self._unobserved + 1, sum(period.growth) < 0
        if not period.models:  # it had just begun
            return
        self._pace.end_period()
        self._periods, self._work = self._periods + 1, self._work + period.work
        has_turned, is_surprising = now.turns > mark.turns, now.surprises > mark.surprises
        self._since_turn = 0 if has_turned else self._since_turn + 1
        self._quiet += not has_turned
        if is_surprising and not has_turned:
            self._irregularities, self._quiet = self._irregularities + 1, 0
        self._check_forecasts()
        self._check_for_a_rise(period)
        if any(not schedule.condition.is_periodic for schedule in self._turned):
            self._quiet = min(self._quiet, sightings_to_settle(self._irregularities) - 1)
        is_replay = any(feed.position <= feed.replays_until for feed in self.feeds)
        if not (has_turned or is_replay) or len(self._usual) < 2 < self._periods - _MAX_MISSES:
            if self._usual and self._usual[-1].activity.fingerprint != period.activity.fingerprint:
                self._suspect_contents(is_surprising)
            self._usual.append(period)

    def _suspect_contents(self, is_surprising: bool) -> None:
        """Batches of one shape have made different work, so what is in them may matter."""
        for feed in self.feeds if self._periods > 2 and not is_surprising else ():
            if not feed.survey.varies:
                feed.survey.measure_all_contents()

    def _check_forecasts(self) -> None:
        """A condition that was due may lie behind another one, which must then turn again."""
        for track, sightings in self._awaited.items():
            track.schedule.is_due = False
            if track.schedule.sightings == sightings:
                track.misses += 1
                if not track.was_tested_since(self._mark.position):
                    track.is_unreached = True
                    self._want_periodic_turns_again()
        self._awaited.clear()

    def _check_for_a_rise(self, period: _Period) -> None:
        """If a turn leaves more on the card, as thawed layers do, all else must fit beside that."""
        usual = self._usual[-1] if self._usual else None
        if usual is None or self._since_turn > 2 or period.blocks <= max(usual.blocks, 0):
            return
        rise = sum(period.growth) - max(sum(usual.growth), 0)
        if rise > _NOTABLE_RISE * self._run.gpu.profile.total_memory:
            self._has_risen, self._since_turn = True, 0
            self._quiet = min(self._quiet, sightings_to_settle(self._irregularities) - 1)
            self._want_periodic_turns_again()
            for feed in self.feeds:
                feed.replay_again()

    def _want_periodic_turns_again(self) -> None:
        for schedule in self.tracks:
            if schedule.condition.is_periodic:
                schedule.want_again()

    # Whether to skip.

    @property
    def _period(self) -> _Period:
        """A typical one. The work of the first may include setting up."""
        return sorted(self._usual, key=lambda each: each.work)[(len(self._usual) - 1) // 2]

    @property
    def _is_out_of_patience(self) -> bool:
        scale = self._run.coverage.look_ahead_seconds / LOOK_AHEAD_SECONDS
        return self._work > _PATIENCE * scale and self._periods > _PATIENT_PERIODS * scale

    def _is_worth_skipping(self, periods: int) -> bool:
        trains = self._run.steps.has_optimizer or self._run.steps.count
        least = _WORTH_SKIPPING if trains else _WORTH_SKIPPING_WITHOUT_TRAINING
        work = self._period.work if self._usual else _PATIENCE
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

    def _is_steady(self) -> bool:
        run, usual = self._run, list(self._usual)[-2:]
        if len(usual) < 2 or not self.state.is_known:
            return False
        if (usual[0].models, usual[0].iterations) != (usual[1].models, usual[1].iterations):
            return False  # as in a loop over layers, or over the jobs of a sweep
        if any(feed.position <= feed.replays_until for feed in self.feeds):
            return False
        if self._is_out_of_patience or run.has_gap("irregular", self.line):
            if self._quiet < sightings_to_settle(self._irregularities):
                run.note_gap("growth" if self._has_risen else "irregular", self.line)
            return True
        # The first steps run whole, since they are the ones that are timed.
        steps = max(run.stage_steps, self._mark.steps - self._first.steps)
        if steps < run.first_steps and (self._is_part_of_a_step or self._trains(self._mark)):
            return False
        if self._quiet < sightings_to_settle(self._irregularities):
            return False
        if self._branches.await_chance and self._periods < _PATIENT_PERIODS:
            return False
        return self._layout_repeats()

    def _layout_repeats(self) -> bool:
        """On a nearly full card, a later period may fail for the way that blocks have moved."""
        gpu = self._run.gpu
        reserved = max(map(gpu.peak_reserved, range(gpu.device_count)))
        is_steady = not (self._usual[-1].blocks or any(f.survey.varies for f in self.feeds))
        if reserved < _NEARLY_FULL * gpu.profile.total_memory or not is_steady:
            return True
        self._layouts.append(gpu.allocator_state())
        return len(set(self._layouts)) < len(self._layouts) or len(self._layouts) > _MAX_LAYOUTS

    # Skipping.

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
        tracks = [track for track in self.tracks.values() if track.misses < _MAX_MISSES]
        if self._is_out_of_patience and self._periods > 2 * _PATIENT_PERIODS:
            tracks = [track for track in tracks if not self._gives_up_on(track.schedule)]
        found: dict[Track, int] = {}
        for track in sorted(tracks, key=lambda each: each.schedule.condition.is_periodic):
            turn = track.forecast(self.position, self._period.iterations, horizon + 1)
            if turn is not None:
                found[track] = horizon = turn
        due = [track for track, turn in found.items() if turn == horizon]
        return (horizon if found else None), due

    def _await(self, tracks: Iterable[Track]) -> None:
        self._awaited = {track: track.schedule.sightings for track in tracks}
        for track in self._awaited:
            track.schedule.is_due = True

    def _gives_up_on(self, schedule: Schedule) -> bool:
        """Each of its turns has brought something new."""
        if is_restless := schedule.sightings > _PATIENT_PERIODS // 2 and schedule.is_owed:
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
        if is_forward and period.blocks > 0 and run.steps.has_optimizer:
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
