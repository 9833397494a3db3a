"""What each task costs the host and the card. native/gpu_core/timeline.cpp says when it runs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torchkeel.gpu_core import native
from torchkeel.timing.card import Card
from torchkeel.timing.kernels import MICROSECOND, device_seconds, host_seconds
from torchkeel.timing.work import (
    Arithmetic,
    Attention,
    Convolution,
    Entry,
    Exchange,
    Order,
    Product,
    Sweep,
    Task,
    Transfer,
)

Kind = Literal["products", "convolutions", "attention", "memory_bound", "copies", "communication"]

_KINDS: dict[type, Kind] = {
    Product: "products",
    Arithmetic: "products",
    Convolution: "convolutions",
    Attention: "attention",
    Sweep: "memory_bound",
    Transfer: "copies",
    Exchange: "communication",
}
_QUEUE_LENGTH = 1024  # the launches that the driver lets the host be ahead by
_WAKE_UP = 8 * MICROSECOND  # from the end of a kernel until the waiting host goes on
# `Entry::Kind`, in native/gpu_core/timeline.h
_ACTIONS = (
    "task",
    "record",
    "stream_wait",
    "wait_for_device",
    "wait_for_stream",
    "wait_for_marker",
)
_Fields = tuple[int, int, int, int, float, float, bool, bool]  # of that `Entry`


class Price(NamedTuple):
    host: float
    device: float
    kind: Kind
    holds_host: bool  # a copy of pageable memory returns only when it is done


class Prices(dict[Task, Price]):
    def __init__(self, card: Card) -> None:
        self.card = card

    def __missing__(self, task: Task) -> Price:
        seconds = sum(device_seconds(self.card, work) for work in task.work)
        main = task.work[0] if task.work else Sweep(0)
        kind = "attention" if getattr(main, "is_attention", False) else _KINDS[type(main)]
        holds_host = isinstance(main, Transfer) and main.route == "pageable" and main.nbytes > 65536
        host = task.python_seconds + host_seconds(self.card, task)
        price = self[task] = Price(host * task.times, seconds * task.times, kind, holds_host)
        return price


class Span(NamedTuple):
    task: Task
    kind: Kind
    called: float
    launched: float
    start: float
    end: float


class Pace(NamedTuple):
    """Factors on the model's times, with which to ask how far off it could be."""

    host: float = 1
    kernels: float = 1
    convolutions: float = 1
    guesses: float = 1
    links: float = 1


class Timeline:
    """Times are seconds since the first call. Equal entries are priced once, and share a number."""

    def __init__(self, prices: Prices, pace: Pace | None = None) -> None:
        self.native = native.Timeline(_QUEUE_LENGTH)
        self.entries: dict[int, Entry] = {}  # by number
        self.spans: list[Span] | None = None  # kept once this is a list
        self._prices, self._pace = prices, pace or Pace()
        self._numbers: dict[Entry, int] = {}

    @property
    def host(self) -> float:
        return self.native.host

    @property
    def end(self) -> float:
        """When all that has been asked for so far is done."""
        return self.native.end

    def number(self, entry: Entry) -> int:
        if entry not in self._numbers:
            fields = self._task(entry) if isinstance(entry, Task) else _order(entry)
            number = self.native.add(*fields)
            self.entries[number], self._numbers[entry] = entry, number
        return self._numbers[entry]

    def extend(self, entries: Sequence[Entry]) -> None:
        # A record holds each entry once, and hashing one takes far longer than running it.
        distinct = {id(entry): entry for entry in entries}
        numbers = {key: self.number(entry) for key, entry in distinct.items()}
        times = self.native.run([numbers[id(entry)] for entry in entries], self.spans is not None)
        if self.spans is not None:
            kinds = {k: self._prices[e].kind for k, e in distinct.items() if isinstance(e, Task)}
            self.spans += [
                Span(entry, kinds[id(entry)], *when)
                for entry, when in zip(entries, times, strict=True)
                if isinstance(entry, Task)
            ]

    def _task(self, task: Task) -> _Fields:
        (calling, running, kind, holds_host), pace = self._prices[task], self._pace
        uses_cores = kind not in ("copies", "communication")
        of_kernels = pace.convolutions if kind == "convolutions" else pace.kernels
        running *= pace.guesses if task.is_guess else of_kernels if uses_cores else pace.links
        return 0, task.device, task.stream, 0, calling * pace.host, running, uses_cores, holds_host


def _order(order: Order) -> _Fields:
    kind = _ACTIONS.index(order.action)
    return kind, order.device, order.stream, order.marker, _WAKE_UP, 0, False, False
