"""Adds the memory API to `torch.cpu`, bound to the CPU."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torchkeel.base import patching
from torchkeel.device_api import allocators, counters, history, limits, measurement
from torchkeel.device_api.pluggable import PluggableAllocator

_FUNCTIONS: list[Callable[..., Any]] = [
    counters.memory_stats,
    counters.memory_stats_as_nested_dict,
    counters.memory_allocated,
    counters.max_memory_allocated,
    counters.memory_reserved,
    counters.max_memory_reserved,
    counters.reset_peak_memory_stats,
    counters.reset_accumulated_memory_stats,
    counters.empty_cache,
    counters.memory_summary,
    measurement.measure,
    limits.mem_get_info,
    limits.set_per_process_memory_fraction,
    limits.get_per_process_memory_fraction,
    limits.set_memory_limit,
    limits.get_memory_limit,
    limits.memory_limit,
    limits.attach_out_of_memory_observer,
    allocators.change_current_allocator,
    allocators.get_current_allocator,
    history.memory_snapshot,
]
# PyTorch spells these with an underscore. We offer both.
_PRIVATE_IN_TORCH: list[Callable[..., Any]] = [
    history.record_memory_history,
    history.snapshot,
    history.dump_snapshot,
]


def extend_torch() -> None:
    import torch

    names: dict[str, object] = {"PluggableAllocator": PluggableAllocator}
    names |= {function.__name__: _bound_to_cpu(function) for function in _FUNCTIONS}
    for function in _PRIVATE_IN_TORCH:
        names[function.__name__] = names[f"_{function.__name__}"] = _bound_to_cpu(function)
    if "memory" not in vars(torch.cpu):  # portable code also reaches them as `torch.cuda.memory.X`
        patching.define("torch.cpu:memory", types.ModuleType("torch.cpu.memory"))
    for name, value in names.items():
        patching.define(f"torch.cpu:{name}", value)
        patching.define(f"torch.cpu:memory.{name}", value)


def _bound_to_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    position = _position_of_device(function)

    @functools.wraps(function)
    def bound(*args: Any, **kwargs: Any) -> Any:
        if position is not None and position < len(args):
            return function(*args[:position], _cpu(args[position]), *args[position + 1 :], **kwargs)
        return function(*args, **kwargs | {"device": _cpu(kwargs.get("device"))})

    bound.__module__ = "torch.cpu"  # where pickle will look for it
    return bound


def _position_of_device(function: Callable[..., Any]) -> int | None:
    code = inspect.unwrap(function).__code__
    positional = code.co_varnames[: code.co_argcount]
    return positional.index("device") if "device" in positional else None


def _cpu(device: Any) -> str:
    import torch

    if not (device is None or isinstance(device, int) or torch.device(device).type == "cpu"):
        raise ValueError(f"torch.cpu expects a cpu device, not {device}")
    return "cpu"
