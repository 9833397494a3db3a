"""Plain attention in floats, and PyTorch's three fused kernels in terms of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel.virtual_gpu.cpu_kernels.gradients import gradients
from torchkeel.virtual_gpu.cpu_kernels.seeds import next_seed, seeded


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    bias: Tensor | None = None,
    hidden: Tensor | None = None,
    softcap: float = 0,
    dropout: float = 0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and each query's logsumexp. Tensors are [..., heads, length, width]."""
    heads = query.size(-3)
    key, value = (t.float().repeat_interleave(heads // t.size(-3), -3) for t in (key, value))
    scores = query.float() @ key.mT * scale
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if dropout:
        kept = torch.empty_like(weights).bernoulli_(1 - dropout, generator=generator)
        weights = weights * kept / (1 - dropout)
    return weights @ value, scores.detach().logsumexp(-1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    dropout, causal, scale, seed = options
    lengths = query.size(-2), key.size(-2)
    return attend(
        *(query, key, value),
        scale=query.size(-1) ** -0.5 if scale is None else scale,
        bias=bias,
        hidden=query.new_ones(lengths, dtype=torch.bool).triu(1) if causal else None,
        dropout=dropout,
        generator=seeded(seed),
    )


def _forward(tensors: Any, dropout: float, causal: bool, scale: Any) -> tuple[Tensor, ...]:
    """The seed is returned, so that the backward pass drops the same weights."""
    seed = next_seed() if dropout else 0
    return *_attend(*tensors, dropout, causal, scale, seed), torch.tensor(seed, device="cpu")


def _backward(grad: Tensor, tensors: Any, dropout: float, causal: bool, *rest: Any) -> list[Any]:
    scale, seed = rest
    options = (dropout, causal, scale, int(seed.flatten()[0].item()))
    return gradients(lambda *leaves: _attend(*leaves, *options), tensors, [grad])


def flash(query: Tensor, key: Tensor, value: Tensor, *options: Any, scale: Any = None) -> Any:
    dropout, causal, _ = options
    output, logsumexp, seed = _forward((query, key, value, None), dropout, causal, scale)
    return output, logsumexp, None, None, None, None, seed.expand(2), None, None


def flash_backward(grad: Tensor, *args: Any, scale: Any = None) -> Any:
    *_, dropout, causal, seed, _ = args
    return _backward(grad, (*args[:3], None), dropout, causal, scale, seed)


def efficient(*args: Any, scale: Any = None) -> Any:
    *tensors, _, dropout, causal = args
    output, logsumexp, seed = _forward(tensors, dropout, causal, scale)
    return output, torch.nn.functional.pad(logsumexp, (0, -output.size(2) % 32)), seed, None


def efficient_backward(grad: Tensor, *args: Any, scale: Any = None) -> Any:
    *_, seed, _, dropout, _, causal = args
    return _backward(grad, args[:4], dropout, causal, scale, seed)


def cudnn(*args: Any, scale: Any = None) -> Any:
    *tensors, _, dropout, causal, _ = args
    output, logsumexp, seed = _forward(tensors, dropout, causal, scale)
    return output, logsumexp, None, None, None, None, seed, None, None


def cudnn_backward(grad: Tensor, *args: Any, scale: Any = None) -> Any:
    query, key, value, _, _, seed, _, bias, *_, dropout, causal = args
    return _backward(grad, (query, key, value, bias), dropout, causal, scale, seed)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": flash,
    "aten::_scaled_dot_product_flash_attention_backward": flash_backward,
    "aten::_scaled_dot_product_efficient_attention": efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "aten::_scaled_dot_product_cudnn_attention": cudnn,
    "aten::_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}
