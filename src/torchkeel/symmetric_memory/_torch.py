"""Every private name of PyTorch that symmetric memory uses."""

import operator
import sys
from typing import Any

import torch
import torch.distributed as dist

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.base.import_hook import when_imported

if not dist.is_available():
    raise UnsupportedError("symmetric memory needs a PyTorch that was built with torch.distributed")

_CPU = torch.device("cpu")
_signal_pad_size = 9216  # PyTorch's default. Used where it is too old to keep the setting.


def pytorch_module() -> Any:
    """PyTorch's own symmetric memory, which serves every other device."""
    import torch.distributed._symmetric_memory

    return torch.distributed._symmetric_memory


def get_signal_pad_size() -> int:
    """The bytes in the signal pad of each rank."""
    size = getattr(torch._C._distributed_c10d._SymmetricMemory, "signal_pad_size", None)
    return size if isinstance(size, int) else _signal_pad_size


def set_signal_pad_size(size: int) -> None:
    """Choose it for every later `rendezvous`. All ranks must choose the same."""
    global _signal_pad_size
    if operator.index(size) < 4:
        raise UsageError(f"a signal pad needs at least the 4 bytes of one signal, not {size}")
    _signal_pad_size = operator.index(size)
    holder = torch._C._distributed_c10d._SymmetricMemory
    if isinstance(getattr(holder, "signal_pad_size", None), int):
        holder.signal_pad_size = size


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def live_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def serves_cpu(group: dist.ProcessGroup) -> bool:
    return not group._device_types or _CPU in group._device_types  # none: it is written in Python


def timeout_seconds(group: dist.ProcessGroup) -> float:
    try:
        timeout = group._get_backend(_CPU).options._timeout
    except (AttributeError, RuntimeError):  # only some backends tell
        timeout = dist.constants.default_pg_timeout
    return float(timeout.total_seconds())


def arguments_of(qualname: str) -> list[tuple[str, Any, bool]]:
    """Of each argument: its name, its default, and whether the operator writes to it."""
    schema = torch._library.utils.lookup_op(qualname)._schema
    return [
        (each.name, each.default_value, each.alias_info is not None and each.alias_info.is_write)
        for each in schema.arguments
    ]


def keep_order_under_inductor(op: Any) -> None:
    """Inductor means to chain the calls that have an effect. PyTorch 2.13 and 2.14 file each link
    under a buffer's name and look for it under an operation's, so fusion can swap two calls.
    """

    def lower(*args: Any, **kwargs: Any) -> Any:
        from torch._inductor.lowering import fallback_handler
        from torch._inductor.virtualized import V

        graph: Any = V.graph
        first = len(graph.operations)
        result = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        if hasattr(graph, "additional_star_deps"):
            for node in graph.operations[first:]:
                links = graph.additional_star_deps[node.get_operation_name()]
                links.update(previous.get_name() for previous in graph.effectful_ops.values())
        return result

    name = "torch._inductor.lowering"
    when_imported(name, lambda: sys.modules[name].lowerings.setdefault(op, lower))
