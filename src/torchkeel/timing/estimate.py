"""Turns the record of a program's calls into the time of its steady step, or of its whole run."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchkeel.timing.card import MEASURED, Card
from torchkeel.timing.timeline import Pace, Prices, Span, Timeline
from torchkeel.timing.work import Entry, Exchange, Task

# The ends of the range. Hosts differ by far more than cards do.
_FAST = Pace(host=0.55, kernels=0.87, convolutions=0.65, guesses=0.7, links=0.8)
_SLOW = Pace(host=1.6, kernels=1.2, convolutions=1.5, guesses=2.5, links=1.6)
_NOTABLE_SHARE = 0.2  # of the time: a doubt about less than this doesn't make the whole rough
_SHARDING_SECONDS = 1e-3  # with a collective this often, a sharding library's hooks may dominate


class Generation(NamedTuple):
    """One call that generates tokens. They are counted for one sequence."""

    sequences: int
    prompt_tokens: int | None  # None if the prompt is no text
    new_tokens: int
    first_token_seconds: float
    seconds: float

    @property
    def tokens_per_second(self) -> float | None:
        """Of all sequences together, after the first token."""
        tokens = self.sequences * (self.new_tokens - 1)
        return tokens / (self.seconds - self.first_token_seconds) if tokens else None


@dataclass
class Record:
    """One process's calls. A long run has only its beginning here, but all of it in `seconds`."""

    entries: list[Entry] = field(default_factory=list)
    step_ends: list[int] = field(default_factory=list)  # the number of entries after each step
    seconds: float = 0
    generation: Generation | None = None

    def step(self, number: int) -> list[Entry]:
        return self.entries[self.step_ends[number - 2] : self.step_ends[number - 1]]


class Split(NamedTuple):
    """Seconds, which add up to the whole. Copies and communication count where no kernel runs."""

    products: float = 0
    convolutions: float = 0
    attention: float = 0
    memory_bound: float = 0
    copies: float = 0
    communication: float = 0
    waiting: float = 0  # for the host, or for the process's other cards


class Doubt(NamedTuple):
    code: str
    text: str


@dataclass(frozen=True)
class Timing:
    """Predicted seconds. They are for one steady step, or the whole run if it has no such step."""

    step_seconds: float | None
    total_seconds: float  # of all that was planned, from the first use of the card
    low_seconds: float
    high_seconds: float
    split: Split
    forward_flops: int  # of products, convolutions and attention, outside the backward pass
    doubts: tuple[Doubt, ...]  # why it is rough
    is_borrowed: bool  # the card's efficiencies are those of another of its architecture
    record: Record = field(repr=False, compare=False)

    @property
    def seconds(self) -> float:
        return self.total_seconds if self.step_seconds is None else self.step_seconds

    @property
    def generation(self) -> Generation | None:
        """The longest call of `generate` that the plan ran."""
        return self.record.generation

    @property
    def is_rough(self) -> bool:
        return bool(self.doubts)


def estimate(record: Record, card: Card, device: int, is_ordinary: Callable[[int], bool]) -> Timing:
    prices = Prices(card)
    step = _typical_step(record, prices, is_ordinary)
    entries = step or record.entries
    seconds, spans = play(entries, prices, repeats=bool(step))
    low, high = (play(entries, prices, pace, repeats=bool(step))[0] for pace in (_FAST, _SLOW))
    own = [span for span in spans if span.task.device == device]
    split = _split(own, seconds)
    scale = 1 if step or not seconds else record.seconds / seconds
    forward = (span.task for span in own if not span.task.is_backward)
    flops = sum(getattr(work, "flops", 0) * task.times for task in forward for work in task.work)
    return Timing(
        step_seconds=seconds if step else None,
        total_seconds=record.seconds,
        low_seconds=low * scale,
        high_seconds=high * scale,
        split=Split(*(part * scale for part in split)),
        forward_flops=int(flops * scale),
        doubts=tuple(_doubts(card, own, split, has_other_cards=len(own) < len(spans))),
        is_borrowed=card.profile.name not in MEASURED,
        record=record,
    )


def play(
    entries: Sequence[Entry], prices: Prices, pace: Pace | None = None, *, repeats: bool = False
) -> tuple[float, list[Span]]:
    """How long the calls take. If they repeat, the host is as far ahead as one round leaves it."""
    timeline = Timeline(prices, pace)
    if repeats:
        timeline.extend(entries)
    start, timeline.spans = timeline.end, []
    timeline.extend(entries)
    return timeline.end - start, timeline.spans


def _typical_step(
    record: Record, prices: Prices, is_ordinary: Callable[[int], bool]
) -> list[Entry]:
    """The median one, since a step may also compile, capture a graph or write a log."""

    tasks = {id(each): each for each in record.entries if isinstance(each, Task)}
    efforts = {key: sum(prices[task][:2]) for key, task in tasks.items()}

    def effort(step: list[Entry]) -> float:
        return sum(map(efforts.get, map(id, step), itertools.repeat(0.0)))

    later = range(2, len(record.step_ends) + 1)  # the first also sets the model up
    steps = sorted(map(record.step, list(filter(is_ordinary, later)) or later), key=effort)
    return steps[(len(steps) - 1) // 2] if steps else []


def _split(spans: list[Span], seconds: float) -> Split:
    """Where several things run at once, the time goes to the one that `Split` lists first."""
    edges = [(s.start, s.kind, 1) for s in spans] + [(s.end, s.kind, -1) for s in spans]
    running, parts = dict.fromkeys(Split._fields[:-1], 0), dict.fromkeys(Split._fields[:-1], 0.0)
    for (time, kind, change), (until, *_) in itertools.pairwise(sorted(edges)):
        running[kind] += change
        if first := next((name for name, count in running.items() if count > 0), None):
            parts[first] += until - time
    busy = sum(parts.values())
    shrink = min(1, seconds / busy) if busy else 1  # one round may reach into the next
    return Split(*(part * shrink for part in parts.values()), max(0, seconds - busy))  # type: ignore[call-arg]


def _doubts(card: Card, spans: list[Span], split: Split, has_other_cards: bool) -> Iterator[Doubt]:
    notable = _NOTABLE_SHARE * sum(split)
    guessed = [span for span in spans if span.task.is_guess]
    if sum(span.end - span.start for span in guessed) > notable:
        name = max(guessed, key=lambda span: span.end - span.start).task.name
        yield Doubt("unknown_kernels", f"the work of kernels such as {name} is a guess")
    if split.convolutions > notable:
        yield Doubt("convolutions", "cuDNN's speed varies with the kernel that it picks")
    if split.waiting > notable and not has_other_cards:
        yield Doubt("host_bound", "the card waits for the host, and hosts differ in speed")
    collectives = sum(span.kind == "communication" for span in spans)
    is_python_timed = any(span.task.python_seconds for span in spans)
    if collectives * _SHARDING_SECONDS > sum(split) and not is_python_timed:
        yield Doubt("many_collectives", "the Python code around its many collectives isn't timed")
    if split.communication > notable:
        exchanges = (w for span in spans for w in span.task.work if isinstance(w, Exchange))
        if any(each.nodes > 1 for each in exchanges) and not card.profile.network_gb_per_second:
            yield Doubt(
                "network", "the network between nodes is assumed to give each card 200 Gb/s"
            )
        elif not card.nvlink_bandwidth:
            yield Doubt("pcie", "the cards talk over PCIe, whose speed depends on the machine")
    if card.profile.is_integrated:
        yield Doubt("integrated", "no device that shares the host's memory was measured")
