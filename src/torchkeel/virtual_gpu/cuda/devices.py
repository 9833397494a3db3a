"""Devices: their number and properties, the current one, and first use."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import card_module, platform

# An A100's, for a profile that has none: programs divide by these.
_USUAL_L2_CACHE = 40 << 20
_USUAL_CLOCK_RATE = 1_410_000
_USUAL_GB_PER_SECOND = 1555


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    is_integrated: int
    gcnArchName: str  # CUDA builds repeat the name here
    uuid: uuid.UUID
    pci_bus_id: int
    L2_cache_size: int
    clock_rate: int  # kHz, like the next
    memory_clock_rate: int
    memory_bus_width: int
    # The same on every NVIDIA card.
    warp_size: int = 32
    max_threads_per_block: int = 1024
    shared_memory_per_block: int = 48 << 10
    regs_per_multiprocessor: int = 65536
    # Not in a profile.
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


Describe = Callable[[DeviceProfile, int], object]
"""Gives the properties of the device with that index."""


def bindings(gpu: VirtualGpu, describe: Describe) -> dict[str, object]:
    first_user: list[int] = []  # the process that started CUDA

    def start() -> None:
        native.hide_real_gpus()  # again, since scripts set CUDA_VISIBLE_DEVICES themselves
        gpu.memory.start()
        first_user.append(os.getpid())
        generator = torch.ops.torchkeel_virtual.default_generator
        generators = tuple(generator(index) for index in range(gpu.device_count))
        properties = [describe(gpu.profile, index) for index in range(gpu.device_count)]
        _torch.finish_card_module(generators, properties.__getitem__)

    def set_device(index: int) -> None:
        if index >= gpu.device_count:
            raise torch.AcceleratorError(f"{platform().dispatch_key} error: invalid device ordinal")
        card_module().init()
        bridge.set_device(index)

    def exchange_device(index: int) -> int:
        if index < 0:
            return -1
        previous: int = bridge.current_device()
        set_device(index)
        return previous

    return {
        "_has_cuda": True,
        "_CudaDeviceProperties": DeviceProperties,
        "_cuda_init": start,
        "_cuda_isInBadFork": lambda: bool(first_user) and first_user[0] != os.getpid(),
        "_cuda_getDeviceCount": lambda: gpu.device_count,
        "_cuda_getDevice": lambda: bridge.current_device(),
        "_cuda_setDevice": set_device,
        "_cuda_exchangeDevice": exchange_device,
        "_cuda_maybeExchangeDevice": lambda index: exchange_device(index),
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_hasPrimaryContext": lambda device: bool(first_user),
        "_cuda_getArchFlags": lambda: gpu.profile.architecture,
        "_cuda_getCompiledVersion": native.cuda_version_number,
    }


def properties_of(profile: DeviceProfile, index: int) -> DeviceProperties:
    major, minor = profile.compute_capability or (0, 0)
    # A profile has only the product of the bus's width and clock, which is what programs want.
    bandwidth = profile.memory_gb_per_second or _USUAL_GB_PER_SECOND
    bus_width = 5120 if profile.nvlink_gb_per_second else 384
    return DeviceProperties(
        name=profile.product,
        major=major,
        minor=minor,
        total_memory=profile.total_memory,
        multi_processor_count=profile.multi_processor_count,
        max_threads_per_multi_processor=profile.max_threads_per_multi_processor,
        shared_memory_per_block_optin=profile.shared_memory_per_block_optin,
        shared_memory_per_multiprocessor=profile.shared_memory_per_multiprocessor,
        is_integrated=int(profile.is_integrated),
        gcnArchName=profile.product,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"torchkeel {profile.name} {index}"),
        pci_bus_id=index,
        L2_cache_size=profile.l2_cache or _USUAL_L2_CACHE,
        clock_rate=_clock_rate(profile),
        memory_clock_rate=round(bandwidth * 1e6 / (2 * bus_width / 8)),
        memory_bus_width=bus_width,
    )


def _clock_rate(profile: DeviceProfile) -> int:
    """The boost clock, at which a data sheet counts two operations for each core and cycle."""
    cores_each = 64 if (7, 0) <= (profile.compute_capability or (0, 0)) <= (8, 0) else 128
    cores, tflops = cores_each * profile.multi_processor_count, profile.tflops.get("float32")
    return round(tflops * 1e9 / (2 * cores)) if cores and tflops else _USUAL_CLOCK_RATE
