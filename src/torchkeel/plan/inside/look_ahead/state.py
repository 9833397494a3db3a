"""Puts a program into the state that it would have after more iterations of a loop.

Whole numbers that gain as much in each period are counters. Lists, tensors and arrays that get
longer are gatherings. Both are found by walking from the frame's variables. The memory that the
skipped results would take on the card is really allocated, and lives as long as their list.
"""

import argparse
import copy
import sys
import weakref
from collections import Counter, UserDict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchkeel.analysis.origins import Owner
from torchkeel.plan.inside.look_ahead import frames
from torchkeel.plan.inside.look_ahead.survey import Size, parts_of
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.seam import card_device, is_on_card

Path = tuple[Any, ...]

_MAX_DEPTH, _MAX_NODES, _MAX_CHILDREN = 8, 20_000, 256
_MAX_ADDED_ITEMS = 5_000_000
_MAX_PIECES = 64  # of the memory of one gathering, so that it can use the gaps in the cache
_MIN_BLOCK = 512  # of PyTorch's allocator
_NAMESPACES = (SimpleNamespace, argparse.Namespace, UserDict)


class _Node(NamedTuple):
    value: Any
    key: Any
    parent: "_Node | None"  # None for a variable
    path: Path
    is_foreign: bool  # inside an object of a library whose conditions we don't read


@dataclass
class _Series:
    """How one counter or gathering has changed."""

    identity: object
    size: tuple[int, ...]  # a number's value, a list's length or a tensor's shape
    gains: deque[tuple[float, ...]] = field(default_factory=lambda: deque(maxlen=3))
    gain: tuple[float, ...] | None = None  # in a period, once that is steady


@dataclass
class Gathered:
    on_card: Counter[int] = field(default_factory=Counter)  # bytes in a period, by device
    on_host: int = 0
    has_graphs: bool = False  # so more is held than the tensors themselves
    is_complete: bool = True  # or else we can't extend all of it


