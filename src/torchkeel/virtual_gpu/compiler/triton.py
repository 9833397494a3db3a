"""Triton without a driver: queries answer from the profile, and kernels are never built."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.base.errors import refused_by_card
from torchkeel.ops.rules.limits import MAX_GRID_HEIGHT
from torchkeel.virtual_gpu.compiler import interpreter, launches
from torchkeel.virtual_gpu.events import KernelLaunch
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

_TUNING_BUFFER_BYTES = 256 << 20  # what `triton.testing.do_bench` allocates to flush the L2 cache
_TIME_CONFIG = "triton.runtime.autotuner:Autotuner._bench"

Describe = Callable[[Any, dict[str, Any], list[int]], KernelLaunch]  # kernel, arguments and grid


def install_for_plans(gpu: VirtualGpu) -> None:
    @patching.wrap(_TIME_CONFIG)
    def time_config(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.do_bench = _time_once
        return original(tuner, *args, **kwargs)

    _install(gpu, launches.describe)


def install_for_computing(gpu: VirtualGpu) -> None:
    def describe(kernel: Any, arguments: dict[str, Any], sizes: list[int]) -> KernelLaunch:
        launch = launches.describe(kernel, arguments, sizes)
        launch.compute = interpreter.computer(kernel, arguments, launch, gpu.findings)
        return launch

    interpreter.install()
    patching.replace(_TIME_CONFIG, lambda *args, **kwargs: _time_once(lambda: None))
    _install(gpu, describe)


def _install(gpu: VirtualGpu, describe: Describe) -> None:
    patching.replace("triton.backends.nvidia.driver:CudaUtils", lambda: _DriverUtils(gpu))
    patching.replace("triton.backends.amd.driver:HIPUtils", lambda: _DriverUtils(gpu))
    # Where it finds no driver, Unsloth runs `ldconfig` to repair the machine.
    patching.replace("triton.backends.nvidia.driver:libcuda_dirs", list)
    launch = functools.partial(_launch, gpu, describe)

    @patching.wrap("triton.runtime.jit:JITFunction.run")
    def run(_original: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kw: Any) -> Any:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kw)
        if not warmup:
            launch(kernel, grid, *args, **kw)
        return _UnbuiltKernel(gpu, kernel, launch)

    @patching.wrap("triton.runtime.autotuner:Autotuner.check_disk_cache", optional=True)
    def never_on_disk(_original: Any, _tuner: Any, _key: Any, _configs: Any, tune: Any) -> bool:
        tune()
        return False


def _launch(
    gpu: VirtualGpu, describe: Describe, kernel: Any, grid: Any, /, *args: Any, **kwargs: Any
) -> None:
    parameters = kernel.signature.parameters  # other keywords are options, such as num_warps
    bound = kernel.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in parameters})
    bound.apply_defaults()
    arguments = bound.arguments
    sizes = [int(size) for size in (grid(arguments) if callable(grid) else grid)]
    if not all(sizes):
        return
    if max(sizes[1:], default=0) > MAX_GRID_HEIGHT:
        raise refused_by_card(RuntimeError("Triton Error [CUDA]: invalid argument"))
    gpu.events.emit(describe(kernel, arguments, sizes))


def _time_once(call: Callable[[], object], **_options: object) -> list[float]:
    """Allocates what timing a kernel would. All configurations tie, so the first one wins."""
    call()
    flush = torch.empty(_TUNING_BUFFER_BYTES, dtype=torch.uint8, device=platform().device_type)
    call()
    del flush
    return [1.0, 1.0, 1.0]  # three quantiles


class _UnbuiltKernel:
    """What a launch or `warmup` returns. Programs read it to choose their grid."""

    n_regs = 32  # few enough that registers never limit the occupancy
    n_spills = 0
    n_max_threads = 1024
    metadata = SimpleNamespace(shared=1)  # not 0, since programs divide by it

    def __init__(self, gpu: VirtualGpu, kernel: Any, launch: Callable[..., None]) -> None:
        self._gpu, self._kernel, self._launch = gpu, kernel, launch
        self.name = kernel.__name__

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return functools.partial(self._launch, self._kernel, grid)

    @property
    def asm(self) -> None:
        raise self._gpu.findings.refuse(
            f"the machine code of the Triton kernel {self.name}", "kernels are not built"
        )


class _DriverUtils:
    """Stands for the C module through which Triton calls libcuda."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._findings = gpu.findings

    def get_device_properties(self, device: int) -> dict[str, Any]:
        properties: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "arch": properties.gcnArchName,
            "warpSize": properties.warp_size,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
        }

    def __getattr__(self, name: str) -> Callable[..., None]:
        def refuse(*_args: object) -> None:
            raise self._findings.refuse(
                f"Triton's driver call {name}",
                "only kernels launched as `kernel[grid](...)` are followed, not prebuilt ones",
            )

        return refuse
