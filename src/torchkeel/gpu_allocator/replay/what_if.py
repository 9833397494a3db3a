"""Replays one device under other conditions, and says how far the answer can be trusted."""

import dataclasses
from collections.abc import Iterator
from enum import Enum

from torchkeel.base.sizes import format_size
from torchkeel.gpu_allocator.replay.player import Outcome, Player
from torchkeel.gpu_allocator.replay.room import Card, Demand
from torchkeel.gpu_allocator.replay.script import Script
from torchkeel.gpu_allocator.settings import Settings

# An allowance, not a measurement: the context and the libraries' kernels are outside any trace.
CONTEXT_ALLOWANCE = 1 << 30
_NEGLIGIBLE = 0.01


class Verdict(Enum):
    """From the best to the worst."""

    NO_LIMIT = "no_limit"  # no capacity was given, and the trace shows none
    FITS = "fits"
    CANNOT_TELL = "cannot_tell"
    DOES_NOT_FIT = "does_not_fit"


@dataclasses.dataclass(frozen=True)
class DeviceReplay:
    script: Script
    recorded: Outcome  # with the recorded settings
    outcome: Outcome  # as asked
    card: Card | None
    verdict: Verdict
    doubt: str | None = None  # why the verdict is CANNOT_TELL
    # The recorded settings from the same repacked start, which is the fair comparison.
    repacked: Outcome | None = None

    @property
    def is_what_if(self) -> bool:
        return self.outcome is not self.recorded

    def notes(self) -> list[str]:
        """What the trace can't tell."""
        return [*_notes_on_trace(self), *(_notes_on_what_if(self) if self.is_what_if else ())]


def as_recorded(demand: Demand) -> DeviceReplay:
    script, recorded = demand.script, demand.recorded
    card = _recorded_card(script)
    # A plan can be let run past its card's memory.
    overran = card and card.exact and recorded.peak_reserved > card.capacity
    if script.fatal or recorded.failure or overran:
        verdict = Verdict.DOES_NOT_FIT
    else:
        verdict = Verdict.FITS if card else Verdict.NO_LIMIT
    return DeviceReplay(script, recorded, recorded, card, verdict)


def what_if(demand: Demand, settings: Settings, card: Card | None) -> DeviceReplay:
    card = card or _recorded_card(demand.script)
    outcome = demand.play(settings, card)
    doubt = _doubt(demand, outcome, card)
    if doubt:
        verdict = Verdict.CANNOT_TELL
    elif outcome.failure:
        verdict = Verdict.DOES_NOT_FIT
    else:
        verdict = Verdict.FITS if card else Verdict.NO_LIMIT
    return DeviceReplay(demand.script, demand.recorded, outcome, card, verdict, doubt)


def with_fair_comparison(replay: DeviceReplay) -> DeviceReplay:
    """Repacking alone saves memory, which must not be credited to the settings."""
    script, setup = replay.script, replay.outcome.setup
    if not setup.repack or not script.on_gpu or setup.settings == script.settings:
        return replay
    repacked = Player(script, dataclasses.replace(setup, settings=script.settings)).play()
    return dataclasses.replace(replay, repacked=repacked)


def _recorded_card(script: Script) -> Card | None:
    """The memory that the recorded program had, if it ever ran full or torchkeel recorded it."""
    if not script.on_gpu:
        return None
    failures = [squeeze for squeeze in script.squeezes if squeeze.event.action == "oom"]
    if failures and failures[-1].spare is not None:
        capacity = max(failures[-1].reserved + failures[-1].spare, 1)
        # If it once held more, something else on the device has grown since.
        return Card(capacity, inferred=True, exact=capacity >= script.peak_reserved)
    if script.limit and not failures:
        return Card(script.limit, inferred=True)
    if script.squeezes:
        return Card(max(script.peak_reserved, 1), inferred=True, exact=False)
    return None


def _doubt(demand: Demand, outcome: Outcome, card: Card | None) -> str | None:
    script = demand.script
    if outcome.failure:
        if card and not card.exact and outcome.setup.settings != script.settings:
            return (
                f"it fails in {format_size(card.capacity)}, but the trace only shows that the "
                "program had at least that much; give --capacity or --device"
            )
        return None
    if script.fatal:
        return (
            "the request that ran out of memory succeeds, but the trace ends there, "
            "and the program may need more afterwards"
        )
    if card and card.name and outcome.peak_reserved > card.capacity - CONTEXT_ALLOWANCE:
        tighter = dataclasses.replace(card, context=CONTEXT_ALLOWANCE)
        if demand.play(outcome.setup.settings, tighter).failure:
            return (
                "it fits in the card's whole memory, but not if the driver's context and "
                f"libraries take {format_size(CONTEXT_ALLOWANCE)} of it"
            )
    return None


def _notes_on_trace(replay: DeviceReplay) -> Iterator[str]:
    script, recorded = replay.script, replay.recorded
    if not script.on_gpu:
        yield (
            "This was recorded on the CPU, so no address can match, and a GPU's kernels would "
            "allocate differently. `torchkeel plan` models those."
        )
    elif recorded.matched < script.allocations:
        yield (
            "The model strays from the recording, so its figures are approximate. The program may "
            "have changed its settings as it ran, or left events out of the trace."
        )
    if not script.start.is_empty:
        size = format_size(sum(held.size for held in script.start.held))
        held = f", with {size} reserved" if script.start.held else ""
        yield f"The trace starts mid-run{held}. An earlier peak can't be seen."
    if recorded.setup.ages:
        yield "The order in which earlier segments were created is inferred from the trace."
    if script.stopped_early:
        yield "The program went on after the trace's last event. A later peak can't be seen."
    if script.fatal and not recorded.failure:
        yield "The recording ended in an out-of-memory error, which the model doesn't reproduce."


def _notes_on_what_if(replay: DeviceReplay) -> Iterator[str]:
    script, card, setup = replay.script, replay.card, replay.outcome.setup
    inherited = sum(held.size for held in script.start.held)
    if setup.repack and inherited > _NEGLIGIBLE * script.peak_reserved:
        yield (
            "The blocks from before the trace are repacked, which is optimistic. "
            "Record from the start of the program for a firm answer."
        )
    caught = sum(s.event.action == "oom" and s is not script.fatal for s in script.squeezes)
    if caught:
        yield (
            f"The program caught {caught:,} out-of-memory error{'s' * (caught > 1)} and went on. "
            "With more room, it might have taken another path."
        )
    if card and not card.exact and not replay.outcome.failure:
        yield (
            "The recorded device ran full, so this replay gets only what the program surely had. "
            "Give --capacity or --device if you know better."
        )
    if card and card.name:
        yield "On another card, kernels and workspaces of other sizes may be chosen."
    settings = setup.settings
    if setup.backend == "xpu":
        if settings.for_xpu() != settings:
            yield "XPU's allocator heeds only expandable_segments and large_segment_size_mb."
    else:
        yield from settings.without_effect(has_limit=settings.memory_fraction < 1).values()
        if settings.memory_fraction < 1 and setup.total is None:
            yield "per_process_memory_fraction does nothing here without --capacity or --device."