class State:
    def __init__(self, packages: Collection[str], built: list[Any] | None) -> None:
        """We read the conditions of `packages`. `built` is the list of a comprehension."""
        self.tested_names: set[str] = set()  # that conditions read, so they count in any object
        self.cyclic: set[Path] = set()  # these start again, so we can't extrapolate them
        self._packages, self._built = packages, built
        self._series: dict[Path, _Series] = {}

    @property
    def is_known(self) -> bool:
        return any(len(each.gains) >= 2 for each in self._series.values()) or not self._series

    def observe(self, frame: FrameType, periods: int, *, batches_vary: bool) -> None:
        """`periods` have passed since the last call."""
        earlier, self._series = self._series, {}
        for node in self._walk(frame):
            if node.path not in self.cyclic and (reading := self._read(node)):
                series = earlier.get(node.path)
                if series and series.identity == reading.identity:
                    del earlier[node.path]
                    if not self._has_fallen(series, reading):
                        _update(series, reading, periods, batches_vary)
                        self._series[node.path] = series
                        continue
                    earlier[node.path] = series
                self._series[node.path] = reading
        for path, series in earlier.items():
            if series.gain:
                self.cyclic.add(path)
                self._series.pop(path, None)

    def gathered(self, frame: FrameType) -> Gathered:
        found = Gathered()
        for node, series, gain in self._moving(frame):
            if isinstance(node.value, dict | set):
                newest = next(reversed(node.value.values())) if type(node.value) is dict else None
                found.is_complete &= Size.of(_arrays_in(newest)).elements <= 1
            elif series.identity is not int:
                arrays = _arrays_in(_tail(node.value, gain))
                found.on_card += _bytes_on_card(arrays, are_listed=not _is_array(node.value))
                found.on_host += sum(e.nbytes for e in arrays if not is_on_card(e))
                found.has_graphs |= any(getattr(each, "grad_fn", None) for each in arrays)
        return found

    def advance(
        self, frame: FrameType, periods: int, hidden: Counter[int] | None
    ) -> list[torch.Tensor]:
        """`hidden` is what each period keeps besides its gatherings, as in their graphs. It is None
        if a period keeps no new block, so that lists only gather views.

        Returns the memory that stands for it, unless that could be tied to a gathering.
        """
        rest, changes = _allocate(hidden or Counter(), periods), []
        is_tied = False
        for node, series, gain in list(self._moving(frame)):
            value = node.value
            if series.identity is int:
                changes.append((node, value + int(gain[0]) * periods))
            elif isinstance(value, list | deque):
                arrays = _arrays_in(tail := _tail(value, gain))
                holder = [each for each in arrays if is_on_card(each)]
                if holder and hidden is not None:
                    memory = _allocate(_bytes_on_card(arrays, are_listed=True), periods) + rest
                    weakref.finalize(holder[0], memory.clear).atexit = False
                    is_tied = True
                added = islice(cycle(tail), min(round(gain[0] * periods), _MAX_ADDED_ITEMS))
                value.extend(copy.copy(e) if type(e) in (dict, list) else e for e in added)
            elif not isinstance(value, dict | set):
                changes.append((node, _lengthened(value, gain, periods)))
        for node, value in changes:
            _put(frame, node, value)
        for node in self._walk(frame):
            if (moved := self._series.get(node.path)) and (reading := self._read(node)):
                moved.size = reading.size
        return [] if is_tied else rest

    def _moving(self, frame: FrameType) -> Iterator[tuple[_Node, _Series, tuple[float, ...]]]:
        for node in self._walk(frame):
            if (series := self._series.get(node.path)) and series.gain:
                yield node, series, series.gain

    def _has_fallen(self, series: _Series, reading: _Series) -> bool:
        changes = zip(series.gain or (), series.size, reading.size, strict=False)
        return any(gain * (after - before) < 0 for gain, before, after in changes)

    def _read(self, node: _Node) -> _Series | None:
        value = node.value
        if type(value) is int:
            is_counted = not node.is_foreign or node.key in self.tested_names
            return _Series(int, (value,)) if is_counted else None
        if isinstance(value, list | deque | dict | set):
            return _Series(id(value), (len(value),))
        if _is_array(value) and value.ndim:
            return _Series((value.dtype, value.ndim), (*value.shape, 0))
        return None

    def _walk(self, frame: FrameType) -> Iterator[_Node]:
        local = frames.local_variables(frame)
        queue = deque(_Node(v, name, None, (name,), False) for name, v in local.items())
        queue.append(_Node(self._built, "", None, (), False))
        if local is not frame.f_globals:
            queue.extend(self._children(_Node(frame.f_globals, "", None, ("<global>",), False)))
        seen = set()
        for _ in range(_MAX_NODES):
            if not queue:
                return
            node = queue.popleft()
            if type(node.value) is int or _is_array(node.value):
                yield node
            elif id(node.value) not in seen and not str(node.key).startswith("__"):
                seen.add(id(node.value))
                yield node
                if len(node.path) < _MAX_DEPTH:
                    queue.extend(self._children(node))

    def _children(self, node: _Node) -> Iterator[_Node]:
        value, is_foreign = node.value, node.is_foreign
        if isinstance(value, list | tuple):
            items = list(enumerate(value)) if len(value) <= _MAX_CHILDREN // 8 else []
        elif isinstance(value, dict):
            is_small = len(value) <= _MAX_CHILDREN or node.parent is None
            items = list(dict.items(value)) if is_small else []
        elif isinstance(value, str | float | type | None):
            return
        else:
            owner = _owner_of(value)
            is_open = isinstance(value, (torch.nn.Module, *_NAMESPACES))
            if owner is not Owner.USER and isinstance(value, ModuleType):
                return
            if owner not in (Owner.USER, Owner.LIBRARY) and not is_open:
                return  # such as a queue, a thread or a DataLoader's iterator
            if not isinstance(value, _NAMESPACES):
                package = type(value).__module__.partition(".")[0]
                is_foreign = owner is not Owner.USER and package not in self._packages
            closed = ("_parameters",) if owner is Owner.USER else ("_parameters", "_modules")
            attributes = getattr(value, "__dict__", {})
            items = [each for each in list(attributes.items()) if each[0] not in closed]
            node = node._replace(value=attributes)
        for key, child in items:
            if isinstance(key, str | int) and not isinstance(child, str | float | bool | None):
                yield _Node(child, key, node, (*node.path, key), is_foreign)


