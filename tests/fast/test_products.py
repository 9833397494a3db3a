"""Matrix products in all their forms."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from against_stock import assert_like_stock, fast, needs_kernels, with_gradients

pytestmark = needs_kernels

sizes = st.integers(0, 40) | st.integers(41, 300) | st.sampled_from([1, 2, 64, 256, 257, 700])
layouts = st.sampled_from(["rows", "columns", "padded", "strided", "expanded"])


def matrix(layout, *shape):
    *batch, rows, columns = shape
    return {
        "rows": lambda: torch.randn(shape),
        "columns": lambda: torch.randn(*batch, columns, rows).mT,
        "padded": lambda: torch.randn(*batch, rows + 1, columns + 3)[..., 1:, 2:-1],
        "strided": lambda: torch.randn(*batch, rows, 2 * columns)[..., ::2],
        "expanded": lambda: torch.randn(rows, columns).expand(shape),
    }[layout]()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@settings(max_examples=200)
@given(
    sizes, sizes, sizes, layouts, layouts, st.sampled_from([(1, 1), (-0.5, 0), (2, 0.3), (0, 1)])
)
def test_addmm(rows, depth, columns, left, right, factors):
    alpha, beta = factors
    inputs = torch.randn(columns), matrix(left, rows, depth), matrix(right, depth, columns)
    assert_like_stock(lambda *x: torch.addmm(*x, alpha=alpha, beta=beta), *inputs)


@settings(max_examples=40)
@given(st.integers(0, 5), sizes, sizes, sizes, layouts, layouts)
def test_bmm(count, rows, depth, columns, left, right):
    inputs = matrix(left, count, rows, depth), matrix(right, count, depth, columns)
    assert_like_stock(torch.bmm, *inputs)


@given(sizes, sizes, layouts, st.integers(1, 2))
def test_mv(rows, depth, layout, step):
    assert_like_stock(torch.mv, matrix(layout, rows, depth), torch.randn(depth * step)[::step])


@pytest.mark.parametrize("left", ["rows", "columns"])
@pytest.mark.parametrize("right", ["rows", "columns"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 4096, 1000), (4, 3000, 900), (20, 30_000, 20), (700, 1100, 1300), (3000, 900, 2)],
)
def test_large_products(rows, depth, columns, left, right):
    inputs = matrix(left, rows, depth), matrix(right, depth, columns)
    assert_like_stock(torch.mm, *inputs, uses=["product"])


@pytest.mark.parametrize("left", ["rows", "columns"])
@pytest.mark.parametrize("right", ["rows", "columns"])
@pytest.mark.parametrize("rows", [1, 4, 8])
def test_a_million_terms_lose_only_the_last_bits(rows, left, right):
    """A sum of n blocks is off by about sqrt(n) / 4 roundings: 16 for blocks of 256 terms."""
    a, b = matrix(left, rows, 1_000_003).abs(), matrix(right, 1_000_003, 17).abs()
    with fast():
        ours = a @ b
    true = a.double() @ b.double()
    assert (ours - true).norm() < 8 * 2**-24 * true.norm()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 5000, 70), (490, 66_000, 550)])
def test_deep_products_cover_a_result_of_several_tiles(rows, depth, columns):
    """Small whole numbers add up exactly in any order."""
    a, b = (torch.empty(shape).random_(-2, 3) for shape in ((rows, depth), (depth, columns)))
    start = torch.randint(9, (rows, columns)).float()
    assert_like_stock(lambda: start.addmm(a, b, alpha=2, beta=3), uses=["product"], exact=True)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for rows, depth, columns in [(300, 200, 310), (1, 900, 900), (17, 20_000, 19)]:
            inputs = torch.randn(rows, depth), torch.randn(columns, depth)
            assert_like_stock(with_gradients(functional.linear), *inputs)
        assert_like_stock(torch.bmm, torch.randn(5, 190, 200), torch.randn(5, 200, 210))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_nans_and_infinities_reach_the_same_elements(rows, layout):
    a, b = torch.randn(rows, 300), matrix(layout, 300, 77)
    a[0, 299], b[3, 76], b[280, 5], a[-1, 280] = torch.inf, torch.nan, -torch.inf, 0
    assert_like_stock(torch.mm, a, b, uses=["product"])


def test_a_zero_beta_ignores_nans_and_the_rest_of_out_is_untouched():
    def into_a_slice(a, b):
        whole = torch.full((50, 70), torch.nan, dtype=a.dtype)
        whole[3:40, 5:66].addmm_(a, b, beta=0)
        return whole

    assert_like_stock(into_a_slice, torch.randn(37, 90), torch.randn(90, 61), uses=["product"])


def test_weights_that_change_behind_autograds_back_are_read_again():
    def twice(x, weight):
        weight = weight.clone()
        first = functional.linear(x, weight)
        weight.numpy()[:] *= 2
        return first, functional.linear(x, weight)

    assert_like_stock(twice, torch.randn(30, 80), torch.randn(90, 80), uses=["product"])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (197, 197), (600, 600)])
def test_attention(queries, keys, causal):
    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, is_causal=causal and queries > 1)

    inputs = (torch.randn(2, length, 3, 64).transpose(1, 2) for length in (queries, keys, keys))
    assert_like_stock(with_gradients(attend), *inputs, uses=["product"])
