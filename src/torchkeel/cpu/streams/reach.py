"""Finds tensors: the inputs of a call, and all that a call could have touched."""

from __future__ import annotations

import gc
import itertools
import sys
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchkeel.cpu import _torch

MAX_INPUT_ITEMS = 4096
MAX_REACHED_OBJECTS = 200_000

# Their classes and globals lead everywhere, and hold no tensor of the user's.
_LIBRARIES = sys.stdlib_module_names | {"torch", "torchkeel"}
_METHODS = {BuiltinMethodType, MethodType}
_PLAIN = {int, float, bool, str, bytes, type(None)}


def inputs(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among the arguments, also inside lists, tuples, dictionaries and dataclasses."""
    found: list[Any] = []
    items = [*args, *kwargs.values()]
    if type(function) in _METHODS and issubclass(type(function.__self__), torch.Tensor):
        found.append(function.__self__)
    for item in items:  # which grows
        kind = type(item)
        if kind in _PLAIN:
            continue
        if issubclass(kind, torch.Tensor):
            found.append(item)
        elif (room := MAX_INPUT_ITEMS - len(items)) > 0:
            items += itertools.islice(_contents(item), room)
    return found


def _contents(item: Any) -> Iterable[object]:
    kind = type(item)
    if issubclass(kind, list | tuple):
        return item  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict.values(item)
    if issubclass(kind, UserDict):  # as a tokenizer's batch is
        return item.data.values()  # type: ignore[no-any-return]
    return [getattr(item, name, None) for name in getattr(kind, "__dataclass_fields__", ())]


def memory_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share their memory."""
    storage = _storage_of(tensor)
    return id(tensor if storage is None else storage)


def is_partial_view(tensor: torch.Tensor) -> bool:
    storage = _storage_of(tensor)
    with _torch.without_overrides():
        return storage is not None and tensor.numel() * tensor.element_size() < storage.nbytes()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        with _torch.without_overrides():
            return tensor.untyped_storage()
    except RuntimeError:  # it is sparse, opaque or a wrapper
        return None


def reachable(roots: Iterable[object], wanted: set[int]) -> set[int]:
    """Those of the `wanted` memories to which `roots` lead. In doubt, all of them."""
    missing, seen, queue = set(wanted), set(), deque(roots)
    while queue and missing:
        item: Any = queue.popleft()
        if type(item) in _PLAIN or id(item) in seen:
            continue
        seen.add(id(item))
        if len(seen) > MAX_REACHED_OBJECTS:
            return wanted
        if issubclass(type(item), torch.Tensor):
            with _torch.without_overrides():
                if item.grad_fn is not None:  # its graph leads to gradients that we can't see
                    return wanted
                queue.append(item.grad)
            missing.discard(memory_of(item))
        queue += _neighbours(item)
    return wanted - missing


def _neighbours(item: Any) -> Iterable[object]:
    kind = type(item)
    if kind is FunctionType:
        own = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        return own if _is_library(item) else [*own, *_named(item.__globals__, item.__code__)]
    if issubclass(kind, type):
        return () if _is_library(item) else [*vars(item).values(), *item.__bases__]
    # A stream or a future would lead to the very launch whose input we are asking about.
    if issubclass(kind, ModuleType | FrameType) or str(kind.__module__).startswith("torchkeel."):
        return ()
    return gc.get_referents(item)


def _named(namespace: dict[str, Any], code: CodeType) -> Iterator[object]:
    """The globals that `code` mentions, and likewise the attributes of the modules among them."""
    for value in map(namespace.get, code.co_names):
        yield value
        if type(value) is ModuleType and value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from map(vars(value).get, code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named(namespace, constant)


def _is_library(function_or_class: Any) -> bool:
    return str(function_or_class.__module__).partition(".")[0] in _LIBRARIES
