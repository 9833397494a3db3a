"""The memory that no counter shows. Each is a range; docs/accuracy.md has the sources."""

from typing import NamedTuple

from torchkeel.gpu_allocator.replay.what_if import CONTEXT_ALLOWANCE
from torchkeel.hardware.profile import DeviceProfile

_MIB = 1 << 20
_STACK_BYTES = 1024  # the driver sets this aside for each thread that the card can hold at once
_DEFAULT_THREADS = 108 * 2048  # an A100's, for a profile that doesn't say


class Allowance(NamedTuple):
    name: str
    low: int
    typical: int
    high: int


def context_allowance(profile: DeviceProfile) -> Allowance:
    """The driver's context, with the kernels and handles of the libraries."""
    threads = profile.multi_processor_count * profile.max_threads_per_multi_processor
    stacks = (threads or _DEFAULT_THREADS) * _STACK_BYTES
    by_threads = threads * _STACK_BYTES + 48 * _MIB, 2 * stacks + 64 * _MIB
    low, typical = profile.platform.context_bytes or by_threads
    return Allowance("context", low, typical, max(CONTEXT_ALLOWANCE, 4 * stacks))


def allowances(profile: DeviceProfile, cudnn_call_bytes: int, nccl_groups: int) -> list[Allowance]:
    """Those that apply to a program."""
    found, platform = [context_allowance(profile)], profile.platform
    if cudnn_call_bytes:
        # When a workspace doesn't fit, PyTorch tries slower algorithms that need less.
        most = platform.workspace_ratio * cudnn_call_bytes
        found.append(Allowance("cudnn", 0, cudnn_call_bytes, most))
    if nccl_groups:
        first, further = platform.communicator_bytes
        typical = first + (nccl_groups - 1) * further
        found.append(Allowance("nccl", 0, typical, nccl_groups * 2048 * _MIB))
    return found
