"""What a loop's iterations show: whether they only repeat, or still bring something new.

The unit is the period: one iteration, or with gradient accumulation those of one step.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import NamedTuple

from torchkeel.plan.inside.look_ahead.branches import Branches
from torchkeel.plan.inside.look_ahead.feeds import Batches, Feed, Items
from torchkeel.plan.inside.look_ahead.pace import Pace
from torchkeel.plan.inside.look_ahead.run import Run
from torchkeel.plan.inside.look_ahead.schedules import Outcome, Schedule, Track, sightings_to_settle
from torchkeel.plan.inside.look_ahead.survey import Shape
from torchkeel.plan.request import LOOK_AHEAD_SECONDS
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.activity import Activity

# Work is counted in kernels, so that a plan does the same on every machine.
_WORK_OF_AN_ITERATION = 500  # besides its kernels: it may load data
PATIENCE, PATIENT_PERIODS = 300_000, 40  # a loop that won't settle gets both
MAX_MISSES = 3
_NEARLY_FULL, _MAX_LAYOUTS = 0.8, 12
_NOTABLE_RISE = 1 / 4096  # of the card's memory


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


class Repetition:
    def __init__(self, run: Run, branches: Branches, line: Frame, items: Items | None) -> None:
        """`items` are those of a `for` loop."""
        self.line = line
        self.position = -1  # it is found in its first iteration, and counts those that follow
        self.tracks: dict[Schedule, Track] = {}
        self.outcomes: list[tuple[Schedule, Outcome]] = []  # of the running iteration
        self.models: set[Hashable] = set()  # called in the running period
        self.fetches: Counter[Batches] = Counter()  # likewise
        self.wraps: set[Batches] = set()  # the DataLoaders that its own iterator reads
        self._run, self._branches, self._items = run, branches, items
        self._pace = Pace(run)
        self._first = self._mark = self._now()
        self._news = run.surprises + run.first_tests  # at the start of the running iteration
        self._usual: deque[_Period] = deque(maxlen=5)
        self._shapes: deque[tuple[int, Shape]] = deque(maxlen=3)
        self._turned: set[Schedule] = set()
        self._awaited: dict[Track, int] = {}  # the sightings of each, when we forecast its turn
        self._loaders: Counter[Batches] = Counter()  # the fetches that each period makes
        self._earlier_fetches: Counter[Batches] = Counter()
        self._periods = self._work = 0  # that have really run
        self._irregularities = self._quiet = 0  # periods with a surprise, and those since the last
        self._since_turn = 0
        self._has_risen = self._has_fallen = False
        earlier, now = run.step_of_loop.get(line, -2), run.steps.count
        self._is_part_of_a_step = run.stage_steps > 0 and earlier >= now - 1  # as a rollout is
        run.step_of_loop[line] = now

    @property
    def feeds(self) -> list[Feed]:
        own: list[Feed] = [self._items] if self._items and not self.wraps else []
        return [*self._loaders, *own]

    @property
    def has_data(self) -> bool:
        return bool(self.wraps or (self._items and self._items.has_data))

    @property
    def _period(self) -> _Period:
        """A typical one. The work of the first may include setting up."""
        return sorted(self._usual, key=lambda each: each.work)[(len(self._usual) - 1) // 2]

    @property
    def _is_out_of_patience(self) -> bool:
        scale = self._run.coverage.look_ahead_seconds / LOOK_AHEAD_SECONDS
        return self._work > PATIENCE * scale and self._periods > PATIENT_PERIODS * scale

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
        activity = now.activity.since(mark.activity)
        period = _Period(
            now.position - mark.position,
            now.steps - mark.steps,
            activity,
            tuple(b - a for a, b in zip(mark.allocated, now.allocated, strict=True)),
            now.blocks - mark.blocks,
            frozenset(self.models),
            activity.kernels + (now.all_iterations - mark.all_iterations) * _WORK_OF_AN_ITERATION,
        )
        self._loaders = self.fetches & self._earlier_fetches
        self._earlier_fetches, self.fetches, self.models = self.fetches, Counter(), set()
        self._has_fallen = sum(period.growth) < 0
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
        is_always_eventful = len(self._usual) < 2 and self._periods > self._run.first_steps
        if not (has_turned or is_replay) or is_always_eventful:
            if self._usual and self._usual[-1].activity.fingerprint != period.activity.fingerprint:
                self._suspect_contents(is_surprising)
            self._usual.append(period)

    def _suspect_contents(self, is_surprising: bool) -> None:
        """Batches of one shape have made different work, so what is in them may matter."""
        for feed in self.feeds if self._periods > 2 and not is_surprising else ():
            if not feed.survey.varies:
                feed.survey.measure_all_contents()

    def _await(self, tracks: Iterable[Track]) -> None:
        self._awaited = {track: track.schedule.sightings for track in tracks}
        for track in self._awaited:
            track.schedule.is_due = True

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

    def _is_steady(self) -> bool:
        run, usual = self._run, list(self._usual)[-2:]
        if len(usual) < 2:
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
        if self._branches.await_chance and self._periods < PATIENT_PERIODS:
            return False
        return self._layout_repeats()

    def _layout_repeats(self) -> bool:
        """On a nearly full card, a later period may fail for the way that blocks have moved."""
        gpu = self._run.gpu
        reserved = max(map(gpu.peak_reserved, range(gpu.device_count)))
        is_steady = not (self._usual[-1].blocks or any(f.survey.varies for f in self.feeds))
        if reserved < _NEARLY_FULL * gpu.profile.total_memory or not is_steady:
            return True
        layouts = self._run.stages[-1].layouts[self.line]
        layouts.append(gpu.allocator_state())
        return len(set(layouts)) < len(layouts) or len(layouts) > _MAX_LAYOUTS
