"""Finds out how the program has set its model up, so that remedies can suit the job."""

import weakref
from collections import Counter
from functools import partial
from typing import Any

from torchkeel.plan.evidence import Setup


class Weights:
    """Knows every module that has parameters, without keeping it alive."""

    def __init__(self) -> None:
        self._modules: dict[int, weakref.ref[Any]] = {}  # by id: a module may not be hashable

    def note_module(self, module: object) -> None:
        self._modules[id(module)] = weakref.ref(module, partial(self._modules.pop, id(module)))

    def describe(self, optimizers: list[str]) -> Setup:
        import torch

        from torchkeel.virtual_gpu import _torch, seam

        by_dtype: Counter[str] = Counter()
        trainable = evaluating = 0
        with _torch.without_torch_function():
            for module in [each() for each in list(self._modules.values())]:
                for weight in _torch.parameters_of(module) if module is not None else ():
                    size = max(weight.numel(), 1)  # ZeRO-3 leaves empty tensors in their place
                    by_dtype[str(weight.dtype).removeprefix("torch.")] += size
                    trainable += size * weight.requires_grad
                    evaluating += size * (not getattr(module, "training", True))
        dtype = max(by_dtype, key=by_dtype.__getitem__, default=None)
        return Setup(
            dtype,
            trainable / max(by_dtype.total(), 1),
            tuple(optimizers),
            records_graph=torch.is_grad_enabled(),
            is_under_autocast=torch.is_autocast_enabled(seam.platform().device_type),
            is_evaluating=2 * evaluating > by_dtype.total(),
        )
