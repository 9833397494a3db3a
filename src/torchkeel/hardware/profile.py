"""What we know of one GPU, whether a data file or the driver told us."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchkeel.hardware.platforms import PLATFORMS, Backend, Platform

FEATURES = (
    "bf16",
    "tf32",
    "fp8",
    "mx_gemm",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
KINDS = ("data-center", "workstation", "desktop", "laptop", "slice", "embedded")
PRECISIONS = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8")

_SM = re.compile(r"sm_([1-9]\d?)(\d)", re.ASCII)
_GFX = re.compile(r"gfx([1-9]\d?)(\d)[0-9a-f]", re.ASCII)
_XE = re.compile(r"xe\d?(-[a-z]+)?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """One device as PyTorch sees it. Sizes are in bytes, and 0 stands for an unknown figure."""

    name: str
    """Our short name, such as "a100-80gb"."""
    product: str
    """What `get_device_name()` returns."""
    kind: str = ""
    """One of KINDS, if it is known. A slice is a MIG instance."""
    architecture: str
    """Such as "sm_80" (NVIDIA), "gfx942" (AMD) or "xe-hpc" (Intel)."""
    total_memory: int
    """The `total_memory` of the device's properties, which is less than the box says."""
    max_allocation: int = 0
    """The most that one allocation can have, if that is less."""
    multi_processor_count: int = 0
    """SMs, AMD's compute units or Intel's Xe cores."""
    shared_memory_per_block_optin: int = 0
    """The most shared memory that one block of a kernel can ask for."""
    shared_memory_per_multiprocessor: int = 0
    max_threads_per_multi_processor: int = 0
    tflops: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The data sheet's peak for each of PRECISIONS that it gives, without sparsity."""
    memory_gb_per_second: float = 0
    l2_cache: int = 0
    power_watts: float = 0
    host_gb_per_second: float = 0
    """This and the other links are in one direction."""
    nvlink_gb_per_second: float = 0
    network_gb_per_second: float = 0
    """One card's share of the network between nodes."""
    is_integrated: bool = False
    """Whether the GPU shares its memory with the host."""
    features: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """What the device declares about itself. It wins over the rule for the architecture."""
    price_per_hour: float | None = None
    """What the user pays for one. Our own profiles have none."""
    aliases: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    estimated: tuple[str, ...] = ()
    """The fields whose figures no source confirms."""
    note: str = ""

    @property
    def backend(self) -> Backend:
        if self.architecture.startswith("sm_"):
            return "cuda"
        return "rocm" if self.architecture.startswith("gfx") else "xpu"

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.backend]

    @property
    def device_type(self) -> str:
        """The type of its `torch.device`. ROCm builds of PyTorch say "cuda" too."""
        return self.platform.device_type

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        """(major, minor) of an NVIDIA GPU; None for the others, whose numbers mean other things."""
        match = _SM.fullmatch(self.architecture)
        return (int(match[1]), int(match[2])) if match else None


def is_architecture(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (_SM, _GFX, _XE))
