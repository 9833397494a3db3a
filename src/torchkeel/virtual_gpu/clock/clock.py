"""Keeps the card's time as events arrive, and a record of them for the verdict."""

import contextlib
import sys
from collections.abc import Iterator

from torch import Tensor

from torchkeel.gpu_core import native
from torchkeel.timing.card import Card
from torchkeel.timing.estimate import Generation, Record
from torchkeel.timing.timeline import Prices, Timeline
from torchkeel.timing.work import Entry, Order, Task
from torchkeel.virtual_gpu import _torch, events
from torchkeel.virtual_gpu.clock import tasks
from torchkeel.virtual_gpu.seam import card_module

MAX_ENTRIES = 500_000  # of the record. The clock itself goes on.

_HOST_WAITS = {
    "device": Order(0, 0, "wait_for_device"),
    "stream": Order(0, 0, "wait_for_stream"),
    "marker": Order(0, 0, "wait_for_marker"),
}


class Clock:
    def __init__(self, card: Card, stream: events.EventStream, cards_per_node: int) -> None:
        self._events, self._cards_per_node = stream, cards_per_node
        self._timeline = Timeline(Prices(card))
        self._step_ends: list[int] = []
        self._generation: Generation | None = None
        # Asynchronous all-reduces: by storage, the first and last address of each.
        self._reducing: dict[int, dict[int, int]] = {}
        native.set_timeline(self._timeline.native)
        self.forget()

    def seconds_between(self, first_marker: int, second_marker: int) -> float:
        self._events.flush()
        timeline = self._timeline.native
        return timeline.marker(second_marker) - timeline.marker(first_marker)

    def end_step(self, number: int) -> None:
        """A step that takes several optimizers ends again with each."""
        self._events.flush()
        if native.timed_count() < MAX_ENTRIES:
            self._step_ends[number - 1 :] = [native.timed_count()]

    @property
    def seconds(self) -> float:
        """When all that has been asked of the card so far is done."""
        self._events.flush()
        return self._timeline.end

    def skip(self, seconds: float) -> None:
        """Count the time of work that the plan left out."""
        self._timeline.native.host = self.seconds + seconds

    def run_python(self, name: str, seconds: float) -> None:
        """Count a library's own Python. The card works on, until it runs out of kernels."""
        self._events.flush()
        self._time(Task(card_module().current_device(), 0, name, (), python_seconds=seconds))

    def note_generation(self, generation: Generation) -> None:
        """The longest one is kept, since the first is often a warm-up."""
        if self._generation is None or generation.seconds > self._generation.seconds:
            self._generation = generation

    @contextlib.contextmanager
    def noting_tasks(self, tasks: list[Task]) -> Iterator[None]:
        """Fills `tasks` with those that run inside the block."""
        first = native.timed_count()
        native.keep_timed(sys.maxsize)
        try:
            yield
        finally:
            tasks += [entry for entry in self._entries(first) if isinstance(entry, Task)]
            native.keep_timed(MAX_ENTRIES)

    def repeat(self, tasks: list[Task], times: int) -> None:
        """Count these tasks again, for calls that the plan left out."""
        for task in tasks if times else ():
            self._time(task._replace(times=times))

    def forget(self) -> None:
        """Start a new record."""
        self._events.flush()
        self._step_ends, self._generation = [], None
        native.keep_timed(0)
        native.keep_timed(MAX_ENTRIES)

    def record(self) -> Record:
        return Record(self._entries(0), list(self._step_ends), self._timeline.end, self._generation)

    def _entries(self, first: int) -> list[Entry]:
        return list(map(self._timeline.entries.__getitem__, native.timed(first)))

    def on_issue(self, event: events.Event) -> None:
        """Describe its work now, since a graph replays it under the settings of that moment."""
        if isinstance(event, events.OperatorCall):
            event.task = tasks.of_operator(event)
        elif isinstance(event, events.KernelLaunch):
            event.task = tasks.of_kernel(event)
        elif isinstance(event, events.Collective):
            event.task = tasks.of_collective(event, self._cards_per_node)
        elif isinstance(event, events.GraphReplay):
            event.task = Task(event.device, event.stream, "cudaGraphLaunch", (), "graph")

    def on_run(self, event: events.Event) -> None:
        task = event.task
        if task is None:
            self._time(_order_of(event))
            return
        if self._reducing and isinstance(event, events.OperatorCall | events.KernelLaunch):
            self._wait_for_reductions(event)
        self._time(task)
        if isinstance(event, events.GraphReplay):
            _move_to_replay(event)
        elif isinstance(event, events.Collective) and event.is_async:
            self._note_reduction(event)

    def _time(self, entry: Entry) -> None:
        native.time(self._timeline.number(entry))

    def _note_reduction(self, event: events.Collective) -> None:
        """DDP waits for its all-reduces in C++, unseen. But it must, before it reads a result."""
        for tensor in event.writes if event.name.startswith("allreduce") else ():
            start, storage = tensor.data_ptr(), _torch.storage_address(tensor)
            if not native.is_being_reduced(storage):  # which the core forgets when it is freed
                self._reducing[storage] = {}
                native.set_is_being_reduced(storage, bool(storage))
            self._reducing[storage][start] = start + tensor.nbytes
            self._time(Order(event.device, event.stream, "record", -start))

    def _wait_for_reductions(self, event: events.OperatorCall | events.KernelLaunch) -> None:
        reads: list[Tensor] = list(
            event.call.inputs if isinstance(event, events.OperatorCall) else event.reads
        )
        for tensor in reads:
            storage = _torch.storage_address(tensor)
            if native.is_being_reduced(storage) and (ranges := self._reducing.get(storage)):
                first = tensor.data_ptr()
                for start, end in list(ranges.items()):
                    if first < end and start < first + tensor.nbytes:
                        self._time(Order(event.device, event.stream, "stream_wait", -start))
                        del ranges[start]
                if not ranges:
                    del self._reducing[storage]
                    native.set_is_being_reduced(storage, False)


def _order_of(event: events.Event) -> Order:
    if isinstance(event, events.HostWait):
        return Order(event.device, event.stream, _HOST_WAITS[event.waits_for].action, event.marker)
    assert isinstance(event, events.Record | events.StreamWait)
    is_record = isinstance(event, events.Record)
    return Order(event.device, event.stream, "record" if is_record else "stream_wait", event.marker)


def _move_to_replay(replay: events.GraphReplay) -> None:
    """A graph's kernels cost the host nothing, and run on the stream that launches the graph."""
    for event in replay.events:
        if (task := event.task) and (task.caller, task.stream) != ("replayed", replay.stream):
            event.task = task._replace(stream=replay.stream, caller="replayed")
