"""tanh, and the GELU that is made of it."""

import functools

import pytest
import torch

from against_stock import assert_like_stock, fast, needs_kernels, with_gradients

pytestmark = needs_kernels

FUNCTIONS = {
    "tanh": torch.tanh,
    "gelu": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("scale", [1e-30, 1e-3, 0.3, 1, 10])
def test_accuracy(name, scale):
    x = torch.randn(70_001, generator=torch.Generator().manual_seed(0)) * scale
    assert_like_stock(with_gradients(FUNCTIONS[name]), x, uses=[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name):
    x = torch.tensor([0.0, 1e-42, 50, 1e20, 3e38 / 2, torch.inf, torch.nan])
    x = torch.cat([x, -x])
    expected = FUNCTIONS[name](x)
    with fast():
        ours = FUNCTIONS[name](x)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours[~ours.isnan()].signbit(), expected[~ours.isnan()].signbit())


def test_tanh_is_odd_bounded_and_within_two_roundings():
    x = torch.logspace(-8, 2, 1_000_000)
    with fast():
        ours = x.tanh()
        assert torch.equal((-x).tanh_(), -ours)
    assert ours.max() == 1
    assert (ours / x.double().tanh() - 1).abs().max() < 2 * 2**-23
