"""Convolution, pooling, padding and normalization."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from against_stock import assert_like_stock, fast, needs_kernels, threads, with_gradients

pytestmark = needs_kernels

sides = st.integers(1, 20) | st.sampled_from([28, 33, 56])
formats = st.sampled_from([torch.contiguous_format] * 4 + [torch.channels_last])


def pairs(low, high):
    each = st.integers(low, high)
    return each.map(lambda n: (n, n)) | st.tuples(each, each)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(0, 5), st.sampled_from([1, 3, 8, 17, 70]), sides, sides),
    st.sampled_from([None, 1, 6, 33, 64]),
    st.sampled_from([(1, 1), (3, 3), (3, 3), (7, 7)]) | pairs(1, 5),
    st.fixed_dictionaries(
        {"stride": pairs(1, 3), "padding": pairs(0, 3), "dilation": st.just((1, 1)) | pairs(1, 2)}
    ),
    st.booleans(),
    formats,
)
def test_convolution(shape, outputs, taps, options, has_bias, layout):
    for side, n, pad, gap in zip(
        shape[2:], taps, options["padding"], options["dilation"], strict=True
    ):
        assume(side + 2 * pad > (n - 1) * gap)
    groups = 1 if outputs else shape[1]
    weight = torch.randn(outputs or groups, shape[1] // groups, *taps)
    inputs = [torch.randn(shape).to(memory_format=layout), weight]
    inputs += [torch.randn(len(weight))] * has_bias
    convolve = with_gradients(lambda *x: functional.conv2d(*x, groups=groups, **options))
    assert_like_stock(convolve, *inputs)


@pytest.mark.parametrize(
    ("shape", "weight", "stride"),
    [
        ((2, 3, 224, 224), (32, 3, 7, 7), 2),
        ((16, 300, 7, 7), (260, 300, 1, 1), 1),  # one thread leaves a smaller batch to BLAS
        ((5, 128, 7, 7), (130, 128, 3, 3), 1),
        ((2, 32, 96, 96), (16, 32, 3, 3), 1),
        ((3, 48, 112, 112), (48, 1, 3, 3), 2),
        ((3, 96, 14, 14), (96, 1, 3, 3), 1),
        ((2, 20, 56, 56), (20, 1, 7, 7), 1),
        ((16, 144, 56, 56), (24, 144, 1, 1), 1),
        ((2, 300, 14, 14), (520, 300, 3, 3), 1),  # whose filters are transformed in parts
        ((2, 2048, 10, 10), (40, 2048, 3, 3), 1),
    ],
)
def test_the_convolutions_of_real_networks(shape, weight, stride):
    def convolve(*inputs):
        return functional.conv2d(*inputs, stride, weight[2] // 2, groups=shape[1] // weight[1])

    inputs = torch.randn(shape), torch.randn(weight), torch.randn(weight[0])
    uses = ["convolution", "convolution_backward"]
    assert_like_stock(with_gradients(convolve), *inputs, uses=uses)


@pytest.mark.parametrize("shape", [(2, 130, 9, 7), (16, 16, 4, 4), (8, 64, 4, 4)])
def test_the_weights_gradient_over_small_images(shape):
    """oneDNN's sums are shortest here, so its error is least."""
    inputs = torch.randn(shape), torch.randn(260, shape[1], 1, 1)
    with threads(7):
        assert_like_stock(with_gradients(functional.conv2d), *inputs, uses=["convolution_backward"])


@settings(max_examples=30)
@given(
    st.tuples(
        st.integers(2, 3),
        st.integers(33, 70),
        st.integers(10, 23),
        st.integers(10, 23) | st.just(210),
    ),
    st.integers(33, 140),
    pairs(0, 2),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([torch.clone, torch.relu, lambda x: x + 10]),
)
def test_3x3_convolutions_with_channels_enough_for_winograd(shape, outputs, padding, count, like):
    inputs = like(torch.randn(shape)), torch.randn(outputs, shape[1], 3, 3), torch.randn(outputs)
    convolve = with_gradients(lambda *x: functional.conv2d(*x, padding=padding))
    with threads(count):
        assert_like_stock(convolve, *inputs, uses=["convolution"])


@settings(max_examples=40)
@given(
    st.tuples(st.integers(2, 4), st.integers(2, 40), st.integers(5, 70), st.integers(5, 70)),
    pairs(1, 5),
    st.fixed_dictionaries({"stride": pairs(1, 2), "padding": pairs(0, 2)}),
    st.sampled_from([1, 2, 5]),
)
def test_depthwise_convolutions(shape, taps, options, count):
    inputs = torch.randn(shape), torch.randn(shape[1], 1, *taps), torch.randn(shape[1])
    with threads(count):
        assert_like_stock(
            with_gradients(lambda *x: functional.conv2d(*x, groups=shape[1], **options)), *inputs
        )


@pytest.mark.parametrize("length", [3000, 200_000], ids=["ours", "too long for the workspace"])
def test_depthwise_conv1d(length):
    convolve = with_gradients(lambda *inputs: functional.conv1d(*inputs, padding=3, groups=6))
    assert_like_stock(convolve, torch.randn(2, 6, length), torch.randn(6, 1, 4))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("place", [(8, 8), (8, 9), (9, 8), (9, 9)])
