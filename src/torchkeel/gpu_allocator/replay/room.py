"""Whether a trace would fit in other room, or under other settings.

Verdicts, searches and `torchkeel replay` all ask here. The answer comes from playing the trace, so
it counts fragmentation, and the cache that the allocator would give up on a smaller card.
"""

from __future__ import annotations

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence

from torchkeel.gpu_allocator.allocator import Backend, TieBreak
from torchkeel.gpu_allocator.replay.calibration import replay_as_recorded
from torchkeel.gpu_allocator.replay.player import Outcome, Player, Setup
from torchkeel.gpu_allocator.replay.script import Script, read_script
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_allocator.sizing import SMALL_SEGMENT, round_up
from torchkeel.snapshots.loading import collector_paused
from torchkeel.snapshots.model import Snapshot


@dataclasses.dataclass(frozen=True)
class Card:
    """The memory that a replay has."""

    capacity: int
    name: str | None = None  # of a device profile, whose capacity also has to hold the context
    backend: Backend | None = None
    inferred: bool = False  # from the snapshot
    exact: bool = True  # otherwise the real device had at least this much
    context: int = 0  # the part of the capacity that the allocator can't have


class Demand:
    """What a program asked of one device's allocator. Room is the bytes that it may reserve."""

    def __init__(self, snapshot: Snapshot, device: int) -> None:
        with collector_paused():
            self.script = read_script(snapshot, device)
        self.recorded = replay_as_recorded(self.script)

    def fits(self, room: int, *, expandable: bool | None = None) -> bool:
        """`expandable` switches expandable segments on or off; by default they are as recorded."""
        return not self.play(self._settings(expandable), Card(max(room, 1))).failure

    def least_room(self, *, expandable: bool | None = None) -> int:
        """All that the trace needs, to 2 MiB. It fits in the answer, and not in 2 MiB less.

        A memory fraction is left out, since it would only hold back part of any room.
        """
        settings = dataclasses.replace(self._settings(expandable), memory_fraction=1.0)
        unbounded = self.play(settings)
        least = round_up(unbounded.peak_allocated, SMALL_SEGMENT)
        rooms = range(max(least, SMALL_SEGMENT), unbounded.peak_reserved, SMALL_SEGMENT)
        first = bisect_left(
            rooms, True, key=lambda room: not self.play(settings, Card(room)).failure
        )
        return rooms[first] if first < len(rooms) else unbounded.peak_reserved

    def play(
        self,
        settings: Settings | None = None,
        card: Card | None = None,
        sizes: Sequence[int] | None = None,
    ) -> Outcome:
        """`sizes` replace those of the trace's allocations, in their order."""
        script = self.script
        setup = _setup(script, self.recorded.setup, settings or script.settings, card)
        return Player(script, setup, sizes).play()

    def _settings(self, expandable: bool | None) -> Settings:
        if expandable is None:
            return self.script.settings
        return dataclasses.replace(self.script.settings, expandable_segments=expandable)


def _setup(script: Script, recorded: Setup, settings: Settings, card: Card | None) -> Setup:
    backend = (card and card.backend) or script.backend
    # An inferred capacity is what was left of the device, after any fraction.
    total = card.capacity if card and not card.inferred else None
    room = total * settings.memory_fraction if total else card and card.capacity
    crowded = bool(room and sum(held.size for held in script.start.held) > room)
    same_layout = _layout(settings, backend) == _layout(script.settings, script.backend)
    return Setup(
        settings=settings,
        backend=backend,
        tie_break=TieBreak.ADDRESS if backend == "xpu" != recorded.backend else recorded.tie_break,
        ages=recorded.ages,
        capacity=max(card.capacity - card.context, 1) if card else None,
        total=total,
        repack=not script.start.is_empty and (crowded or not same_layout),
    )


def _layout(settings: Settings, backend: Backend) -> Settings:
    """Only the settings that shape segments while there is room."""
    if backend == "xpu":
        return settings.for_xpu()
    return dataclasses.replace(
        settings, garbage_collection_threshold=0, memory_fraction=1, throw_on_cudamalloc_oom=False
    )
