"""The private names of PyTorch that the CPU device uses."""

from __future__ import annotations

import contextlib
import sys

TYPE_CHECKING = False  # `run` imports this before the program starts, and typing is slow
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from typing import Any, TypeVar

    import torch

    Function = TypeVar("Function", bound=Callable[..., Any])


def extension_path() -> str:
    """The loaded library through whose dependencies libc10, OpenMP and MKL are found."""
    return str(sys.modules["torch._C"].__file__)


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but without a wrapper, and without a second to import Dynamo."""
    vars(function)["_torchdynamo_disable"] = True  # so it is not inlined into its caller's graph
    with contextlib.suppress(KeyError, AttributeError):  # then Dynamo tries it, and gives up
        frames = sys.modules["torch._C"]._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def counts_changes(tensor: torch.Tensor) -> bool:
    """An inference tensor doesn't. `is_inference` would tell too, but it lets go of the GIL."""
    extension = sys.modules["torch._C"]
    return bool(extension._dispatch_keys(tensor).has(extension.DispatchKey.ADInplaceOrView))


def version_of(tensor: torch.Tensor) -> int:
    """The count of in-place changes to its memory."""
    try:
        if not sys.modules["torch._C"]._has_torch_function_unary(tensor):
            return tensor._version
        with without_overrides():
            return tensor._version
    except RuntimeError:  # it keeps none
        return 0


def without_overrides() -> AbstractContextManager[None]:
    """Keeps our questions to a tensor away from the user's `__torch_function__`."""
    return sys.modules["torch._C"].DisableTorchFunction()  # type: ignore[no-any-return]


def is_any_autocast_enabled() -> bool:
    return sys.modules["torch._C"]._is_any_autocast_enabled()  # type: ignore[no-any-return]


def default_device_mode() -> object | None:
    """What `torch.set_default_device` or `with torch.device(...)` has put on this thread."""
    extension = sys.modules["torch._C"]
    if not (count := extension._len_torch_function_stack()):
        return None
    from torch.utils._device import DeviceContext

    modes = map(extension._get_function_stack_at, reversed(range(count)))
    return next((mode for mode in modes if isinstance(mode, DeviceContext)), None)


def push_mode(mode: object) -> Callable[[], object]:
    """Returns the function that pops it. Entering the mode would write to a global of PyTorch's."""
    extension = sys.modules["torch._C"]
    extension._push_on_torch_function_stack(mode)
    return extension._pop_torch_function_stack  # type: ignore[no-any-return]


def stock_default_stream() -> object:
    return sys.modules["torch.cpu"]._default_cpu_stream
