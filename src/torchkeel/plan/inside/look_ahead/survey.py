"""Measures a loop's batches on the host, and keeps the largest."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.seam import is_on_card

Shape = tuple[int, ...]

_MAX_DEPTH, _MAX_OBJECT_DEPTH = 8, 2  # of containers, and of other objects, within a batch
_MAX_CONTENTS = 6
_BATCHES_TO_TRUST_STACKING = 16
_TIES_THAT_SHOW_A_LIMIT = 3
_PADDING_MULTIPLE, _MAX_PADDING = 8, 64
_LENGTH_DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64)


class Size(NamedTuple):
    elements: int
    longest: int  # the elements of its largest sample, since attention grows with their square
    shape: Shape  # of its largest tensor
    dimensions: frozenset[int]

    @staticmethod
    def of(batch: object) -> "Size":
        shapes = [shape for part in parts_of(batch) if (shape := _shape_of(part))]
        rows = (math.prod(shape[1:] or shape) for shape in shapes)
        largest = max(shapes, key=math.prod, default=())
        dimensions = frozenset(size for shape in shapes for size in shape)
        return Size(sum(map(math.prod, shapes)), max(rows, default=0), largest, dimensions)


class Content(NamedTuple):
    """What padding hides in a tensor. A loop may trim a batch to it, or a model unpad it."""

    length: int  # of the fullest row; or the largest number, if it is a list of lengths
    filled: int

    @staticmethod
    def all_in(batch: object) -> list["Content"]:
        with _torch.without_torch_function(), _torch.without_dispatch_modes():
            found = filter(None, map(_lengths_in, parts_of(batch)))
            return [Content(max(each), sum(each)) for each in islice(found, _MAX_CONTENTS)]

    def explains(self, size: int) -> bool:
        is_rounded = size % _PADDING_MULTIPLE == 0 and 0 <= size - self.length < _MAX_PADDING
        return self.length > 1 and (is_rounded or abs(size - self.length) <= 1)


@dataclass
class Record:
    """The batch that is largest by one measure."""

    value: int
    position: int  # counted from 1
    batch: Any  # None if it couldn't be kept
    ties: int = 1


class Survey:
    """Serves all passes over the same data."""

    def __init__(self, seconds: float, length: int | None, *, stacks: bool = False) -> None:
        self.length = length  # of one pass
        self.budget = self.seconds_left = seconds  # for reading ahead
        self.count = 0
        self.largest = self.latest = self._first = Size.of(None)
        self.records: dict[str, Record] = {}
        self.varies = False
        self.is_ragged = False  # even its largest tensor varies
        self.has_missed_batches = False
        self._elements = 0  # of each batch's largest tensor, added up
        self._contents: list[Content] = []  # of the latest batch
        self._contents_that_matter: set[int] = set()
        self._stacks = stacks  # so it would fail if one sample had another shape than the rest

    @property
    def is_complete(self) -> bool:
        return self.length is not None and self.count >= self.length

    @property
    def is_fixed(self) -> bool:
        is_plain = self._stacks and not (self.varies or self._contents_that_matter)
        return is_plain and self.count >= _BATCHES_TO_TRUST_STACKING

    @property
    def mean_share(self) -> float:
        """The size of a batch on average, as a share of the largest."""
        return min(self._elements / max(self.count * math.prod(self.largest.shape), 1), 1)

    @property
    def shows_a_limit(self) -> bool:
        """Truncation makes many batches equally long. In sorted data, those come last."""
        records = (each for name, each in self.records.items() if name.startswith("longest"))
        return not self.varies or all(
            each.ties >= _TIES_THAT_SHOW_A_LIMIT and each.position <= self.count // 2
            for each in records
        )

    def add(self, batch: object, *, is_served: bool) -> bool:
        """Returns whether it is larger than any before it."""
        size = self.latest = Size.of(batch)
        self._first = self._first if self.count else size
        if not self.is_complete:
            self.count += 1
            self._elements += math.prod(size.shape)
        # The last batch of an epoch is often smaller, which is no reason to expect larger ones.
        first = self._first
        self.is_ragged |= size.shape[1:] != first.shape[1:] or size.shape > first.shape
        self.is_ragged |= len(size.shape) == 1 and size.longest != first.longest
        self.varies |= self.is_ragged or size.longest != first.longest
        self.varies |= size.elements > first.elements
        self.largest = max(self.largest, size, key=lambda each: each.elements)
        measures = {"elements": size.elements, "longest": size.longest}
        if is_served or self._contents_that_matter:
            earlier, self._contents = self._contents, Content.all_in(batch)
            for number in self._contents_that_matter & set(range(len(self._contents))):
                content = self._contents[number]
                measures |= {
                    f"longest {number}": content.length,
                    f"filled {number}": content.filled,
                }
                if earlier[number : number + 1] not in ([], [content]):
                    self.varies = self.is_ragged = True
        return self._note_records(measures, batch, is_served)

    def notice_trimming(self, shape: Shape) -> None:
        """Gets the shape of a model's input, which may be smaller than that of the batch."""
        known = {size + shift for size in self.latest.dimensions for shift in (-1, 0, 1)}
        for number, content in enumerate(self._contents):
            if any(map(content.explains, set(shape) - known)):
                self._contents_that_matter.add(number)

    def measure_all_contents(self) -> None:
        self._contents_that_matter.update(range(_MAX_CONTENTS))

    def reopen(self, count: int) -> None:
        """The data has changed, so only the last `count` batches say anything of it."""
        self._elements = self._elements * count // self.count
        self.count, self.seconds_left = count, self.budget

    def drop_batches(self) -> None:
        for record in self.records.values():
            record.batch = None

    def _note_records(self, measures: dict[str, int], batch: object, is_served: bool) -> bool:
        beaten = []
        for name, value in measures.items():
            record = self.records.get(name)
            if record and value <= record.value:
                record.ties += value == record.value
            else:
                beaten.append(name)
        if beaten and is_served:  # the program may change it, and a copy on the card would count
            has_moved = any(is_on_card(part) for part in parts_of(batch))
            batch = None if has_moved else fresh_copy(batch)
        self.records |= {name: Record(measures[name], self.count, batch) for name in beaten}
        return bool(beaten)


