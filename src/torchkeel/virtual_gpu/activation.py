"""Puts the virtual GPU in place as the program imports torch."""

import atexit
import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.base.import_hook import before_import, when_imported
from torchkeel.base.shutdown import wait_for_idle_threads
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_core import require_core
from torchkeel.hardware.catalog import find_profile
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu import seam
from torchkeel.virtual_gpu.bridge import build, native
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.memory import Memory

_active: VirtualGpu | None = None


def active() -> VirtualGpu | None:
    """The virtual GPU of this process, if it has one."""
    return _active


def prepare(conf: str | None) -> None:
    """Check the settings, and build the bridge, for processes yet to be started."""
    _checked_settings(conf)
    build.bridge_library(_torch_folder())


def activate(
    profile: DeviceProfile | str,
    *,
    compute_values: bool,
    device_count: int = 1,
    conf: str | None = None,
    context_bytes: int = 0,
    keep_going: bool = False,
    record: bool = False,
    max_entries: int | None = None,
) -> VirtualGpu:
    """Give this process a virtual GPU for good. Call it before torch is imported.

    compute_values: run every kernel on the CPU, and not only those on small tensors.
    conf: allocator settings; by default those in the environment when the GPU is first used.
    context_bytes: memory that the driver keeps from the allocator on each device.
    keep_going: note the first overflow of each device, then let it grow past its memory.
    record: keep the allocation history, with Python frames, for `snapshot`.
    max_entries: how many of each device's latest events `record` keeps; by default all.
    """
    global _active
    if isinstance(profile, str):
        profile = find_profile(profile)
    if not 1 <= device_count <= native.MAX_DEVICES:
        raise UsageError(f"there can be 1 to {native.MAX_DEVICES} virtual GPUs, not {device_count}")
    settings = _checked_settings(conf)
    _check_process()
    build.bridge_library(_torch_folder())

    seam.choose(profile.platform)
    findings = Findings()
    memory = Memory(
        profile,
        findings,
        device_count=device_count,
        settings=settings,
        context_bytes=context_bytes,
        keep_going=keep_going,
        record=record,
        max_entries=max_entries,
    )
    gpu = _active = VirtualGpu(compute_values, memory, findings)
    if profile.backend == "cuda":  # a program may ask it before it imports torch
        _vendors("nvml").install(gpu)
    before_import("torch._C", lambda: _plug_in(gpu))
    before_import("torch.cuda", lambda: _install_bindings(gpu))
    install = _install_for_computing if compute_values else _install_for_plans
    when_imported("torch", lambda: install(gpu))
    when_imported("torch", lambda: atexit.register(wait_for_idle_threads, "pt_autograd_"))
    return gpu


def _check_process() -> None:
    if sys.platform != "linux":
        raise UnsupportedError("the virtual GPU needs Linux")
    if _active is not None:
        raise UsageError(f"this process already has a virtual GPU ({_active.profile.name})")
    if "torch" in sys.modules:
        raise UnsupportedError(
            "torch was imported too early: the virtual GPU must be in place first. "
            "Start the program as `torchkeel run --virtual-gpu NAME ...`"
        )


def _checked_settings(conf: str | None) -> Settings | None:
    require_core()
    Settings.from_environment(os.environ)  # a mistake in it is better reported now than mid-run
    return None if conf is None else Settings.parse(conf)


def _torch_folder() -> Path:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise UnsupportedError("the virtual GPU needs PyTorch; install it with `pip install torch`")
    return Path(spec.origin).parent


def _plug_in(gpu: VirtualGpu) -> None:
    folder = _torch_folder()
    native.load(folder, build.bridge_library(folder), gpu.device_count)


def _vendors(module: str) -> Any:
    return importlib.import_module(
        f"{__package__}.vendors.{seam.platform().vendor.lower()}.{module}"
    )


def _install_bindings(gpu: VirtualGpu) -> None:
    from torchkeel.virtual_gpu import _torch

    _torch.set_bindings(_vendors("surface").bindings(gpu))


def _install_for_computing(gpu: VirtualGpu) -> None:
    from torchkeel.virtual_gpu import compiler, kernels

    kernels.install_for_computing(gpu, _vendors("kernels").VENDOR)
    _vendors("surface").patch(gpu)
    compiler.install_for_computing(gpu)


def _install_for_plans(gpu: VirtualGpu) -> None:
    from torchkeel.virtual_gpu import compiler, kernels
    from torchkeel.virtual_gpu.cuda import pluggable

    kernels.install_for_plans(gpu, _vendors("kernels").VENDOR)
    _vendors("surface").patch(gpu)
    pluggable.refuse_plugins(gpu)
    compiler.install_for_plans(gpu)