def test_an_input_changes_only_the_outputs_that_see_it(place, is_masked):
    """Autoregressive models rely on that to the last bit, be it by padding or by a mask."""
    x, weight = torch.randn(2, 64, 20, 20), torch.randn(64, 64, 3, 3)
    taps = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]]) if is_masked else torch.ones(3, 3)
    other, (row, column) = x.clone(), place
    other[..., row, column] = 1e6
    with fast():
        before, after = (functional.conv2d(each, weight * taps, padding=1) for each in (x, other))
    expected = torch.zeros(20, 20, dtype=torch.bool)
    expected[row - 1 : row + 2, column - 1 : column + 2] = taps.flip(0, 1) != 0
    assert torch.equal((before != after).any((0, 1)), expected)


def test_conv1d():
    convolve = with_gradients(lambda *inputs: functional.conv1d(*inputs, padding=2))
    assert_like_stock(convolve, torch.randn(3, 20, 500), torch.randn(24, 20, 5))


@pytest.mark.parametrize(
    ("channels", "groups", "stride"),
    [(7, 1, 1), (40, 1, 1), (8, 8, 1), (8, 8, 2)],
    ids=["dense", "winograd", "depthwise", "strided"],
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", range(3), ids=["input", "weight", "gradient"])
@pytest.mark.parametrize("place", [0, 77, -1])
def test_nans_and_infinities_reach_the_same_elements(
    channels, groups, stride, value, spoiled, place
):
    def convolve(x, weight, gradient):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        result = functional.conv2d(x, weight, padding=1, stride=stride, groups=groups)
        return result, torch.autograd.grad(result, (x, weight), gradient)

    side = 14 // stride + 1
    shapes = (2, channels, 15, 15), (channels, channels // groups, 3, 3), (2, channels, side, side)
    inputs = [torch.randn(shape) for shape in shapes]
    inputs[spoiled].view(-1)[min(place, inputs[spoiled].numel() - 1)] = value
    assert_like_stock(convolve, *inputs, uses=["convolution"])


@settings(max_examples=60)
@given(
    st.tuples(st.integers(0, 3), st.integers(1, 9), sides, sides),
    pairs(1, 4),
    pairs(1, 3),
    st.booleans(),
    st.booleans(),
    formats,
)
def test_max_pooling_is_identical(shape, taps, stride, pads, ceil, layout):
    assume(shape[2] >= taps[0] and shape[3] >= taps[1])
    padding = [n // 2 * pads for n in taps]
    values = torch.tensor([torch.nan, torch.inf, *[-torch.inf, 0.0, -0.0, 1.0, 2.0] * 3])
    x = values[torch.randint(len(values), shape)].to(memory_format=layout)

    def pool(x):
        return functional.max_pool2d(x, taps, stride, padding, ceil_mode=ceil, return_indices=True)

    assert_like_stock(lambda x: (pool(x), with_gradients(lambda x: pool(x)[0])(x)), x, exact=True)


@given(
    st.tuples(st.integers(2, 5), st.integers(1, 40), sides, sides),
    st.sampled_from([0, 100]),
    st.booleans(),
    formats,
)
def test_batch_norm(shape, offset, training, layout):
    def normalize(x, weight, bias):
        statistics = torch.zeros_like(bias).detach(), torch.ones_like(bias).detach()
        return functional.batch_norm(x, *statistics, weight, bias, training)

    assume(shape[0] * shape[2] * shape[3] > 8)
    x = (torch.randn(shape) + offset).to(memory_format=layout)
    assert_like_stock(with_gradients(normalize), x, torch.randn(shape[1]), torch.randn(shape[1]))


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("spoiled", [0, 3e37, torch.inf, torch.nan])
def test_batch_norm_updates_its_running_statistics(spoiled, affine):
    def train_then_infer(x):
        norm = torch.nn.BatchNorm1d(300, momentum=0.3, affine=affine, dtype=x.dtype)
        return norm(x), norm(x + 1), norm.running_mean, norm.running_var, norm.eval()(x)

    x = torch.randn(3, 300, 50) * 5 + 2
    x[1, 7, :20] = spoiled
    assert_like_stock(train_then_infer, x, uses=["batch_norm"])


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 4), sides, st.integers(1, 70)),
    st.lists(st.integers(-3, 20) | st.just(0), min_size=4, max_size=4),
    st.sampled_from([0, 1, -0.0, 0.1, -torch.inf]),
    formats,
)
def test_padding_is_identical(shape, amounts, value, layout):
    assume(min(shape[2:]) + 2 * min(*amounts, 0) > 0)
    pad = with_gradients(lambda x: functional.pad(x, amounts, value=value))
    assert_like_stock(pad, torch.randn(shape).to(memory_format=layout), exact=True)


def test_the_padding_of_real_networks():
    pad = with_gradients(lambda x: functional.pad(x, (0, 1, 0, 1)))
    assert_like_stock(pad, torch.randn(4, 32, 56, 56), uses=["constant_padding"], exact=True)
