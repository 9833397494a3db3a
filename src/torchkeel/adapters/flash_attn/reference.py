"""What flash-attn's kernels compute, as plain attention in floats, one sequence at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchkeel.virtual_gpu.cpu_kernels.attention import attend
from torchkeel.virtual_gpu.cpu_kernels.gradients import gradients
from torchkeel.virtual_gpu.cpu_kernels.seeds import next_seed, seeded

_DROPOUT = 5  # its position among the settings that follow q, k and v


def forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """The seed is returned, so that the backward pass drops the same weights."""
    seed = next_seed() if settings[_DROPOUT] else 0
    out, logsumexp = _attend_all(seed, q, k, v, *settings)
    return out.to(q.dtype), logsumexp, torch.tensor([seed, 0], device="cpu")


def backward(grad: Tensor, *args: Any) -> None:
    targets, seed, inputs, settings = args[:3], int(args[3][0]), args[5:8], args[8:]
    results = gradients(lambda *leaves: _attend_all(seed, *leaves, *settings), inputs, [grad])
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def with_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """Append the new keys and values to the cache, and attend to all that it then holds."""
    k, v, cos, sin, interleaved, lengths, rows, left_pad, pages, _splits, *scoring = args
    capacity = k_cache.size(1) * (1 if pages is None else pages.size(1))
    is_local = max(scoring[1:3]) >= 0
    results = []
    for i, queries in enumerate(q):
        cached = capacity if lengths is None else int(lengths[i])
        first, added = 0 if left_pad is None else int(left_pad[i]), 0 if k is None else k.size(1)
        positions = torch.arange(first, cached + added, device="cpu")
        row = i if rows is None else int(rows[i])
        places = (row, positions) if pages is None else _in_pages(pages[i], positions, k_cache)
        keys, values = k_cache[places], v_cache[places]
        if added:
            keys[-added:], values[-added:] = k[i], v[i]
            if cos is not None:
                keys[-added:] = _rotate(
                    k[i], cos[cached:][:added], sin[cached:][:added], interleaved
                )
                span = slice(cached, cached + (len(queries) if is_local else 1))
                queries = _rotate(queries, cos[span], sin[span], interleaved)
            k_cache[places], v_cache[places] = keys, values
        results.append(_attend(queries, keys, values, i, 0.0, None, *scoring))
    outs, sums = zip(*results, strict=True)
    return torch.stack(outs).to(q.dtype), torch.stack(sums)


def _attend_all(seed: int, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    starts_q, starts_k, _, _, pages, dropout, *scoring = settings
    options = (dropout, seeded(seed), *scoring)
    if starts_q is None:
        outs, sums = zip(
            *(_attend(q[i], k[i], v[i], i, *options) for i in range(len(q))), strict=True
        )
        return torch.stack(outs), torch.stack(sums)
    out = torch.zeros(q.shape, dtype=torch.float32, device="cpu")
    logsumexp = out.new_zeros(q.size(1), len(q))
    spans = zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True)
    for i, ((start, end), (first, last)) in enumerate(spans):
        places: Any = slice(first, last)
        if pages is not None:
            places = _in_pages(pages[i], torch.arange(last - first, device="cpu"), k)
        result = _attend(q[start:end], k[places], v[places], i, *options)
        out[start:end], logsumexp[:, start:end] = result
    return out, logsumexp


def _attend(q: Tensor, k: Tensor, v: Tensor, index: int, *options: Any) -> tuple[Tensor, Tensor]:
    """Sequence number `index`, as [length, heads, width]. Masks align the last query and key."""
    dropout, generator, scale, left, right, softcap, slopes = options
    own_key = torch.arange(len(k) - len(q), len(k), device="cpu")
    ahead = torch.arange(len(k), device="cpu") - own_key[:, None]
    bias = None
    if slopes is not None:
        bias = -(slopes[index] if slopes.dim() == 2 else slopes)[:, None, None] * ahead.abs()
    out, logsumexp = attend(
        *(each.transpose(0, 1) for each in (q, k, v)),
        scale=scale,
        bias=bias,
        hidden=(ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0),
        softcap=softcap,
        dropout=dropout,
        generator=generator,
    )
    return out.transpose(0, 1), logsumexp


def _in_pages(pages: Tensor, positions: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    return pages.long()[positions // cache.size(1)], positions % cache.size(1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.size(-1)
    parts = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    first, second = parts if interleaved else (slice(0, half), slice(half, 2 * half))
    a, b, cos, sin = x[..., first].float(), x[..., second].float(), cos[:, None], sin[:, None]
    rotated = x.clone()
    rotated[..., first], rotated[..., second] = a * cos - b * sin, a * sin + b * cos
    return rotated
