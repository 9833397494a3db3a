"""Matrix products in all their forms."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from against_stock import assert_like_stock, fast, needs_kernels, threads, with_gradients

pytestmark = needs_kernels

sizes = st.integers(0, 40) | st.integers(41, 300) | st.sampled_from([1, 2, 64, 256, 257, 700])
layouts = st.sampled_from(["rows", "columns", "padded", "strided", "expanded"])
halves = st.sampled_from([torch.bfloat16, torch.float16])
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def matrix(layout, *shape, dtype=torch.float32):
    def draw(*sizes):
        return torch.randn(sizes).to(dtype)

    *batch, rows, columns = shape
    return {
        "rows": lambda: draw(*shape),
        "columns": lambda: draw(*batch, columns, rows).mT,
        "padded": lambda: draw(*batch, rows + 1, columns + 3)[..., 1:, 2:-1],
        "strided": lambda: draw(*batch, rows, 2 * columns)[..., ::2],
        "expanded": lambda: draw(rows, columns).expand(shape),
    }[layout]()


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_number_of_threads(count, dtype):
    with threads(count):
        for rows, depth, columns in [(300, 200, 310), (1, 900, 900), (17, 20_000, 19)]:
            shapes = (rows, depth), (columns, depth), (columns,)
            inputs = (torch.randn(shape, dtype=dtype) for shape in shapes)
            assert_like_stock(with_gradients(functional.linear), *inputs)
        assert_like_stock(torch.bmm, torch.randn(5, 190, 200), torch.randn(5, 200, 210))


@settings(max_examples=120)
@given(
    halves,
    sizes,
    sizes,
    sizes,
    layouts,
    layouts,
    st.sampled_from([(1, 1), (1, 1), (-0.5, 0), (2, 0.25)]),
)
def test_addmm_in_16_bits(dtype, rows, depth, columns, left, right, factors):
    alpha, beta = factors
    a, b = matrix(left, rows, depth, dtype=dtype), matrix(right, depth, columns, dtype=dtype)
    bias = torch.randn(columns, dtype=dtype)
    assert_like_stock(lambda *x: (torch.addmm(*x, alpha=alpha, beta=beta), x[1] @ x[2]), bias, a, b)


@each_half
@pytest.mark.parametrize("right", ["rows", "columns"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 70_001, 9),
        (4, 4864, 131),
        (16, 4864, 131),
        (23, 897, 50),
        (400, 1300, 1100),
        (2, 40, 17_000),
    ],
)
def test_16_bit_sums_are_kept_in_float32_and_rounded_once(dtype, right, rows, depth, columns):
    """Floats add these whole numbers exactly. A 16-bit sum would stall at 256 or 2048."""
    a, b = torch.randint(2, (rows, depth)).float(), torch.randint(3, (depth, columns)).float()
    bias = torch.randint(9, (columns,)).float()
    expected = torch.addmm(bias, a, b).to(dtype)
    b = b if right == "rows" else b.T.contiguous().T
    with fast():
        assert torch.equal(torch.addmm(bias.to(dtype), a.to(dtype), b.to(dtype)), expected)


@each_half
def test_every_16_bit_value_is_widened_and_rounded_as_in_pytorch(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    factors = torch.tensor([[1.0], [1.5], [-3.0]], dtype=dtype)  # which make ties and overflows
    expected = (factors.float() * values.float()).to(dtype)
    with fast():
        torch.testing.assert_close(factors @ values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_linear_layer_adds_its_bias_in_the_product(dtype):
    inputs = (torch.randn(shape, dtype=dtype) for shape in [(20, 600), (77, 600), (77,)])
    assert_like_stock(functional.linear, *inputs, uses=["linear"])


def test_a_bias_may_be_the_result():
    def into_the_bias(bias, a, b):
        bias = bias.clone()
        return torch.addmm(bias, a, b, out=bias[None])

    assert_like_stock(
        into_the_bias, torch.randn(300), torch.randn(1, 3000), torch.randn(300, 3000).T
    )


@pytest.mark.parametrize(
    "arguments",
    [
        lambda a: (a[0, :5], a, a),
        lambda a: (a[0].double(), a, a),
        lambda a: (a[0], a.bfloat16(), a),
        lambda a: (a[0].half(), a.half(), a[1:].half()),
    ],
    ids=["bias's size", "bias's type", "input's type", "depth"],
)
def test_a_wrong_linear_layer_gets_pytorchs_error(arguments):
    with pytest.raises(RuntimeError) as stock:
        torch.addmm(*arguments(torch.ones(9, 9)))
    with fast(), pytest.raises(RuntimeError) as ours:
        torch.addmm(*arguments(torch.ones(9, 9)))
    assert str(ours.value) == str(stock.value)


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
