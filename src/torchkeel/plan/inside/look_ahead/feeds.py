"""Lets the source of a loop's items read ahead, serve its largest batches early, and skip."""

import contextlib
import gc
import operator
import statistics
import time
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import psutil
from torch.utils.data import DataLoader, IterableDataset

from torchkeel.hardware.cpu import usable_cores
from torchkeel.plan.coverage import LoaderCoverage
from torchkeel.plan.inside.look_ahead.survey import Survey, fresh_copy, parts_of
from torchkeel.virtual_gpu import VirtualGpu

MAX_READ_AHEAD = 1_000_000  # items
# A source may copy each batch to the card, or even run the model. Reading ahead then stops here.
_MAX_MEMORY_EVENTS = 5_000
_MAX_DROPPED_BATCHES = 100_000
_NOTHING: Any = object()


class Feed:
    """`position` counts what the program has had or was spared; `_fetched` what the source gave.

    The program gets as many items as the source has, but once we skip, not the same ones.
    """

    def __init__(self, gpu: VirtualGpu, survey: Survey, coverage: LoaderCoverage) -> None:
        self.survey, self.coverage = survey, coverage
        self.length = coverage.batches
        self.position = self._fetched = 0
        self.replays_until = -1  # the position at which the largest batches will have been served
        self._gpu = gpu
        self._queue: deque[Any] = deque()
        self._replayed: dict[str, int] = {}  # by measure
        self._spare = _NOTHING  # the last item that was read ahead
        self._is_exhausted = False

    @property
    def remaining(self) -> int | None:
        return None if self.length is None else max(self.length - self.position, 0)

    def next(self) -> Any:
        if self.coverage.is_shortened and self.remaining == 0:
            raise StopIteration
        if self._queue:
            item = fresh_copy(self._queue.popleft())
        elif self.position < self._fetched and self._spare is not _NOTHING:
            item = fresh_copy(self._spare)  # in place of one that was read ahead
        elif (item := self._read(is_served=True)) is _NOTHING:
            raise StopIteration
        self.position += 1
        self.coverage.served += 1
        return item

    def look_ahead(self, count: int, copies: int) -> None:
        """Measure the next `count` items. Those larger than any that ran are then served first."""
        survey, started = self.survey, time.monotonic()
        try:
            for _ in self._while_cheap(count):
                has_time = time.monotonic() - started < survey.seconds_left
                if self._spare is not _NOTHING and (self._is_known() or not has_time):
                    break
                if (item := self._read(is_served=False)) is not _NOTHING:
                    self._spare = item
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]  # a worker's has its traceback
            self.coverage.error = f"{type(error).__name__}: {last_line}"
            survey.seconds_left = 0
        survey.seconds_left -= time.monotonic() - started
        records = survey.records.items() if survey.varies else ()
        larger = {name: each for name, each in records if each.value > self._replayed.get(name, -1)}
        self._replayed |= {name: each.value for name, each in larger.items()}
        batches = {id(each.batch): each.batch for each in larger.values() if each.batch is not None}
        # With accumulation, it must also come last, beside the gradients.
        self._queue.extend(batch for batch in batches.values() for _ in range(copies))
        if batches:
            self.replays_until = self.position + len(self._queue)
            self.coverage.is_shortened = True

    def replay_again(self) -> None:
        self._replayed.clear()

    def skip(self, count: int) -> None:
        """The last item always stays."""
        self.position += self._at_most(count)
        self.coverage.is_shortened = True
        self.survey.has_missed_batches |= self._fetched < self.position and not self._is_known()
        if self._fetched <= self.position:
            self._spare = _NOTHING

    def end_soon(self) -> None:
        """For a source that has shown no end."""
        self.length, self.coverage.is_shortened = self.position + 1, True
        self.survey.has_missed_batches |= not self._is_known()

    def _take(self) -> Any:
        raise NotImplementedError

    def _measure(self, item: Any, *, is_served: bool) -> None:
        self.survey.add(item, is_served=is_served)

    def _is_known(self) -> bool:
        return self.survey.is_fixed or self.survey.is_complete

    def _at_most(self, count: int) -> int:
        return count if self.remaining is None else max(min(count, self.remaining - 1), 0)

    def _while_cheap(self, count: int) -> Iterator[None]:
        """Yields until the source has given the next `count` items."""
        target, memory = self.position + self._at_most(count), self._gpu.memory
        most = sum(memory.trace_lengths()) + _MAX_MEMORY_EVENTS
        for number in range(min(target - self._fetched, MAX_READ_AHEAD)):
            is_checked = number < 64 or not number % 64
            if self._is_exhausted or (is_checked and sum(memory.trace_lengths()) > most):
                return
            yield

    def _read(self, *, is_served: bool | None) -> Any:
        """With `is_served` None, the item isn't measured."""
        try:
            item = _NOTHING if self._is_exhausted else self._take()
        except StopIteration:
            self._is_exhausted, self.length = True, max(self._fetched, self.position)
            if self._fetched >= self.position:
                self.coverage.batches = self.survey.length = self.length
            return _NOTHING
        if item is not _NOTHING:
            self._fetched += 1
            if is_served is not None:
                self._measure(item, is_served=is_served)
        return item


