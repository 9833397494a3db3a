"""flash-attn's kernels as operators. Results and scratch follow csrc/flash_attn/flash_api.cpp."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel import ops, virtual_gpu
from torchkeel.adapters.flash_attn import reference, runs_on
from torchkeel.base.errors import UnsupportedError, refused_by_card
from torchkeel.hardware.platforms import NVIDIA
from torchkeel.ops.costs import precision_of
from torchkeel.ops.rules.common import FLOAT, Needs, divide_up, round_up
from torchkeel.ops.rules.costs import attention_density
from torchkeel.ops.rules.limits import check_grid
from torchkeel.timing.work import Attention
from torchkeel.virtual_gpu.seam import platform

_SCORING = "float scale, int left, int right, float softcap, Tensor? slopes"
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? starts_q, Tensor? starts_k, SymInt longest_q, "
    f"SymInt longest_k, Tensor? pages, float dropout, {_SCORING}"
)
_MAX_WIDTH = 256
_MAX_SPLITS = 128

_library = torch.library.Library("torchkeel_flash_attn", "DEF")


def refuse(name: str, reason: str) -> UnsupportedError:
    return _gpu().findings.refuse(f"flash-attn's {name}", reason)


def _gpu() -> virtual_gpu.VirtualGpu:
    gpu = virtual_gpu.active()
    assert gpu
    return gpu


def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Refuses what the real kernels refuse."""
    if not runs_on(_gpu()):
        raise refused_by_card(RuntimeError("FlashAttention only supports Ampere GPUs or newer."))
    if platform() is not NVIDIA:
        text = f"flash-attn's buffers follow its kernels for NVIDIA, not {platform().vendor}'s."
        _gpu().findings.note("flash_attn_borrowed", text)
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("FlashAttention needs q, k and v to be all fp16 or all bf16")
    if q.size(-1) > _MAX_WIDTH or k.size(-1) != q.size(-1) or k.shape != v.shape:
        raise RuntimeError(f"FlashAttention needs equal head dimensions of at most {_MAX_WIDTH}")
    if q.size(-2) % k.size(-2):
        raise RuntimeError("FlashAttention needs the key heads to divide the query heads")
    *batch, length, heads, _width = q.shape
    return torch.empty_like(q), q.new_empty((*batch, heads, length), dtype=torch.float32)


