"""What sets each vendor's cards apart, as far as data can say it.

docs/accuracy.md has the sources of the sizes.
"""

from dataclasses import dataclass
from typing import Literal

Backend = Literal["cuda", "rocm", "xpu"]

_MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Platform:
    backend: Backend
    vendor: str
    """In lower case, it is also the name of its folder in virtual_gpu/vendors."""
    device_type: Literal["cuda", "xpu"]
    """That of a `torch.device`. It also chooses the caching allocator and the Python module."""
    process_group: str
    """The back end of `torch.distributed` that serves the cards."""
    visible_devices: tuple[str, ...]
    """The environment variables that hide cards from a process."""
    allocator_variable: str = "PYTORCH_CUDA_ALLOC_CONF"
    """The one that its users set the allocator with."""
    runtime: str
    """This and the next two are the names of its libraries, for reports."""
    convolutions: str
    collectives: str
    context_bytes: tuple[int, int] | None = None
    """The lowest and the typical size of its context, unless the threads decide them."""
    workspace_ratio: int = 2
    """The most that a convolution's workspace takes, in sizes of the call's tensors."""
    communicator_bytes: tuple[int, int] = (688 * _MIB, 688 * _MIB)
    """The typical buffers of a process's first communicator, and of each further one."""
    is_timed: bool = False
    """Whether the model of time was fitted to, and checked on, this vendor's cards."""

    @property
    def dispatch_key(self) -> str:
        return self.device_type.upper()


NVIDIA = Platform(
    backend="cuda",
    vendor="NVIDIA",
    device_type="cuda",
    process_group="nccl",
    visible_devices=("CUDA_VISIBLE_DEVICES",),
    runtime="CUDA",
    convolutions="cuDNN",
    collectives="NCCL",
    is_timed=True,
)
AMD = Platform(
    backend="rocm",
    vendor="AMD",
    device_type="cuda",
    process_group="nccl",
    visible_devices=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    runtime="HIP",
    convolutions="MIOpen",
    collectives="RCCL",
    context_bytes=(150 * _MIB, 370 * _MIB),
    workspace_ratio=5,
    communicator_bytes=(1024 * _MIB, 666 * _MIB),
)
INTEL = Platform(
    backend="xpu",
    vendor="Intel",
    device_type="xpu",
    process_group="xccl",
    visible_devices=("ZE_AFFINITY_MASK",),
    allocator_variable="PYTORCH_ALLOC_CONF",
    runtime="Level Zero",
    convolutions="oneDNN",
    collectives="XCCL",
    context_bytes=(0, 512 * _MIB),
)
PLATFORMS = {platform.backend: platform for platform in (NVIDIA, AMD, INTEL)}