def _owner_of(value: object) -> Owner:
    module = value if isinstance(value, ModuleType) else sys.modules.get(type(value).__module__)
    names = getattr(module, "__dict__", {})
    if names.get("__name__") == "__main__":
        return Owner.USER
    return frames.owner_of(names.get("__file__") or "")


def _update(series: _Series, reading: _Series, periods: int, batches_vary: bool) -> None:
    gain = tuple((b - a) / periods for a, b in zip(series.size, reading.size, strict=True))
    if batches_vary and gain[1:]:  # then only rows are gathered, and the rest is padding
        gain = (gain[0], *[0] * len(gain[1:]))
    series.size = reading.size
    series.gains.append(gain)
    *_, before, latest = None, *series.gains
    if before is None:
        return
    if series.identity is not int and not gain[1:] and before[0] > 0 and gain[0] > 0:
        series.gain = (sorted(each[0] for each in series.gains)[len(series.gains) // 2],)
    elif before == latest:
        is_whole = all(each == int(each) for each in gain)
        is_sound = series.identity is int or (min(gain) >= 0 and sum(map(bool, gain)) == 1)
        series.gain = gain if is_whole and is_sound and any(gain) else None
    elif series.gain not in (before, latest):  # one odd period, as with an evaluation, is allowed
        series.gain = None


def _put(frame: FrameType, node: _Node, value: object) -> None:
    parent = node.parent
    if parent is None:
        frames.assign(frame, node.key, value)
    elif isinstance(holder := _current(frame, parent), tuple):
        parts = [value if number == node.key else part for number, part in enumerate(holder)]
        _put(frame, parent, getattr(type(holder), "_make", type(holder))(parts))
    else:
        holder[node.key] = value


def _current(frame: FrameType, node: _Node) -> Any:
    """A tuple has been replaced if one of its parts was."""
    if not isinstance(node.value, tuple):
        return node.value
    holder = _current(frame, node.parent) if node.parent else frames.local_variables(frame)
    return holder[node.key]


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _arrays_in(value: object) -> list[Any]:
    return [part for part in parts_of(value) if _is_array(part)]


def _tail(gathering: Any, gain: tuple[float, ...]) -> Any:
    """What the latest period added."""
    if not _is_array(gathering):
        return list(islice(reversed(gathering), max(round(gain[0]), 1)))[::-1]
    return gathering[tuple(slice(-int(each), None) for each in gain[:-1])]


def _lengthened(array: Any, gain: tuple[float, ...], periods: int) -> Any:
    axis, tail = gain.index(max(gain)), _tail(array, gain)
    if not isinstance(array, torch.Tensor):
        return sys.modules["numpy"].concatenate([array, *[tail] * periods], axis)
    shape = [size * periods if number == axis else size for number, size in enumerate(tail.shape)]
    return torch.cat([array, tail.narrow(axis, 0, 1).expand(shape)], axis)


def _bytes_on_card(arrays: list[Any], *, are_listed: bool) -> Counter[int]:
    """A slice in a list keeps its whole storage. The end of a growing tensor is only itself."""
    storages: dict[tuple[int, int], int] = {}
    for each in arrays:
        for tensor in _torch.plain_tensors_in(each) if is_on_card(each) else ():
            size = (
                max(tensor.untyped_storage().nbytes(), _MIN_BLOCK) if are_listed else tensor.nbytes
            )
            storages[tensor.device.index, _torch.storage_address(tensor)] = size
    total: Counter[int] = Counter()
    for (device, _), size in storages.items():
        total[device] += size
    return total


def _allocate(sizes: Counter[int], times: int) -> list[torch.Tensor]:
    pieces = min(times, _MAX_PIECES)
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        return [
            torch.empty(
                size * ((times + piece) // pieces), dtype=torch.uint8, device=card_device(card)
            )
            for card, size in (+sizes).items()
            for piece in range(pieces)
        ]