def _forward_results(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    starts_q = args[2]
    check_grid(len(q) if starts_q is None else len(starts_q) - 1, q.size(-2))
    return *_results(q, *args), q.new_empty(2, dtype=torch.int64)


def _forward_scratch(q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor | None, *rest: Any) -> Needs:
    """mha_fwd, and mha_varlen_fwd, which splits the keys only to decode with grouped queries."""
    _, longest_q, longest_k, _, dropout, *scoring = rest
    if dropout:
        return
    if starts_q is None:
        yield from _split_scratch(len(q), q.size(1), k.size(1), q, k, 0, scoring)
    elif longest_q == 1 and q.size(-2) > k.size(-2):
        yield from _split_scratch(len(starts_q) - 1, 1, longest_k, q, k, 0, scoring)


def _cache_scratch(q: Tensor, k_cache: Tensor, *rest: Any) -> Needs:
    """mha_fwd_kvcache"""
    pages, splits, *scoring = rest[9:]
    keys = k_cache.size(1) * (1 if pages is None else pages.size(1))
    yield from _split_scratch(len(q), q.size(1), keys, q, k_cache, splits, scoring)


def _split_scratch(
    batch: int, queries: int, keys: int, q: Tensor, k: Tensor, splits: int, scoring: list[Any]
) -> Needs:
    """set_params_splitkv: when there are too few queries to fill the card, the keys are split."""
    heads, width = q.shape[-2:]
    _, left, _, _, slopes = scoring
    if queries == 1 and left < 0 and slopes is None:  # a group's heads become its queries
        queries, heads = heads // k.size(-2), k.size(-2)
    key_blocks = divide_up(keys, 256 if width <= 64 else 128 if width <= 128 else 64)
    splits = splits or _split_count(batch * heads * divide_up(queries, 64), key_blocks)
    if splits > 1:
        rows = splits * batch * heads * queries
        yield from (rows * FLOAT, rows * _rounded_width(q) * FLOAT)


def _split_count(query_blocks: int, key_blocks: int) -> int:
    """num_splits_heuristic: the fewest splits that fill the card within 85% of the best."""
    slots = 2 * _gpu().profile.multi_processor_count
    if not 0 < query_blocks < 0.8 * slots:
        return 1
    occupancy = {
        splits: (waves := query_blocks * splits / slots) / math.ceil(waves)
        for splits in range(1, min(_MAX_SPLITS, slots, key_blocks) + 1)
        if splits == 1 or divide_up(key_blocks, splits) != divide_up(key_blocks, splits - 1)
    }
    enough = 0.85 * max(occupancy.values(), default=0)
    return next((splits for splits, filled in occupancy.items() if filled >= enough), 1)


def _backward_scratch(*args: Any) -> Needs:
    """mha_bwd and mha_varlen_bwd"""
    deterministic, q, k, _, starts_q = args[5:10]
    heads = q.size(-2)
    batch = len(q) if starts_q is None else len(starts_q) - 1
    tokens = batch * round_up(q.size(1), 128) if starts_q is None else len(q) + 128 * batch
    copies = divide_up(_gpu().profile.multi_processor_count, batch * heads) if deterministic else 1
    yield tokens * heads * FLOAT  # the softmax's row sums
    yield copies * tokens * heads * _rounded_width(q) * FLOAT  # the query's gradient
    if k.size(-2) != heads:  # grouped queries: one gradient for each head, to be summed
        yield from [k.nbytes * heads // k.size(-2)] * 2


def _rounded_width(q: Tensor) -> int:
    return round_up(q.size(-1), 32 if q.size(-1) <= 128 else 64)


def _cost(q: Tensor, k: Tensor, batch: int, left: int, right: int) -> Attention:
    """Packed sequences are taken to be equally long."""
    queries, keys = (each.shape[:-2].numel() // max(batch, 1) for each in (q, k))
    return Attention(
        *("flash", False, batch * q.size(-2), batch * k.size(-2), queries, keys, q.size(-1)),
        precision=precision_of(q.dtype),
        density=attention_density(queries, keys, left, right),
    )


def _forward_cost(
    q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor | None, *rest: Any
) -> Attention:
    return _cost(q, k, len(q) if starts_q is None else len(starts_q) - 1, *rest[-4:-2])


def _define(
    schema: str,
    results: Callable[..., Any],
    scratch: Callable[..., Needs],
    cost: Callable[..., Attention],
    on_cpu: Callable[..., Any],
) -> Any:
    name = _library.define(schema)
    _library.impl(name, on_cpu, "CPU")
    entry = ops.registry.find(f"{_library.ns}::{name}")
    entry.fake_impl.register(results)
    entry.scratch.register(scratch)
    entry.cost.register(cost)
    return getattr(getattr(torch.ops, _library.ns), name).default


forward = _define(
    f"forward({_ATTENTION}) -> (Tensor, Tensor, Tensor)",
    _forward_results,
    _forward_scratch,
    _forward_cost,
    reference.forward,
)
backward = _define(
    "backward(Tensor grad, Tensor(a!) grad_q, Tensor(b!) grad_k, Tensor(c!) grad_v, Tensor seed, "
    f"bool deterministic, {_ATTENTION}) -> ()",
    lambda *args: None,
    _backward_scratch,
    lambda *args: _forward_cost(*args[6:])._replace(is_backward=True),
    reference.backward,
)
with_cache = _define(
    "with_cache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, "
    "Tensor? cos, Tensor? sin, bool interleaved, Tensor? lengths, Tensor? rows, Tensor? left_pad, "
    f"Tensor? pages, int splits, {_SCORING}) -> (Tensor, Tensor)",
    _results,
    _cache_scratch,
    lambda q, k_cache, *rest: _cost(q, k_cache, len(q), *rest[-4:-2]),
    reference.with_cache,
)
