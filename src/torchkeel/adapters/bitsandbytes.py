"""bitsandbytes, from version 0.46: 4-bit and 8-bit layers, and 8-bit and paged optimizers.

Its CUDA kernels are Python functions that allocate with PyTorch and then call a native library. In
a plan they run as written and only the native calls are skipped, so temporaries such as dequantized
weights are counted. When values are computed, its own CPU kernels do the work.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.base.sizes import format_size
from torchkeel.timing.work import Arithmetic, Product, Sweep, Work
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.events import KernelLaunch
from torchkeel.virtual_gpu.seam import is_on_card, platform

if TYPE_CHECKING:
    import torch

    from torchkeel.virtual_gpu.operators import Call

Kernel = Callable[..., Any]


class _NativeCalls(threading.local):
    latest = ""  # the name of the one that was skipped last


_native_calls = _NativeCalls()


def install_for_plans(gpu: VirtualGpu) -> None:
    _install(gpu, _skip, _launch)


def install_for_computing(gpu: VirtualGpu) -> None:
    _install(gpu, functools.partial(_refuse, gpu), _compute_on_host)
    patching.replace("bitsandbytes.functional:fill", lambda state, value: state.fill_(value))


def _install(gpu: VirtualGpu, call_native: Kernel, run_kernel: Kernel) -> None:
    # Without a description of the card it loads its CPU library, which needs no CUDA.
    patching.replace("bitsandbytes.cuda_specs:get_cuda_specs", lambda: None)
    patching.replace(
        "bitsandbytes.cuda_specs:get_rocm_gpu_arch", lambda: gpu.profile.architecture, optional=True
    )
    if platform().device_type == "xpu":
        _load_cpu_library_for_xpu()
    _replace_native_calls(call_native)
    _adapt_kernels(gpu, run_kernel)
    _serve_paged_state(gpu)


def _load_cpu_library_for_xpu() -> None:
    """Its XPU library needs SYCL, and without any it would choose other kernels."""

    def load_again() -> None:
        module: Any = sys.modules["bitsandbytes.cextension"]
        library = ctypes.CDLL(module.PACKAGE_DIR / "libbitsandbytes_cpu.so")
        patching.replace("bitsandbytes.cextension:lib", module.BNBNativeLibrary(library))

    when_imported("bitsandbytes.cextension", load_again)


def _replace_native_calls(call_native: Kernel) -> None:
    @patching.wrap("bitsandbytes.cextension:BNBNativeLibrary.__getattr__")
    def find_function(original: Kernel, library: object, name: str) -> Any:
        if name == "has_avx512bf16_cpu":  # with which it would download a CPU kernel from the hub
            return lambda: False
        return original(library, name) if "cpu" in name else stand_in(name)

    @functools.cache
    def stand_in(name: str) -> Kernel:
        """With the attributes of a ctypes function, by which Unsloth tells that it has loaded."""
        function = functools.partial(call_native, name)
        vars(function).update(__name__=name, restype=ctypes.c_int, argtypes=None, errcheck=None)
        return function

    patching.replace("bitsandbytes.cextension:BNBNativeLibrary.compiled_with_cuda", True)


def _skip(name: str, *_args: object) -> int:
    _native_calls.latest = name
    return 0  # success


def _refuse(gpu: VirtualGpu, name: str, *_args: object) -> int:
    if name == "cprefetch":  # which changes no value
        return _skip(name)
    raise gpu.findings.refuse(
        f"bitsandbytes' {name}", "it has no CPU kernel; use `torchkeel plan` or a real GPU"
    )


def _adapt_kernels(gpu: VirtualGpu, run_kernel: Kernel) -> None:
    @patching.wrap("bitsandbytes._ops:register_kernel")
    def register_kernel(original: Kernel, name: str, device: str, *args: Any, **kwargs: Any) -> Any:
        register = original(name, device, *args, **kwargs)
        if device in (platform().device_type, "default"):
            _run_as_written(name)
        if device != platform().device_type:
            return register
        return lambda kernel: register(functools.partial(run_kernel, gpu, name, kernel))


def _run_as_written(name: str) -> None:
    """Take the place where the virtual GPU would keep a custom operator's kernel from running."""
    import torch

    from torchkeel.virtual_gpu.kernels.registration import library_for

    library = library_for("bitsandbytes")
    library.impl(name, torch.library.fallthrough_kernel, "BackendSelect", allow_override=True)


def _launch(gpu: VirtualGpu, name: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    from torchkeel.virtual_gpu.operators import Call, find_operator
    from torchkeel.virtual_gpu.tensors import tensors_in

    call = Call(find_operator(name), args, kwargs)
    _native_calls.latest = ""
    results = kernel(*args, **kwargs)
    written = [*call.targets, *tensors_in(results)]
    work = _work_of(name, call, written, _native_calls.latest)
    device = _card_of(call.inputs).index
    gpu.events.emit(KernelLaunch(device, name, call.inputs, written, work=work))
    return results


def _work_of(name: str, call: Call, written: list[torch.Tensor], native: str) -> tuple[Work, ...]:
    """That of the native call. What a kernel leaves to PyTorch's operators is timed already."""
    from torchkeel.ops.costs import precision_of

    if not native:
        return ()
    nbytes = sum(tensor.nbytes for tensor in (*call.inputs, *written))
    if "int8_linear_matmul" in name:  # by cuBLASLt
        *rows, depth = call["A"].shape
        return (Product(math.prod(rows), len(call["B"]), depth, "int8"),)
    if "shapeB" not in call.arguments:
        return (Sweep(nbytes),)
    inputs, (columns, depth) = call["A"], call["shapeB"]
    if "dequantize" in native:  # with many rows, the product is left to `linear`
        return (Sweep(call["B"].nbytes + columns * depth * inputs.element_size()),)
    precision = precision_of(inputs.dtype) if inputs.element_size() == 2 else "float32"
    return (Arithmetic(2 * inputs.numel() * columns, nbytes, precision),)


def _compute_on_host(_gpu: VirtualGpu, name: str, _: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    from torchkeel.virtual_gpu.operators import Call, find_operator
    from torchkeel.virtual_gpu.state.values import host_view
    from torchkeel.virtual_gpu.tensors import map_tensors

    call = Call(find_operator(name), args, kwargs)
    results = call.apply_on("cpu", host_view, call.operator.op)
    return map_tensors(lambda result: result.to(_card_of(call.inputs)), results)


def _card_of(tensors: list[torch.Tensor]) -> torch.device:
    return next(tensor.device for tensor in tensors if is_on_card(tensor))


def _serve_paged_state(gpu: VirtualGpu) -> None:
    """Paged state is in CUDA managed memory, which PyTorch sees as a host tensor, never freed."""
    total = 0

    def get_paged(*shape: int, dtype: Any = None, device: Any = None) -> torch.Tensor:
        import torch

        nonlocal total
        state: Any = torch.empty(shape, dtype=dtype or torch.float32, device="cpu")
        state.is_paged, state.page_deviceid = True, getattr(device, "index", 0)
        total += state.nbytes
        gpu.findings.note(
            "paged_state",
            f"The paged optimizer keeps {format_size(total)} of state in CUDA managed memory, "
            "outside PyTorch's allocator and these figures. It uses the GPU memory that is left "
            "and spills the rest to host RAM, which makes steps slower.",
        )
        return state  # type: ignore[no-any-return]

    patching.replace("bitsandbytes.functional:get_paged", get_paged)
