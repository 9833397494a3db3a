"""The private functions of PyTorch that the virtual GPU calls. docs/patches.md has those that it
replaces.

This module is imported while torch is still importing itself, so its top looks only in `torch._C`.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu.seam import is_on_card, platform

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload[..., Any]

_C: Any = torch._C


def set_bindings(bindings: Mapping[str, object]) -> None:
    """Define or replace names in `torch._C`, on which `torch.cuda` is written."""
    for name, value in bindings.items():
        patching.define(f"torch._C:{name}", value)


def finish_card_module(generators: tuple[Any, ...], properties: Callable[[int], object]) -> None:
    """Set the two names that a real first use adds to `torch.cuda` or `torch.xpu`."""
    patching.define(f"torch.{platform().device_type}:default_generators", generators)
    patching.define(f"torch.{platform().device_type}:_get_device_properties", properties)


def guard_truncated_normal(skips: Callable[[torch.Tensor], bool]) -> None:
    @patching.wrap("torch.nn.init:_no_grad_trunc_normal_")
    def guarded(sample: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return tensor if skips(tensor) else sample(tensor, *args, **kwargs)


def disable_script_fusion() -> None:
    """TorchScript would compile fused kernels with NVRTC."""
    _C._jit_override_can_fuse_on_gpu(False)


# Unlike `untyped_storage()`, this leaves no reference that could change autograd's choices.
storage_address: Callable[[torch.Tensor], int] = _C._data_address


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() >= 0)


def address_of_impl(tensor: torch.Tensor) -> int:
    return tensor._cdata


def plain_tensors_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a wrapper such as DTensor keeps its data in, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [t for part in inner if isinstance(part, torch.Tensor) for t in plain_tensors_in(part)]


WRAPPED_MODULE_ATTRIBUTES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def calls_a_module(filename: str, function: str) -> bool:
    code = torch.nn.Module._wrapped_call_impl.__code__
    return function == code.co_name and filename == code.co_filename


def called_module(frame: FrameType) -> torch.nn.Module:
    """Reading a frame's locals can keep them alive, but a module call holds its own to the end."""
    return frame.f_locals["self"]  # type: ignore[no-any-return]


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Like `named_children()`, which a program may override, and which hashes the modules."""
    children = vars(module).get("_modules", {}).items()
    return {name: child for name, child in children if isinstance(child, torch.nn.Module)}


def parameters_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its own, without calling a method that the program may override."""
    return [each for _, each in vars(module).get("_parameters", {}).items() if each is not None]


def addresses_held_by(module: torch.nn.Module) -> list[int]:
    """Those of its own parameters and buffers."""
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    own = (each for table in tables for _, each in table.items() if each is not None)
    plain = (t for each in own for t in plain_tensors_in(each))
    return [storage_address(t) for t in plain if is_on_card(t) and _C._has_storage(t)]


without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = (
    _C.DisableTorchFunction
)


def without_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    return _C._DisableTorchDispatch()  # type: ignore[no-any-return]


def without_host_autocast() -> contextlib.AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_keys("AutocastCPU"))  # type: ignore[no-any-return]


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Switch autograd back on inside a kernel, with no hooks on the tensors that it saves."""
    excluded = _C._dispatch_tls_local_exclude_set() - _keys(
        "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"
    )
    with (
        _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield


@functools.cache
def _keys(first: str, *others: str) -> Any:
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, first))
    return keys | _keys(*others) if others else keys


def all_operator_names() -> list[str]:
    return list(_C._dispatch_get_all_op_names())


def names_with_kernel(key: str) -> set[str]:
    return set(_C._dispatch_get_registrations_for_dispatch_key(key))


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def has_python_kernel(name: str, key: str) -> bool:
    """Whether the kernel for `key` was registered from a Python file."""
    entries = _C._dispatch_dump(name).splitlines()
    return any(entry.startswith((f"{key}:", f"{key}[")) and ".py:" in entry for entry in entries)


def find_overload(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    found: OpOverload = getattr(
        getattr(getattr(torch.ops, namespace), packet), overload or "default"
    )
    return found


def schema_of(op: OpOverload) -> Any:
    return op._schema


def accepts_numbers_as_tensors(op: OpOverload) -> bool:
    return op.namespace == "aten" and bool(_C._should_allow_numbers_as_tensors(op._opname))


def call_kernel(op: OpOverload, key: str, args: Any, kwargs: Any) -> Any:
    return op._op_dk(getattr(_C.DispatchKey, key), *args, **kwargs)


def continue_below_backend_select(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    return op.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args, **kwargs)


def selects_card(keys: Any) -> bool:
    below = keys.remove(_C.DispatchKey.BackendSelect)
    return bool(below.highestPriorityTypeId() == getattr(_C.DispatchKey, platform().dispatch_key))


def is_dispatched(name: str) -> bool:
    """False for operators that exist only in TorchScript."""
    return bool(_C._dispatch_has_kernel(name))


def fake_context(context: object) -> contextlib.AbstractContextManager[None]:
    """Choose what `torch.library.get_ctx` returns."""
    return torch._library.fake_impl.set_ctx_getter(lambda: context)


def is_triton_op(name: str) -> bool:
    """Whether it was defined with `torch.library.triton_op`."""
    return name.partition(".")[0] in getattr(torch._library.triton, "triton_ops_to_kernels", {})


def overrideable_attention_is_enabled() -> bool:
    return bool(_C._get_overrideable_sdp_enabled())


def attention_priority() -> list[int]:
    return list(_C._get_sdp_priority_order())


def set_attention_priority(order: list[int]) -> None:
    _C._set_sdp_priority_order(order)


def silence_override_warning() -> None:
    """libtorch warns, once, when a kernel replaces another. Use that up where it can be caught."""
    library: Any = torch.library.Library("torchkeel_virtual", "FRAGMENT")
    library.define("overridden() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("overridden", lambda: None, "CPU", allow_override=True)
    library._destroy()
