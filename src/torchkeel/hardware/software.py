"""The libraries that PyTorch drives a GPU with."""

import os
import re
from dataclasses import dataclass

Version = tuple[int, ...]
ABSENT = (0, 0)  # as in PyTorch: it compares below every real version


@dataclass(frozen=True, kw_only=True)
class Software:
    """What a build of PyTorch brings. A library that it lacks has the version (0, 0)."""

    cuda: Version = ABSENT
    cudnn: Version = ABSENT
    rocm: Version = ABSENT
    magma: Version = ABSENT
    flash_attention: bool = True
    """Whether its kernels are built in. They aren't on Windows."""
    experimental_rocm_attention: bool = False


def detect_software() -> Software:
    return Software(
        cuda=cuda_version(),
        cudnn=cudnn_version(),
        rocm=rocm_version(),
        magma=magma_version(),
        flash_attention=_has_flash_attention(),
        experimental_rocm_attention=experimental_rocm_attention(),
    )


def experimental_rocm_attention() -> bool:
    return os.environ.get("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") == "1"


def cuda_version() -> Version:
    """The CUDA that PyTorch was built with, such as (12, 8)."""
    import torch

    return _leading_numbers(torch.version.cuda)


def rocm_version() -> Version:
    """The ROCm that PyTorch was built with, such as (7, 0, 51831)."""
    import torch

    return _leading_numbers(torch.version.hip)


def magma_version() -> Version:
    """The MAGMA that PyTorch was built with, such as (2, 6, 1)."""
    import torch

    return _leading_numbers(torch.__config__.show().partition("Magma ")[2])


def cudnn_version() -> Version:
    """The cuDNN that PyTorch can use, such as (9, 10, 2). On ROCm there is none."""
    import torch

    if torch.version.hip:  # torch.backends.cudnn then reports MIOpen's version
        return ABSENT
    try:
        number = torch.backends.cudnn.version()  # type: ignore[no-untyped-call, unused-ignore]
    except RuntimeError:  # the library that was found suits neither this build nor this card
        return ABSENT
    if not number:
        return ABSENT
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)
    return (major, *divmod(rest, 100))


def _has_flash_attention() -> bool:
    import torch

    if torch.version.xpu:  # PyTorch's own probe knows only CUDA and ROCm
        return _leading_numbers(torch.__version__) >= (2, 10)
    return torch.backends.cuda.is_flash_attention_available()


def _leading_numbers(text: str | None) -> Version:
    match = re.match(r"\d+(\.\d+)*", text or "")
    return tuple(map(int, match[0].split("."))) if match else ABSENT
