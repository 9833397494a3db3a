"""Calls that are too large for their kernel, on either side of the limit."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkeel.base.errors import is_refused_by_card

GRID = 65_535
INT_MAX = 2**31 - 1
LAUNCH = "CUDA error: invalid configuration argument"
INDEX = "input tensor must fit into 32-bit index math"
aten = torch.ops.aten


def halves(*shape):
    return torch.empty(shape, dtype=torch.half, device="cuda")


def channels_last(batch, channels, height, width):
    return halves(batch, height, width, channels).permute(0, 3, 1, 2)


def attend(backend, batch, heads, **options):
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        return F.scaled_dot_product_attention(*[halves(batch, heads, 4, 8)] * 3, **options)


def attend_packed(count):
    starts = torch.arange(count + 1, dtype=torch.int32, device="cuda")
    qkv = [halves(count, 1, 8)] * 3
    return aten._flash_attention_forward(*qkv, starts, starts, 1, 1, 0.0, False, False)


def pad(mode, *shape):
    return F.pad(halves(1, 1, *shape), (0, 0) * len(shape), mode)


def pad_backward(operator, *shape):
    return operator(halves(1, 1, *shape), halves(1, 1, *shape), (0, 0) * len(shape))


def pad_view(last):
    """Two elements, the second of which lies at `last`."""
    return F.pad(halves(1, 1, 1, last + 1)[..., ::last], (1, 1, 0, 0), "reflect")


def depthwise(operator, dims, batch):
    """Two channels of eight, from one: only the result is large."""
    ones = [1] * dims
    input, weight = halves(batch, 1, *ones[1:], 8), halves(2, 1, *ones)
    return operator(input, weight, ones, None, ones, [0] * dims, ones)


def nearest_backward(batch):
    return aten.upsample_nearest2d_backward(channels_last(batch, 4, 2, 2), [2, 2], [batch, 4, 1, 1])


# For each call, the largest argument that works and the card's error beyond it.
LIMITS = {
    "flash batch": (lambda n: attend("FLASH", n, 1), GRID, LAUNCH),
    "flash heads": (lambda n: attend("FLASH", 1, n), GRID, LAUNCH),
    "flash packed": (attend_packed, GRID, LAUNCH),
    "efficient heads": (lambda n: attend("EFFICIENT", 1, n), GRID, LAUNCH),
    "efficient dropout": (lambda n: attend("EFFICIENT", n, 1, dropout_p=0.1), GRID, "valid seed"),
    "cudnn": (
        lambda n: aten._scaled_dot_product_cudnn_attention(*[halves(n, 1, 4, 8)] * 3, None, False),
        GRID,
        "cuDNN SDPA",
    ),
    "reflect 2d": (lambda n: pad("reflect", 1, n), INT_MAX - 1, INDEX),
    "reflect 3d": (lambda n: pad("reflect", 1, 1, n), INT_MAX - 1, INDEX),
    "replicate 2d": (lambda n: pad("replicate", 1, n), INT_MAX - 1, INDEX),
    "reflect a view": (pad_view, INT_MAX - 1, INDEX),
    "reflect back": (lambda n: pad_backward(aten.reflection_pad1d_backward, n), INT_MAX - 1, INDEX),
    "replicate back": (
        lambda n: pad_backward(aten.replication_pad3d_backward, 1, 1, n),
        INT_MAX - 1,
        INDEX,
    ),
    "depthwise 2d": (lambda n: depthwise(aten._conv_depthwise2d, 2, n), 2**27 - 1, "canUse32Bit"),
    "depthwise 3d": (lambda n: depthwise(aten.conv_depthwise3d, 3, n), 2**27 - 1, "Output tensor"),
    "nearest 1d": (lambda n: F.interpolate(halves(1, 1, 4), n), INT_MAX, "output.numel"),
    "nearest back": (nearest_backward, 2**27 - 1, "grad_output tensors with less than INT_MAX"),
    "pooling": (lambda n: F.adaptive_avg_pool2d(channels_last(n, 4, 2, 2), 2), 2**27 - 1, "numel"),
    "sort": (lambda n: halves(1).expand(n).byte().sort(), INT_MAX, "dimension being sorted"),
    "unique": (lambda n: halves(n).unique(), INT_MAX, "cub sort"),
    "multinomial": (lambda n: halves(n).multinomial(1), 2**24, "number of categories"),
}


@pytest.mark.parametrize(("call", "largest", "message"), LIMITS.values(), ids=LIMITS)
def test_a_call_is_refused_just_past_its_limit(call, largest, message):
    call(largest)
    with pytest.raises(RuntimeError, match=message) as caught:
        call(largest + 1)
    assert is_refused_by_card(caught.value)
    del caught
    gc.collect(0)  # its traceback holds the tensors
    torch.cuda.empty_cache()


def test_kernels_without_a_limit_take_such_calls():
    assert len(attend("EFFICIENT", GRID + 1, 1)) == GRID + 1
    assert pad("replicate", 1, 1, 2**31).numel() == 2**31
    assert F.adaptive_avg_pool2d(halves(2**27, 4, 2, 2), 2).numel() == 2**31
    torch.cuda.empty_cache()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it chose cuDNN all the same")
def test_cudnn_is_passed_over_for_too_many_sequences():
    attend("CUDNN", GRID, 1)
    with pytest.raises(RuntimeError, match="No available kernel"):
        attend("CUDNN", GRID + 1, 1)
