"""torchvision's `nms`, and the sampling of regions in its R-CNN models.

Its RoI operators and `deform_conv2d` bring their own shape rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu

if TYPE_CHECKING:
    from torch import Tensor

_BOXES_PER_WORD = 64


def install(gpu: VirtualGpu) -> None:
    when_imported("torchvision", _register)


def bound_samples(gpu: VirtualGpu) -> None:
    """The heads train on a limited sample of the proposals, and only a part of it is foreground.

    Unknown masks would select every proposal for both, so we take the model's own limits.
    """
    heads = "torchvision.models.detection.roi_heads:RoIHeads"

    @patching.wrap(f"{heads}.subsample")
    def subsample(original: Callable[..., Any], self: Any, labels: Any) -> list[Tensor]:
        limit = self.fg_bg_sampler.batch_size_per_image
        return [indices[:limit] for indices in original(self, labels)]

    @patching.wrap(f"{heads}.select_training_samples")
    def select(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        proposals, matches, labels, targets = original(self, *args, **kwargs)
        if any(map(gpu.holds_invented_values, labels)):
            sampler = self.fg_bg_sampler
            most = int(sampler.batch_size_per_image * sampler.positive_fraction)
            labels = [each.new_zeros(each.shape) for each in labels]
            for each in labels:
                each[:most] = 1
            gpu.findings.guess("size", f"{most} foreground regions an image, the model's limit")
        return proposals, matches, labels, targets


def _register() -> None:
    import torch

    from torchkeel import ops

    def keep_all(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
        """torchvision's own rule gives no upper bound."""
        count = (
            torch.library.get_ctx().new_dynamic_size(max=len(boxes))
            if len(boxes) > 1
            else len(boxes)
        )
        return boxes.new_empty(count, dtype=torch.long)

    entry = ops.registry.find("torchvision::nms")
    entry.fake_impl.register(keep_all)
    entry.scratch.register(_nms_scratch)


def _nms_scratch(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Iterator[int]:
    """nms_kernel, in torchvision/csrc/ops/cuda/nms_kernel.cu"""
    count = len(boxes)
    yield 8 * count  # the order of the scores
    yield boxes.nbytes  # the boxes in that order
    yield 8 * count * -(-count // _BOXES_PER_WORD)  # a bit for each pair that overlaps
