"""Results that take their shape from an argument, where PyTorch has no fake that fits CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops.rules.common import results_of

# The position of the argument that each result is shaped like.
_SHAPED_LIKE = {
    "_logcumsumexp": [0],
    "_masked_softmax": [0],
    "_masked_softmax_backward": [0],
    "_sample_dirichlet": [0],
    "_dirichlet_grad": [0],
    "_standard_gamma_grad": [0],
    "binomial": [0],
    "_ctc_loss_backward": [1],
    "fractional_max_pool3d_backward": [1],
    "multi_margin_loss_backward": [1],
    "multilabel_margin_loss_backward": [1],
    "mish_backward": [1],  # its composite kernel has temporaries that the CUDA one lacks
    "cudnn_grid_sampler_backward": [0, 1],
}


def _like(positions: list[int]) -> Callable[..., Any]:
    def rule(*args: Any, **_options: Any) -> Any:
        results = tuple(torch.empty_like(args[position]) for position in positions)
        return results if len(results) > 1 else results[0]

    return rule


for _name, _positions in _SHAPED_LIKE.items():
    results_of(_name)(_like(_positions))


@results_of("cudnn_grid_sampler")
def grid_sampler(input: Tensor, grid: Tensor) -> Tensor:
    """cudnn/GridSampler.cpp"""
    return input.new_empty(*input.shape[:2], *grid.shape[1:3])


@results_of("native_dropout")
def dropout(self: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """native_dropout_cuda, in cuda/Dropout.cu"""
    return torch.empty_like(self), torch.empty_like(self, dtype=torch.bool)