class Batches(Feed):
    """One pass over a DataLoader, wherever the program reads it."""

    def __init__(
        self, gpu: VirtualGpu, survey: Survey, coverage: LoaderCoverage, iterator: Any, loader: Any
    ) -> None:
        super().__init__(gpu, survey, coverage)
        self.fetch: Any = None  # the DataLoader's own `__next__`
        self.loans = 0
        self.started = gpu.activity
        self._waits: deque[float] = deque(maxlen=1000)
        self._workers_started_at = 0.0
        coverage.workers = loader.num_workers
        self._iterator = weakref.ref(iterator)  # its workers end when the program drops it
        self._has_sampler = not isinstance(loader.dataset, IterableDataset)
        if self._has_sampler:  # which may repeat for ever, whatever the DataLoader's length
            self.length = length_of(iterator)

    def next(self) -> Any:
        """While a loop skips, what wraps the DataLoader is lent one batch over and over."""
        if self.loans and self._spare is not _NOTHING:
            self.loans -= 1
            return self._spare
        return super().next()

    def look_ahead(self, count: int, copies: int) -> None:
        super().look_ahead(count, copies)
        if (iterator := self._iterator()) is not None:
            self.coverage.loading_seconds = self._loading_seconds(iterator)

    def skip(self, count: int) -> None:
        super().skip(count)
        iterator = self._iterator()
        if iterator is None or not (
            self._has_sampler and 0 < (self.length or 0) <= _MAX_DROPPED_BATCHES
        ):
            return
        # The sampler moves on too, so that the pass ends with its real, shorter batch.
        in_flight = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        behind = max(self.position - self._fetched, 0)
        droppable = max(min(behind, (self.length or 0) - self._fetched - in_flight - 1), 0)
        self._fetched += sum(1 for _ in islice(iterator._sampler_iter, droppable))
        for _ in range(behind - droppable):
            self._read(is_served=None)

    def _take(self) -> Any:
        if (iterator := self._iterator()) is None:
            raise StopIteration
        started = time.monotonic()
        batch = self.fetch(iterator)
        if self._fetched:
            self._waits.append(time.monotonic() - started)
        else:  # the first also starts the workers
            self._workers_started_at = _workers_cpu_seconds(iterator)
        return batch

    def _loading_seconds(self, iterator: Any) -> float | None:
        """For one batch. Workers load while the plan runs, so our waits would understate it."""
        if not self.coverage.workers:
            return statistics.median(self._waits) if self._waits else None
        used = _workers_cpu_seconds(iterator) - self._workers_started_at
        waited = statistics.fmean(self._waits or [0])
        at_once = min(self.coverage.workers, usable_cores().cores)
        return max(used / max(self._fetched - 1, 1), waited * at_once)

    def _measure(self, item: Any, *, is_served: bool) -> None:
        was_known = self._is_known()
        if self.survey.add(item, is_served=is_served) and was_known:
            self.survey.reopen(self._fetched)


class Items(Feed):
    """What a `for` loop runs over. Numbered items are renumbered by `position`."""

    def __init__(
        self, gpu: VirtualGpu, survey: Survey, coverage: LoaderCoverage, iterator: Any
    ) -> None:
        super().__init__(gpu, survey, coverage)
        self._iterator = iterator
        self._numbers: list[int] | None = []  # the first two; None unless all are evenly spaced
        self._is_range = isinstance(iterator, type(iter(range(0))))
        self._has_plain_items = False

    @property
    def is_numbered(self) -> bool:
        return bool(self._numbers)

    @property
    def has_data(self) -> bool:
        return self.survey.largest.elements > 0

    @property
    def has_settings(self) -> bool:
        """Names and numbers may each stand for another job, and other objects for anything."""
        return self._has_plain_items and not self.has_data

    def next(self) -> Any:
        item = super().next()
        if not (self.coverage.is_shortened and self._numbers and self._numbers[1:]):
            return item
        number = self._number_at(self.position - 1)
        return (number, *item[1:]) if isinstance(item, tuple) else number

    def look_ahead(self, count: int, copies: int) -> None:
        if not self._is_range:
            super().look_ahead(count, copies)

    def pull(self, count: int) -> None:
        """Take the batches that a DataLoader lends, so that what wraps it counts them."""
        for _ in self._while_cheap(count):
            if (item := self._read(is_served=None)) is not _NOTHING:
                self._spare = item

    def _take(self) -> Any:
        item = next(self._iterator)
        number, numbers = item[0] if type(item) is tuple and item else item, self._numbers
        if numbers is None or type(number) is not int or numbers == [number]:
            self._numbers = None
        elif len(numbers) < 2:
            numbers.append(number)
        elif number != self._number_at(self._fetched):
            self._numbers = None
        return item

    def _measure(self, item: Any, *, is_served: bool) -> None:
        if self._numbers and type(item) is int:
            return
        if is_served and self.survey.count == 1 and not (self.has_data or self._numbers):
            self.survey.measure_all_contents()
            self._has_plain_items = any(True for _ in parts_of(item))
        self.survey.add((None, *item[1:]) if self._numbers else item, is_served=is_served)

    def _number_at(self, position: int) -> int:
        first, second = self._numbers or (0, 0)
        return first + (second - first) * position


def _workers_cpu_seconds(iterator: Any) -> float:
    with contextlib.suppress(psutil.Error):
        workers = (psutil.Process(each.pid) for each in getattr(iterator, "_workers", ()))
        return sum(sum(each.cpu_times()[:2]) for each in workers)
    return 0


def length_of(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def items_left_in(iterator: object) -> int | None:
    """If it runs over a range, a list or the like."""
    if isinstance(iterator, enumerate | zip):
        inner = gc.get_referents(iterator)
        if isinstance(iterator, zip):
            inner = [each for group in inner if isinstance(group, tuple) for each in group]
        lengths = (items_left_in(each) for each in inner if isinstance(each, Iterator))
        return min((each for each in lengths if each is not None), default=None)
    is_builtin = type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    return operator.length_hint(iterator) if is_builtin else None
