"""What the CPU can do, and how much of it this process may use."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchkeel.hardware import _torch
from torchkeel.hardware.cgroups import Cgroup, as_number, enclosing_cgroups, read_lines
from torchkeel.hardware.host_memory import total_memory

INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx512": "AVX-512",
    "avx512_bf16": "AVX-512 BF16",
    "vnni": "AVX-512 VNNI",
    "amx_tile": "AMX tiles",
    "amx_fp16": "AMX FP16",
    "arm_bf16": "Arm's BF16 extension",
}


class UsableCores(NamedTuple):
    cores: int
    source: str


@dataclass(frozen=True, kw_only=True)
class Cpu:
    instruction_sets: frozenset[str]
    amx_initialized: bool
    """Whether the operating system lets this process use AMX, which a CPU may have in vain."""
    usable_cores: int
    usable_cores_source: str
    total_memory: int
    total_memory_source: str


def detect_cpu() -> Cpu:
    import torch

    sets = _torch.x86_instruction_sets()
    if hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("bf16"):
        sets.add("arm_bf16")
    cores, memory = usable_cores(), total_memory()
    return Cpu(
        instruction_sets=frozenset(sets),
        amx_initialized="amx_tile" in sets and _torch.initialize_amx(),
        usable_cores=cores.cores,
        usable_cores_source=cores.source,
        total_memory=memory.bytes,
        total_memory_source=memory.source,
    )


def usable_cores(root: Path = Path("/")) -> UsableCores:
    """The logical cores that can work at once under the affinity mask and the cgroup quotas."""
    limits = [UsableCores(os.cpu_count() or 1, "all of the host's")]
    if hasattr(os, "sched_getaffinity"):
        limits.append(UsableCores(len(os.sched_getaffinity(0)), "the process's CPU affinity"))
    for group in enclosing_cgroups("cpu", root):
        if quota := _quota(group):
            # Rounded down: a thread more than the quota feeds gets the whole process throttled.
            source = f"the quota of {quota:g} CPUs of cgroup {group.directory}"
            limits.append(UsableCores(max(1, math.floor(quota)), source))
    return min(limits, key=lambda limit: limit.cores)


def _quota(group: Cgroup) -> float | None:
    files = ["cpu.max"] if group.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    match " ".join(line for file in files for line in read_lines(group.directory / file)).split():
        case [quota, period] if as_number(quota) and as_number(period):
            return as_number(quota) / as_number(period)
    return None  # "max" in v2, and -1 in v1
