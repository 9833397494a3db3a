"""Results whose size depends on values that we don't have. They get the largest size possible."""

from typing import Any

import torch

from torchkeel.ops.rules.common import describe, overloads_of
from torchkeel.virtual_gpu import cpu_kernels
from torchkeel.virtual_gpu.cpu_kernels.seeds import seeded
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.values import (
    BLANK,
    INDEX_BYTES,
    INVENTED,
    Unknown,
    Values,
    is_real_valued,
)
from torchkeel.virtual_gpu.tensors import tensors_in


def guess(call: Call, values: Values, findings: Findings) -> Any:
    """The results, as CPU tensors, or as meta tensors where they would be too large."""
    assert call.operator.traits.upper_bound is not None
    results = call.operator.traits.upper_bound(call, values)
    if call.arguments.get("output_size") is None:
        first = tensors_in(results)[0]
        findings.guess(
            "size", f"{call.operator.family} of unknown values, sized {list(first.shape)}"
        )
    return results


def state_of(result: torch.Tensor) -> Unknown:
    return BLANK if result.is_meta else INVENTED


def was_sized_by_guess(call: Call, values: Values) -> bool:
    """Whether the call indexes by an unknown mask, whose made-up bytes select fewer elements."""
    if not call.operator.traits.takes_masks:
        return False
    masks = [index for index in tensors_in(call["indices"]) if index.element_size() == 1]
    return any(map(values.state, masks))


def _nonzero(call: Call, values: Values) -> torch.Tensor:
    source = call["self"]
    if source.numel() * source.dim() * 8 > INDEX_BYTES:
        return torch.empty(source.dim(), source.numel(), dtype=torch.int64, device="meta").t()
    if values.is_blank(source):
        return torch.ones(source.shape, dtype=torch.bool, device="cpu").nonzero()
    # What the invented values select comes first: programs search a sequence by `nonzero()[0]`.
    selected = values.readable(source) != 0
    return torch.cat([selected.nonzero().t(), (~selected).nonzero().t()], dim=1).t()


def _unique(call: Call, values: Values) -> Any:
    source = call["self"]
    if not is_real_valued(source) and not values.is_blank(source):
        # Made-up indices are spread as widely as they can be, and distinct ones would be invalid.
        return cpu_kernels.compute_unshaped(call)
    dim = call.arguments.get("dim")
    count = source.numel() if dim is None else source.size(dim)

    def indices(wanted: str, *size: int) -> torch.Tensor:
        size = size if call.arguments.get(wanted) else (0,)
        return torch.empty(size, dtype=torch.int64, device="meta")

    results = (
        torch.empty(count if dim is None else source.shape, dtype=source.dtype, device="meta"),
        indices("return_inverse", *(source.shape if dim is None else [count])),
        indices("return_counts", count),
    )
    return results[: len(call.operator.returned)]


def _from_stand_ins(call: Call, values: Values) -> Any:
    """These sizes have no bound, so they follow from the made-up values."""
    total = call.arguments.get("output_size")
    if total is not None:
        return torch.empty(total, dtype=call["repeats"].dtype, device="meta")
    return cpu_kernels.compute_unshaped(call, values.readable)


def _least_squares(call: Call, values: Values) -> Any:
    """There are residuals only if the matrix has full rank, which a random one has."""

    def noise(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device="cpu").normal_(generator=seeded(0))

    return cpu_kernels.compute_unshaped(call, noise)


describe(overloads_of("nonzero"), upper_bound=_nonzero)
describe(overloads_of("_unique", "_unique2", "unique_dim"), upper_bound=_unique)
describe(overloads_of("unique_consecutive", "unique_dim_consecutive"), upper_bound=_unique)
describe(overloads_of("linalg_lstsq"), upper_bound=_least_squares)
describe(overloads_of("bincount", "repeat_interleave"), upper_bound=_from_stand_ins)
