"""Notices an input that was changed in place while its launch was queued.

A tensor's version tells that it was changed, but not by whom, and changes by earlier launches are
what a stream is for. So a change is put down to an earlier launch if that could reach the tensor.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch

from torchkeel.base.errors import UnsupportedError
from torchkeel.cpu import _torch
from torchkeel.cpu.streams import reach
from torchkeel.cpu.streams.order import Ticket, lock

# Finished calls are kept until there is one for this many watched tensors, and then all versions
# are read. So a launch costs the same in a queue of any length.
_TENSORS_PER_CALL = 16


class _Watch:
    __slots__ = ("call", "is_doubtful", "tensor", "version")

    def __init__(self, call: Call, tensor: torch.Tensor) -> None:
        self.call, self.tensor, self.version = call, tensor, _torch.version_of(tensor)
        self.is_doubtful = False  # whether a change was put down to a call of the same function


_watched: set[_Watch] = set()
_running: set[Call] = set()
_finished: list[Call] = []


class Call:
    """A function with its arguments, which are watched from its launch until it starts."""

    __slots__ = ("_watches", "args", "function", "kwargs", "ticket")

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._watches: list[_Watch] = []

    def watch(self, ticket: Ticket) -> None:
        """The caller holds the lock, so that no call ends between a reading and its watch."""
        self.ticket = ticket
        for tensor in reach.inputs(self.function, self.args, self.kwargs):
            if _torch.counts_changes(tensor):
                self._watches.append(_Watch(self, tensor))
        _watched.update(self._watches)

    def check_before(self) -> None:
        with lock:
            if changed := _changed(self._watches):
                _excuse_changes()
                changed = _unexcused(_changed(changed), list(_running))
            _watched.difference_update(self._watches)
            for watch in changed:
                if not reach.is_partial_view(watch.tensor):
                    finding = "was changed in place while the launch was queued, so it was not run"
                    raise UnsupportedError(self._message(watch, finding))
            _running.add(self)
        for watch in changed:
            # PyTorch counts the changes of the whole tensor, which may have missed this part.
            self._warn(watch, "is part of a tensor that was changed in place")

    def check_after(self) -> None:
        """A function that leaves its input alone now will hardly have changed it the last time."""
        for watch in self._watches:
            if watch.is_doubtful and not _changed([watch]):
                self._warn(watch, "seems to have been changed in place")

    def release(self) -> None:
        with lock:
            if self in _running:
                _running.remove(self)
                if _watched:
                    _finished.append(self)
            else:
                _watched.difference_update(self._watches)
            if _finished and len(_finished) * _TENSORS_PER_CALL >= len(_watched):
                _excuse_changes()
        self._watches.clear()

    def _warn(self, watch: _Watch, finding: str) -> None:
        message = self._message(watch, f"{finding} while the launch was queued")
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _message(self, watch: _Watch, finding: str) -> str:
        name = getattr(self.function, "__qualname__", type(self.function).__name__)
        shape = "" if watch.tensor.is_nested else f" of shape {list(watch.tensor.shape)}"
        return (
            f"an input{shape} to {name} on {self.ticket.lane.name} {finding}. "
            "Launch with a clone, or change it only after result() or synchronize()"
        )


def forget_all() -> None:
    _watched.clear()
    _running.clear()
    _finished.clear()


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) is MethodType and first == second)


def _changed(watches: Iterable[_Watch]) -> list[_Watch]:
    return [watch for watch in watches if _torch.version_of(watch.tensor) != watch.version]


def _excuse_changes() -> None:
    if _finished and (changed := _changed(list(_watched))):
        _unexcused(changed, _finished)
    _finished.clear()


def _unexcused(changed: list[_Watch], calls: list[Call]) -> list[_Watch]:
    """Accept each change that one of `calls` may have made, and return the others."""
    for call in reversed(calls):
        # Launches that work on different parts of a tensor need no order among themselves.
        suspects = {
            watch: reach.memory_of(watch.tensor)
            for watch in changed
            if watch.call.ticket.comes_after(call.ticket) or reach.is_partial_view(watch.tensor)
        }
        reached = reach.reachable([call.function, call.args, call.kwargs], set(suspects.values()))
        for watch, memory in suspects.items():
            if memory in reached:
                watch.version = _torch.version_of(watch.tensor)
                watch.is_doubtful = _is_same(watch.call.function, call.function)
        changed = [watch for watch in changed if suspects.get(watch) not in reached]
    return changed
