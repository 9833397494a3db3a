"""What PyTorch's CUDA kernels return and take, as entries of the registry.

Each rule names the kernel that it models; paths are under aten/src/ATen/native. A structured
operator, such as `mm` or `sum`, does its work in its `out` overload, so its rule is entered there.
"""

from torchkeel.ops.rules import (
    attention,
    behaviour,
    blas,
    convolution,
    copies,
    costs,
    foreach,
    indexing,
    like_arguments,
    limits,
    normalization,
    recurrent,
    reductions,
)

__all__ = [
    "attention",
    "behaviour",
    "blas",
    "convolution",
    "copies",
    "costs",
    "foreach",
    "indexing",
    "like_arguments",
    "limits",
    "normalization",
    "recurrent",
    "reductions",
]
