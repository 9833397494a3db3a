"""Replays every device of a snapshot."""

import dataclasses
import itertools
from collections.abc import Callable

from torchkeel.base.errors import InputError
from torchkeel.gpu_allocator.replay.player import Player
from torchkeel.gpu_allocator.replay.room import Card, Demand
from torchkeel.gpu_allocator.replay.tuning import MAX_TRIALS, Trial, Tuning, tune
from torchkeel.gpu_allocator.replay.what_if import (
    DeviceReplay,
    as_recorded,
    what_if,
    with_fair_comparison,
)
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_allocator.snapshots import segments_of
from torchkeel.snapshots.fields import WORD
from torchkeel.snapshots.loading import collector_paused
from torchkeel.snapshots.model import Event, Recording, Snapshot
from torchkeel.snapshots.parsing import from_dict


@dataclasses.dataclass(frozen=True)
class Replay:
    source: Snapshot
    result: Trial  # under the settings that were asked for, or the best
    tuning: Tuning | None

    @collector_paused()
    def snapshot(self) -> Snapshot:
        """What the replayed program would have recorded."""
        devices = self.result.devices
        traces: list[list[Event]] = [[] for _ in range(devices[-1].script.device + 1)]
        segments = []
        for replay in devices:
            player = Player(replay.script, replay.outcome.setup)
            traces[replay.script.device] = player.record()
            segments += segments_of(player.allocator)
        ends = [each["address"] + each["total_size"] for each in segments]
        ends += [event.address + event.size for trace in traces for event in trace]
        if max(ends, default=0) > WORD:
            raise InputError("the snapshot is malformed: its blocks don't fit in 64-bit addresses")
        card, outcome = devices[0].card, devices[0].outcome
        setup = outcome.setup
        recorded = self.source.recording or Recording(setup.backend)
        return Snapshot(
            segments=from_dict(segments).segments,
            traces=traces,
            settings=setup.settings.as_snapshot(),
            annotations=self.source.annotations,
            recording=Recording(
                device_type=setup.backend,
                device_name=card.name if card else None,
                rank=recorded.rank,
                limit_bytes=outcome.limit or (card.capacity if card and card.exact else None),
                dropped_events=recorded.dropped_events,
                world_size=recorded.world_size,
            ),
            source=f"replay of {self.source.source}",
        )


@collector_paused()
def replay(
    snapshot: Snapshot,
    settings: Settings | None = None,
    card: Card | None = None,
    *,
    tuned: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Replay:
    """`settings` replace the recorded ones. `progress` hears of each trial of a tuning."""
    demands = [Demand(snapshot, device) for device in snapshot.devices()]
    demands = [each for each in demands if each.script.allocations or each.script.squeezes]
    if not demands:
        raise InputError(
            f"{snapshot.source or 'the snapshot'} has no trace of allocations to replay; call "
            "torch.cuda.memory._record_memory_history() before them, or use `torchkeel report`"
        )
    trials = itertools.count()

    def run(settings: Settings) -> list[DeviceReplay]:
        if tuned:
            progress(next(trials), MAX_TRIALS)
        return [
            as_recorded(each)
            if card is None and settings == each.script.settings
            else what_if(each, settings, card)
            for each in demands
        ]

    settings = settings or demands[0].script.settings
    if tuned:
        tuning = tune(settings, run)
        return Replay(snapshot, tuning.best, tuning)
    return Replay(snapshot, Trial(settings, list(map(with_fair_comparison, run(settings)))), None)
