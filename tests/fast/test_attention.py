"""Attention, in float32 and in 16 bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from against_stock import assert_like_stock, fast, needs_kernels, threads, with_gradients

pytestmark = needs_kernels

lengths = st.integers(1, 70) | st.sampled_from([128, 197, 300])
MASKS = {
    "none": lambda queries, keys: None,
    "boolean": lambda queries, keys: torch.rand(2, 1, queries, keys) < 0.7,
    "padding": lambda queries, keys: torch.rand(2, 1, 1, keys) < 0.7,
    "bias": lambda queries, keys: torch.randn(4, queries, keys)[None],
    "matrix": lambda queries, keys: torch.randn(queries, keys),
    "transposed": lambda queries, keys: torch.randn(keys, queries).T,
    "by query": lambda queries, keys: torch.randn(2, 4, queries, 1),
}


def heads(length, count=4, width=64, dtype=torch.float32):
    return torch.randn(2, length, count, width).to(dtype).transpose(1, 2)


@settings(max_examples=100)
@given(
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    lengths,
    lengths,
    st.sampled_from([1, 8, 40, 64, 67, 256, 260]),
    st.sampled_from([4, 4, 2, 1]),
    st.sampled_from(["causal", "causal", *MASKS]),
    st.sampled_from([None, 0.3, -0.1]),
    st.sampled_from([1, 2, 5]),
)
def test_any_shape_and_mask(dtype, queries, keys, width, key_heads, kind, scale, count):
    def attend(query, key, value, mask):
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=kind == "causal", scale=scale, enable_gqa=True
        )

    mask = MASKS.get(kind, MASKS["none"])(queries, keys)
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    key, value = (heads(keys, key_heads, width, dtype) for _ in "kv")
    with threads(count):
        assert_like_stock(attend, heads(queries, 4, width, dtype), key, value, mask)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (197, 197), (600, 600)])
def test_gradients(queries, keys, causal):
    def attend(*inputs):
        return scaled_dot_product_attention(*inputs, is_causal=causal and queries > 1)

    uses = ["product", *["attention"] * (queries > 1)]
    assert_like_stock(with_gradients(attend), heads(queries), heads(keys), heads(keys), uses=uses)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_queries_that_see_no_key(hidden):
    """As with padding on the left. Others see none in the first blocks."""
    mask = torch.full((300, 300), hidden).triu(1)
    mask[:, :150] = hidden

    def attend(*inputs):
        return scaled_dot_product_attention(*inputs, mask.to(inputs[0].dtype))

    assert_like_stock(with_gradients(attend), *(heads(300) for _ in "qkv"), uses=["attention"])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
def test_nans_and_infinities_reach_the_same_elements(spoiled, value, causal):
    inputs = [heads(200) for _ in "qkv"]
    inputs[spoiled][1, 2, 150, 5] = value
    assert_like_stock(
        lambda *x: scaled_dot_product_attention(*x, is_causal=causal), *inputs, uses=["attention"]
    )


def test_a_later_token_changes_no_bit_of_an_earlier_result():
    tokens = heads(200)
    changed = tokens.clone()
    changed[:, :, 77:] *= 1000
    with fast():
        before, after = (
            scaled_dot_product_attention(x, x, x, is_causal=True) for x in (tokens, changed)
        )
    assert torch.equal(before[:, :, :77], after[:, :, :77])