def fresh_copy(batch: Any) -> Any:
    """Programs change their batches in place, and some are served more than once."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # it holds something like an open file
        return batch


def parts_of(value: Any, depth: int = 0, objects: int = 0) -> Iterator[Any]:
    """A batch's tensors and arrays. Outside of objects, also its texts and numbers."""
    is_plain = isinstance(value, int | float | str | bytes)
    if is_plain or _shape_of(value) is not None:
        if not (objects and (is_plain or isinstance(value, list))):
            yield value
    elif depth < _MAX_DEPTH and isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from parts_of(part, depth + 1, objects)
    elif objects < _MAX_OBJECT_DEPTH and not isinstance(value, torch.nn.Module | type):
        yield from parts_of(list(getattr(value, "__dict__", {}).items()), depth, objects + 1)


def _shape_of(value: Any) -> Shape | None:
    if isinstance(value, str):  # a text may be tokenized in the loop, but a name is only a name
        return (len(value),) if " " in value or not value.isascii() else None
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return (len(value),)
    shape = getattr(value, "shape", None) if hasattr(type(value), "shape") else None
    return tuple(shape) if isinstance(shape, tuple) else None


def _lengths_in(part: Any) -> list[int]:
    if type(part) is int:
        return [part]
    is_plain = type(part) is torch.Tensor and part.is_cpu and part.layout == torch.strided
    if not (is_plain and part.dtype in _LENGTH_DTYPES and part.dim() <= 2 and part.numel()):
        return []
    if part.dim() < 2:
        return [int(each) for each in part.flatten().tolist()]
    # Padding repeats a row's last value. In a mask, it is the zeros.
    is_mask = part.dtype == torch.bool or int(part.max()) <= 1
    return list((part != (0 if is_mask else part[:, -1:])).sum(1).tolist())
