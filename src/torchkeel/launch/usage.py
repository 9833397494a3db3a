"""One process's use of memory, as an item of `devices` in the JSON of `run`."""

import os
import sys
from pathlib import Path
from typing import Any

from torchkeel.base.ranks import own_node, own_rank
from torchkeel.cpu import limits
from torchkeel.cpu.native import native
from torchkeel.hardware.host_memory import read_counter


def measure_usage(scope: int | None, inherited_bytes: int = 0) -> dict[str, Any]:
    """`scope` is the peak scope that was opened with the heap; None if there is no heap."""
    peak_allocated, peak_reserved = (0, 0) if scope is None else native.scope_peaks(scope)
    stats = native.statistics()
    rss, peak_rss = _status_bytes("VmRSS:"), _status_bytes("VmHWM:")
    return {
        "device": "cpu",
        "pid": os.getpid(),
        "rank": own_rank(),
        "node": own_node(),
        "attempt": None,  # of a rank; only the process that reports can count them
        "program": os.path.basename(sys.argv[0]) if sys.argv else "",
        "peak_allocated_bytes": peak_allocated,
        "peak_reserved_bytes": peak_reserved,
        "inherited_bytes": inherited_bytes,
        "peak_rss_bytes": peak_rss,
        # Two lower bounds: one from the peak, and one from now.
        "outside_heap_bytes": max(peak_rss - peak_reserved, rss - native.resident_bytes(), 0),
        "limit_bytes": limits.current().bytes,
        "num_ooms": stats["num_ooms"],
    }


def virtual_gpu_usages() -> list[dict[str, Any]]:
    """The virtual GPUs that this process used."""
    from torchkeel import virtual_gpu

    gpu = virtual_gpu.active()
    if gpu is None:
        return []
    return [
        {
            "device": f"{gpu.profile.device_type}:{index}",
            "name": gpu.profile.name,
            "pid": os.getpid(),
            "rank": own_rank(),
            "peak_allocated_bytes": gpu.peak_allocated(index),
            "peak_reserved_bytes": gpu.peak_reserved(index),
        }
        for index in range(gpu.device_count)
        if gpu.peak_reserved(index)
    ]


def _status_bytes(key: str) -> int:
    return read_counter(Path("/proc/self/status"), key) * 1024
