"""Everything that the card does, as typed events, and the stream that delivers them.

Tensors in an event are alive only while it is being delivered. A subscriber must not keep them.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from torchkeel.gpu_core import native
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.seam import is_on_card

if TYPE_CHECKING:
    from torch import Tensor

    from torchkeel.timing.work import Task, Work
    from torchkeel.virtual_gpu.operators import Call


@dataclass(slots=True)
class Event:
    device: int
    stream: int = field(default=-1, kw_only=True)
    """Filled in with the device's current stream, unless it is given."""
    task: Task | None = field(default=None, kw_only=True)
    """Its work, as the clock described it when it was issued."""


@dataclass(slots=True)
class OperatorCall(Event):
    """An operator that launches kernels. Views and bare allocations are not events."""

    call: Call
    results: Any
    """Its new tensors, already allocated. The arguments that it writes are `call.targets`."""
    has_values: bool = False
    """Whether its results were computed already, since their shapes depend on data."""


@dataclass(slots=True)
class Copy(OperatorCall):
    """`copy_`, with at least one side on a card. A blocking one is followed by a HostWait."""

    @property
    def source(self) -> Tensor:
        return self.call["src"]  # type: ignore[no-any-return]

    @property
    def target(self) -> Tensor:
        return self.call["self"]  # type: ignore[no-any-return]

    @property
    def direction(self) -> Literal["to_device", "to_host", "within_device", "between_devices"]:
        if is_on_card(self.source) != is_on_card(self.target):
            return "to_device" if is_on_card(self.target) else "to_host"
        return "within_device" if self.source.device == self.target.device else "between_devices"

    @property
    def pinned(self) -> bool:
        """Whether its side on the host, if it has one, is in pinned memory."""
        return any(side.is_cpu and side.is_pinned() for side in (self.source, self.target))


@dataclass(slots=True)
class Launch(Event):
    """Work that is not an operator, on buffers that its caller allocated."""

    name: str
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    """All that it may write. These become unknown, unless there is a `compute`."""
    compute: Callable[[Launch], object] | None = field(default=None, kw_only=True)
    """Settles the values of `writes`. It must hold no tensor, and take them from its argument,
    since a CUDA graph keeps it and calls it again at each replay."""


@dataclass(slots=True)
class KernelLaunch(Launch):
    grid: tuple[int, ...] = ()
    bytes_moved: int | None = None
    flops: int | None = None
    flops_are_a_bound: bool = False
    work: tuple[Work, ...] | None = None
    """Its kernels, if the caller knows them. Otherwise they are guessed from the rest."""


@dataclass(slots=True)
class Collective(Launch):
    ranks: tuple[int, ...] = ()
    """The global ranks that take part."""
    nbytes: int = 0
    """The size of this rank's input or of its output, whichever is larger."""
    is_async: bool = False
    """If so, it runs on its group's own stream, and waiting for it is a StreamWait."""


@dataclass(slots=True)
class Record(Event):
    """The stream records a CUDA event."""

    marker: int
    """The CUDA event, as `torch.Event.event_id` gives it."""


@dataclass(slots=True)
class StreamWait(Event):
    """The stream waits for the latest Record of a CUDA event."""

    marker: int


@dataclass(slots=True)
class HostWait(Event):
    """The host waits for the whole device, for the stream, or for a CUDA event."""

    waits_for: Literal["device", "stream", "marker"]
    marker: int = 0


@dataclass(slots=True)
class GraphReplay(Event):
    """A CUDA graph is launched. Its events run next, and are not issued again."""

    events: Sequence[Event]


Subscriber = Callable[[Event], object]
Capture = Callable[[Event], bool]  # it says whether it took the event

_RECORD, _STREAM_WAIT = 1, 2  # the kinds of `Ordering`, in bridge/device.cpp
_HOST_WAITS: dict[int, Any] = {3: "device", 4: "stream", 5: "marker"}


class EventStream:
    """The host issues an event, and then the card runs it.

    Capture into a CUDA graph separates the two: a captured event is issued once, and runs at each
    replay. So memory follows the issue, and values follow the run.

    An operator call that the memo repeats makes no event (see bridge/memo.cpp). So the memo is
    off while anything but the card's own stages needs to see them all.
    """

    def __init__(self) -> None:
        self._stages: dict[object, tuple[Subscriber | None, Subscriber | None]] = {}
        self._captures: list[Capture] = []
        self._ordering = (ctypes.c_int64 * 3)()
        self._flushing = threading.RLock()

    def set_stage(
        self, name: object, on_issue: Subscriber | None = None, on_run: Subscriber | None = None
    ) -> None:
        """Add, replace or drop a part of the card. It may leave effects only in the core."""
        stages = {**self._stages, name: (on_issue, on_run)}  # a copy: events may be under way
        self._stages = {name: stage for name, stage in stages.items() if any(stage)}

    @contextlib.contextmanager
    def watching(self, observer: Subscriber, *, as_run: bool = False) -> Iterator[None]:
        """Show `observer` every event, as it is issued or run. Operators are slow meanwhile."""
        native.pause_memo()
        self.set_stage(name := object(), *((None, observer) if as_run else (observer, None)))
        try:
            yield
        finally:
            self.set_stage(name)
            native.resume_memo()

    def begin_capture(self, capture: Capture) -> None:
        native.pause_memo()
        self._captures.append(capture)

    def end_capture(self, capture: Capture) -> None:
        self._captures.remove(capture)
        native.resume_memo()

    def emit(self, event: Event) -> None:
        self.flush()
        if event.stream < 0:
            event.stream = bridge.current_stream(event.device)
        self._issue(event)

    def flush(self) -> None:
        """Deliver the records and waits that the bridge has queued.

        C++ makes them under locks of its own, where calling Python could deadlock.
        """
        if not bridge.has_orderings():
            return
        with self._flushing:
            while kind := bridge.take_ordering(self._ordering):
                device, stream, marker = self._ordering
                if kind == _RECORD:
                    self._issue(Record(device, marker, stream=stream))
                elif kind == _STREAM_WAIT:
                    self._issue(StreamWait(device, marker, stream=stream))
                else:
                    self._issue(HostWait(device, _HOST_WAITS[kind], marker, stream=stream))

    def run(self, event: Event) -> None:
        for _, on_run in self._stages.values():
            if on_run:
                on_run(event)
        if isinstance(event, GraphReplay):
            for captured in event.events:
                self.run(captured)

    def _issue(self, event: Event) -> None:
        if not (isinstance(event, OperatorCall) and event.call.operator.has_pure_rules):
            native.mark_unrepeatable()
        for on_issue, _ in self._stages.values():
            if on_issue:
                on_issue(event)
        if not (self._captures and any(capture(event) for capture in self._captures)):
            self.run(event)
