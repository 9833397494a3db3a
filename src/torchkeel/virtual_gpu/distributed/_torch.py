"""Every private name of `torch.distributed` that a simulated rank reads or replaces."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu.seam import platform

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Replacement = Callable[[Callable[..., Any], dict[str, Any]], Any]

_C10D = "torch.distributed.distributed_c10d"


def _c10d() -> Any:
    return sys.modules[_C10D]


def replace_everywhere(name: str, value: object, module: str = _C10D) -> None:
    """Replace a name of `module`, also in each module that has already imported it from there."""
    with _updating_importers(module, name):
        patching.replace(f"{module}:{name}", value)


def intercept(name: str, replacement: Replacement, module: str = _C10D) -> None:
    """Calls of a function go to `replacement`, with the function and all its arguments by name."""

    def call_by_name(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        return replacement(original, call.arguments)

    with _updating_importers(module, name):
        patching.wrap(f"{module}:{name}")(call_by_name)


@contextlib.contextmanager
def _updating_importers(module: str, name: str) -> Iterator[None]:
    original = getattr(sys.modules.get(module), name, None)
    yield
    if original is None:  # not imported yet, so nobody has a copy
        return
    patched = getattr(sys.modules[module], name)
    for other in list(sys.modules.values()):
        if issubclass(type(other), ModuleType):
            names = ModuleType.__getattribute__(other, "__dict__")  # `vars` would wake a lazy one
            if names.get(name) is original:
                names[name] = patched


def intercept_new_groups(replacement: Replacement) -> None:
    """Every group is made by this function, which returns it and its store."""
    intercept("_new_process_group_helper", replacement)


def intercept_store_barriers(replacement: Replacement) -> None:
    intercept("_store_based_barrier", replacement)


def backends_by_device(backend: str | None) -> dict[str, str]:
    c10d = _c10d()
    return dict(c10d.BackendConfig(c10d.Backend(backend or "undefined")).get_device_backend_map())


def make_fake_group(make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Make a group on PyTorch's fake back end, which still answers to the name asked for."""
    import torch.testing._internal.distributed.fake_pg

    c10d, asked = _c10d(), arguments["backend"]
    backends = backends_by_device(asked)
    fake = c10d.Backend(",".join(f"{device}:fake" for device in backends))
    with _without_consistency_checks():
        group, store = make(**arguments | {"backend": fake, "backend_options": None})
    if not isinstance(group, c10d.ProcessGroup):  # this rank is not in it
        return group, store
    of_cards = platform().process_group  # it goes last, to become the default
    for device, name in sorted(backends.items(), key=lambda item: item[1] == of_cards):
        kind = c10d.Backend.backend_type_map.get(name, c10d.ProcessGroup.BackendType.CUSTOM)
        group._register_backend(torch.device(device), kind, backend_of(group, device))
        group._set_default_backend(kind)
    c10d._world.pg_map[group] = (asked, store)
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
    return group, store


@contextlib.contextmanager
def _without_consistency_checks() -> Iterator[None]:
    """At its highest debug level, PyTorch would pair each group with a real one on gloo."""
    distributed: Any = torch.distributed
    level = distributed.get_debug_level()
    distributed.set_debug_level(distributed.DebugLevel.OFF)
    try:
        yield
    finally:
        distributed.set_debug_level(level)


def backend_of(group: ProcessGroup, device: str) -> Any:
    """Raises PyTorch's own error if the group doesn't serve that device."""
    return group._get_backend(torch.device(device))


def is_fake(group: ProcessGroup) -> bool:
    devices = group._device_types
    return bool(devices) and backend_of(group, devices[0].type).name() == "fake"


def live_groups() -> list[ProcessGroup]:
    return list(_c10d()._world.pg_map)


def global_ranks(group: ProcessGroup) -> tuple[int, ...]:
    """DDP goes on using a group that has been destroyed, whose ranks PyTorch has forgotten."""
    return tuple(_c10d()._world.pg_group_ranks.get(group) or range(group.size()))


def object_device(group: ProcessGroup) -> str:
    """Where a group's object collectives put their bytes."""
    return str(_c10d()._get_object_coll_device(group))


def unbox_group(boxed: Any) -> ProcessGroup:
    """An operator's kernel gets its group as a TorchScript object."""
    return torch.distributed.ProcessGroup.unbox(boxed)


def reduction_name(boxed: Any) -> str:
    number = torch.ops.torchkeel_virtual.reduction(boxed)
    return str(torch.distributed.ReduceOp.RedOpType(number).name)


def finished_work(results: list[torch.Tensor]) -> Any:
    """What a collective's kernel returns. Its future's value is that very list."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    native: Any = torch._C._distributed_c10d
    return native._create_work_from_future(future).boxed()


def claim_nccl(process_group: type, version: int) -> None:
    """Supply what a CPU wheel lacks."""
    patching.replace(f"{_C10D}:_NCCL_AVAILABLE", True)
    patching.replace(f"{_C10D}:default_pg_nccl_timeout", _c10d().default_pg_timeout)
    for module in (_C10D, "torch.distributed", "torch._C._distributed_c10d"):
        patching.define(f"{module}:ProcessGroupNCCL", process_group)
    patching.define("torch._C:_nccl_version", lambda: version)
    patching.define("torch._C:_nccl_version_suffix", lambda: b"")


def claim_xccl() -> None:
    patching.replace(f"{_C10D}:_XCCL_AVAILABLE", True)
    patching.replace(f"{_C10D}:_NCCL_AVAILABLE", False)


def checkpoint_alone(is_alone: Callable[[ProcessGroup | None], bool]) -> None:
    """Make `torch.distributed.checkpoint` work without the other ranks, as with `no_dist`."""

    @patching.wrap("torch.distributed.checkpoint.utils:_DistWrapper.__init__")
    def construct(
        original: Callable[..., None], self: Any, group: Any, use_dist: bool, coordinator_rank: int
    ) -> None:
        original(self, group, use_dist and not is_alone(group), coordinator_rank)


def intercept_collection_of_optimizer_state(replacement: Replacement) -> None:
    """Where ranks that each own different parameters put their optimizers' state together."""
    for module, name in (
        ("torch.distributed.optim.zero_redundancy_optimizer", "_broadcast_object"),
        ("torch.distributed.fsdp._optim_utils", "_convert_state_with_orig_params"),
    ):
        intercept(name, replacement, module)
