"""Gives every operator a CUDA kernel, the same on a CPU wheel and on a CUDA wheel."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from torchkeel import ops
from torchkeel.gpu.out_of_memory import OutOfMemory
from torchkeel.virtual import _torch
from torchkeel.virtual.executor import Executor
from torchkeel.virtual.gpu import VirtualGpu
from torchkeel.virtual.kernels import attention_choice, composed, custom, host, recurrent, transfers
from torchkeel.virtual.native import bridge
from torchkeel.virtual.operators import Call, find_operator
from torchkeel.virtual.scratch import Scratch
from torchkeel.virtual.values import Values

Kernel = Callable[..., Any]

_IN_THE_BRIDGE = {"aten::empty.memory_format", "aten::empty_strided", "aten::resize_"}
# The CPU kernels of these touch no data: they make views, or call other operators.
_DEVICE_AGNOSTIC = {
    f"aten::{name}"
    for name in (
        *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
        *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
        *("is_set_to", "relu", "relu_", "isnan", "rsub.Tensor", "remainder.Scalar_Tensor"),
        *("_ctc_loss.Tensor", "_ctc_loss_backward.Tensor"),
    )
}
# Composite in name, but on a CUDA wheel they launch a kernel without the dispatcher.
_LAUNCH_DIRECTLY = {"aten::ldexp.Tensor", "aten::ldexp_", "aten::ldexp.out"}
# PyTorch would copy a lazily conjugated tensor before handing it to these operators of the bridge.
_SEE_RAW_TENSORS = ("host_view", "is_invented", "mark_invented")
# The operators to refuse for each. Nested tensors are made from dense ones, so there it is all.
_CONSTRUCTORS = ("aten::empty", "aten::_empty", "aten::_sparse_coo_tensor_with")
_OTHER_LAYOUTS = {
    **dict.fromkeys(("Sparse", "SparseCsr", "Quantized"), _CONSTRUCTORS),
    "NestedTensor": ("aten::",),
}

_libraries: list[torch.library.Library] = []  # dropping one would undo its registrations


def install(gpu: VirtualGpu) -> None:
    values = gpu.values = Values(gpu.memory)
    scratch = Scratch(gpu.profile)
    executor = Executor(values, scratch, gpu.findings, compute_values=gpu.compute_values)
    handwritten = {
        **transfers.kernels(executor, gpu.memory),
        **composed.kernels(executor),
        **attention_choice.kernels(),
        **recurrent.kernels(),
    }
    _torch.silence_override_warning()
    bridge.register_storage_kernels()
    bridge.route_attention_choice()
    aten = library_for("aten")
    for name, route in _routes().items():
        if name in handwritten:
            continue
        if route == "python":
            aten.impl(name, guarded(_generic(name, executor)), "CUDA", allow_override=True)
        else:
            bridge.route(name.encode(), route.encode())
    for name, kernel in handwritten.items():
        aten.impl(name, guarded(kernel), "CUDA", allow_override=True)
    recurrent.install(aten)
    _refuse_other_layouts(aten, gpu)
    own = library_for("torchkeel_virtual")
    own.impl("allocate", functools.partial(_allocate, gpu), "CUDA")
    for name, key in itertools.product(_SEE_RAW_TENSORS, ("Conjugate", "Negative")):
        own.impl(name, torch.library.fallthrough_kernel, key)
    if not gpu.compute_values:
        host.install(own, values, gpu.findings)
    custom.install(executor, guarded)
    _torch.set_bindings(_blas_bindings(scratch))


def library_for(namespace: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _routes() -> dict[str, str]:
    """How to serve each built-in operator that needs a CUDA kernel or has a real one."""
    cpu, cuda = _torch.names_with_kernel("CPU"), _torch.names_with_kernel("CUDA")
    structured = _torch.names_with_kernel("CompositeExplicitAutogradNonFunctional")
    explicit = _torch.names_with_kernel("CompositeExplicitAutograd")
    composite = structured | explicit | _torch.names_with_kernel("CompositeImplicitAutograd")
    modelled = {entry.qualname for entry in ops.registry if entry.fake_impl.built_in}
    routes = {}
    for name in _torch.all_operator_names():
        if not name.startswith("aten::") or name in _IN_THE_BRIDGE:
            continue
        if name in _DEVICE_AGNOSTIC:
            routes[name] = "cpu"
        elif name in modelled or name in _LAUNCH_DIRECTLY:
            routes[name] = "python"
        elif name in structured and name in cpu:
            routes[name] = "structured"
        elif name in cpu or name not in composite:
            routes[name] = "python"
        elif name in cuda:  # chiefly foreach, whose loop allocates what its fused kernel does
            routes[name] = "composite"
    return routes


def _generic(name: str, executor: Executor) -> Kernel:
    family = name.partition(".")[0].encode()
    callers = (family, family + b"_")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        shaped = bridge.structured_operator() in callers
        return executor.run(Call(find_operator(name), args, kwargs), outputs_are_shaped=shaped)

    return kernel


def guarded(kernel: Kernel) -> Kernel:
    """Hide a kernel's insides from the program, as a native one's are."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        try:
            with _torch.without_torch_function():
                return kernel(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            error.__traceback__ = None  # our frames would keep half-made results alive
            del args, kwargs
            raise

    return hidden


def _allocate(gpu: VirtualGpu, size: int, device: int, stream: int) -> int:
    try:
        return gpu.memory.allocate(size, device, stream)
    except OutOfMemory as error:
        message = str(error)
    raise torch.OutOfMemoryError(message)


def _refuse_other_layouts(aten: torch.library.Library, gpu: VirtualGpu) -> None:
    def refuse(name: str, *_args: object, **_kwargs: object) -> None:
        raise gpu.findings.refuse(name, "only dense tensors are modelled")

    for layout, prefixes in _OTHER_LAYOUTS.items():
        names = _torch.names_with_kernel(f"{layout}CPU") | _torch.names_with_kernel(f"{layout}CUDA")
        for name in names:
            if name.startswith(prefixes):
                kernel = functools.partial(refuse, name)
                aten.impl(name, kernel, f"{layout}CUDA", allow_override=True)


def _blas_bindings(scratch: Scratch) -> dict[str, object]:
    def handle() -> int:
        scratch.keep_workspace(bridge.current_device())
        return 0

    choose_size = functools.partial(setattr, scratch, "chosen_workspace_size")
    return {
        "_cuda_getCurrentBlasHandle": handle,
        "_cuda_clearCublasWorkspaces": scratch.clear_workspaces,
        "_cuda_getCublasWorkspaceSize": scratch.workspace_size,
        "_cuda_setCublasWorkspaceSize": choose_size,
        "_cuda_resetCublasWorkspaceSize": lambda: choose_size(None),
    }
