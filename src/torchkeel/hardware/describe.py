"""Devices and this machine as plain data, for `torchkeel devices` to print or save."""

import dataclasses
from typing import Any

from torchkeel.hardware import probe
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.cpu import detect_cpu, usable_cores
from torchkeel.hardware.host_memory import huge_page_mode, total_memory
from torchkeel.hardware.profile import FEATURES, DeviceProfile


def describe_profile(profile: DeviceProfile) -> dict[str, Any]:
    return _describe_gpu(profile, Capabilities.from_profile(profile))


def describe_machine() -> dict[str, Any]:
    cores, memory = usable_cores(), total_memory()
    host = {
        "usable_cores": cores.cores,
        "usable_cores_source": cores.source,
        "memory_limit_bytes": memory.bytes,
        "memory_limit_source": memory.source,
        "huge_pages": huge_page_mode(),
    }
    try:
        import torch
    except (ImportError, OSError):
        return host | {"torch": None, "instruction_sets": None, "gpus": None}
    cpu = detect_cpu()
    return host | {
        "torch": str(torch.__version__),
        "instruction_sets": sorted(
            cpu.instruction_sets | ({"amx"} if cpu.amx_initialized else set())
        ),
        "gpus": [
            _describe_gpu(found.gpu, found) | {"name": name}
            for kind in probe.GPU_TYPES
            for name in (f"{kind}:{index}" for index in range(probe.usable_gpu_count(kind)))
            if (found := Capabilities.detect(name)).gpu
        ],
    }


def _describe_gpu(gpu: DeviceProfile, capabilities: Capabilities) -> dict[str, Any]:
    return {
        "name": gpu.name,
        "product": gpu.product,
        "kind": gpu.kind or None,
        "backend": gpu.backend,
        "architecture": gpu.architecture,
        "total_memory_bytes": gpu.total_memory,
        "max_allocation_bytes": gpu.max_allocation or None,
        "multi_processor_count": gpu.multi_processor_count or None,
        "shared_memory_per_block_optin_bytes": gpu.shared_memory_per_block_optin or None,
        "shared_memory_per_multiprocessor_bytes": gpu.shared_memory_per_multiprocessor or None,
        "max_threads_per_multi_processor": gpu.max_threads_per_multi_processor or None,
        "tflops": dict(gpu.tflops) or None,
        "memory_gb_per_second": gpu.memory_gb_per_second or None,
        "l2_cache_bytes": gpu.l2_cache or None,
        "power_watts": gpu.power_watts or None,
        "host_gb_per_second": gpu.host_gb_per_second or None,
        "nvlink_gb_per_second": gpu.nvlink_gb_per_second or None,
        "network_gb_per_second": gpu.network_gb_per_second or None,
        "is_integrated": gpu.is_integrated,
        "features": {name: dataclasses.asdict(capabilities.check(name)) for name in FEATURES},
        "price_per_hour": gpu.price_per_hour,
        "aliases": list(gpu.aliases),
        "sources": list(gpu.sources),
        "estimated": list(gpu.estimated),
        "note": gpu.note,
    }
