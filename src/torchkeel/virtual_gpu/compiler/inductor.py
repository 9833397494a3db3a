"""Lets Inductor compile for the profile's card, and runs the wrapper that it generates.

The wrapper allocates, reuses and frees every buffer itself. Only its kernels are skipped.
"""

from types import SimpleNamespace
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu.compiler import launches, tuning, work
from torchkeel.virtual_gpu.gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:
    # The original calls CUDA's allocator, and not the registered one.
    patching.replace("torch:_C._dynamo.guards._empty_strided_cuda", _empty_strided_cuda)
    # With nothing to build, worker processes would only cost time and RAM.
    patching.replace("torch._inductor.async_compile:get_compile_threads", lambda: 1)
    patching.replace(
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner.precompile",
        lambda *_args, **_kwargs: None,
    )

    @patching.wrap("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run")
    def run(_original: Any, tuner: Any, /, *args: Any, stream: int, **kwargs: Any) -> None:
        kernel = tuner.fn
        arguments = {**dict(zip(_passed_names(tuner), args, strict=False)), **kwargs}
        if not tuner.launchers:
            tuning.tune_kernel(tuner, arguments)
            # Inductor reads the winner's when it times fusions and combo kernels.
            tuner.launchers = [SimpleNamespace(config=tuner.configs[0], n_regs=32, n_spills=0)]
        launch = launches.describe(kernel, arguments)
        launch.stream = stream
        launch.bytes_moved = work.bytes_moved(kernel, arguments)
        launch.flops = work.template_flops(gpu, kernel, arguments)
        launch.flops_are_a_bound = work.has_unknown_mask(gpu, arguments)
        gpu.events.emit(launch)

    @patching.wrap("torch._inductor.graph:GraphLowering.codegen_with_cpp_wrapper")
    def cpp_wrapper(original: Any, graph: Any) -> Any:
        if "cuda" not in graph.device_types:
            return original(graph)
        raise gpu.findings.refuse(
            "Inductor's C++ wrapper",
            "it calls CUDA directly. Plan without `cpp_wrapper` or AOTInductor: the Python "
            "wrapper allocates the same buffers",
        )


def _empty_strided_cuda(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _passed_names(tuner: Any) -> list[str]:
    """The parameters that the wrapper passes. Those that tuning chooses are left out."""
    chosen = tuner.configs[0].kwargs
    return [name for name in tuner.fn.arg_names if name not in chosen]
