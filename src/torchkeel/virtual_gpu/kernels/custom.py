"""Keeps the CUDA kernels of custom operators from running on the virtual GPU.

Such a kernel may be registered at any time and would replace ours. So we sit one step above it, at
the dispatch key that selects the back end, from the moment Python looks the operator up.
"""

from collections.abc import Callable
from typing import Any

from torchkeel.base import patching
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.execution.executor import Executor
from torchkeel.virtual_gpu.kernels.registration import guarded, library_for
from torchkeel.virtual_gpu.operators import Call, find_operator
from torchkeel.virtual_gpu.seam import platform

# PyTorch's own, whose kernels are made of built-in operators or go to a process group.
_TRUSTED = {
    *("aten", "prim", "prims", "profiler", "inductor", "torchkeel_virtual"),
    *("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"),
    *("fsdp", "_dtensor", "torch_attn"),
}
# Adapters add to these two.
WRAPPERS: set[str] = set()  # namespaces whose Python kernels only allocate, and call other kernels
STAND_INS: dict[str, Callable[..., Any]] = {}  # for operators that make views, which no fake can


def install(executor: Executor) -> None:
    @guarded
    def run(name: str, args: Any, kwargs: Any) -> Any:
        return executor.run(Call(find_operator(name), args, kwargs))

    def intercept(name: str) -> None:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if name in STAND_INS:
                return STAND_INS[name](*args, **kwargs)
            if _torch.selects_card(keys) and not _runs_as_written(name, executor):
                return run(name, args, kwargs)
            op = _torch.find_overload(name)
            return _torch.continue_below_backend_select(op, keys, args, kwargs)

        namespace = name.partition("::")[0]
        if namespace in _TRUSTED or not _torch.is_dispatched(name):
            return
        if not _torch.has_kernel(name, "BackendSelect"):
            library_for(namespace).impl(name, kernel, "BackendSelect", with_keyset=True)

    @patching.wrap("torch._C:_jit_get_operation")
    def look_up(original: Any, name: str) -> Any:
        operation, overloads = original(name)
        for overload in overloads or ():
            intercept(f"{name}.{overload}" if overload else name)
        return operation, overloads


def _runs_as_written(name: str, executor: Executor) -> bool:
    """Whether the operator's own kernel should run, since it only calls other operators."""
    key = platform().dispatch_key
    has_own = _torch.has_kernel(name, key)
    if _torch.has_kernel(name, "CompositeImplicitAutograd") and not has_own:
        return True
    if _torch.is_triton_op(name):  # its Triton kernels are followed as launches
        return True
    if name.partition("::")[0] in WRAPPERS and _torch.has_python_kernel(name, key):
        return True
    if not executor.evaluator.computes_everything or _torch.has_kernel(name, "CPU"):
        return False
    return _torch.has_python_kernel(name, key if has_own else "CompositeExplicitAutograd")
