"""Twin models for testing a GradScaler: train one with it and one without, then compare them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from torchkeel.testing.devices import capabilities

_WIDTH = 8
_STEPS = 4


class ScalingTwins(NamedTuple):
    mod_control: nn.Module
    mod_scaling: nn.Module
    opt_control: Optimizer
    opt_scaling: Optimizer


class ScalingCase(NamedTuple):
    mod_control: nn.Module
    mod_scaling: nn.Module
    opt_control: Optimizer
    opt_scaling: Optimizer
    data: list[tuple[torch.Tensor, torch.Tensor]]
    loss_fn: nn.Module
    skip_iter: int
    """The step whose gradients the test makes infinite, so that the scaler must skip it."""


def create_scaling_models_optimizers(
    device: torch.device | str | None = None,
    optimizer_ctor: Callable[..., Optimizer] = SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> ScalingTwins:
    """Two small models with equal weights, each with its optimizer, on the GPU if there is one."""
    layers = (nn.Linear(_WIDTH, _WIDTH) for _ in range(2))
    control = nn.Sequential(*layers).to(device or capabilities().device_type)
    scaling = copy.deepcopy(control)
    options = {"lr": 1.0, **(optimizer_kwargs or {})}
    optimizers = (optimizer_ctor(model.parameters(), **options) for model in (control, scaling))
    return ScalingTwins(control, scaling, *optimizers)


def create_scaling_case(
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    optimizer_ctor: Callable[..., Optimizer] = SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> ScalingCase:
    """The twins, with four batches of `dtype` and a loss. The weights stay float32."""
    device = device or capabilities().device_type

    def batch() -> torch.Tensor:
        return torch.randn(_WIDTH, _WIDTH, dtype=dtype, device=device)

    data = [(batch(), batch()) for _ in range(_STEPS)]
    twins = create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs)
    return ScalingCase(*twins, data=data, loss_fn=nn.MSELoss(), skip_iter=2)
