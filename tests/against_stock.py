"""Runs a function on PyTorch's kernels and on the fast ones, and compares all that can be seen."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchkeel.base.errors import UnsupportedError
from torchkeel.fast import kernels, mode

ENOUGH_FOR_AN_AVERAGE = 200


def _has_kernels():
    try:
        return bool(kernels.native())
    except UnsupportedError:
        return False


needs_kernels = pytest.mark.skipif(not _has_kernels(), reason="no fast kernels for this machine")


@contextlib.contextmanager
def fast():
    """With every kernel, whether or not it would be chosen for this processor."""
    mode.set_enabled(True)
    names = kernels.native().names()
    try:
        for name in names:
            kernels.native().switch_on(name)
            kernels.native().take_work(name)
        yield
    finally:
        mode.set_enabled(False)
        for name in names:
            kernels.native().switch_off(name)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def used_kernels():
    return {name for name in kernels.native().names() if kernels.native().take_work(name)}


def outcome(function, inputs):
    """The results, and the next random number."""
    torch.manual_seed(0)
    return tree_leaves(function(*inputs)), torch.rand(())


def assert_like_stock(function, *inputs, uses=(), exact=False, factor=2):
    """`function` must not change its inputs. `uses` names kernels that must have served it."""
    stock, stock_draw = outcome(function, inputs)
    with fast():
        ours, our_draw = outcome(function, inputs)
        assert used_kernels() >= set(uses)
        again, _ = outcome(function, inputs)
    assert our_draw == stock_draw
    torch.testing.assert_close(again, ours, rtol=0, atol=0, equal_nan=True)
    for own, theirs in zip(ours, stock, strict=True):
        assert _description(own, inputs) == _description(theirs, inputs)
    if exact:
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)
        return
    truth, _ = outcome(function, tree_map(_widened, inputs))
    for own, theirs, true in zip(ours, stock, truth, strict=True):
        if isinstance(own, torch.Tensor):
            _assert_as_accurate(own.detach(), theirs.detach(), true.detach(), factor)


def with_gradients(function):
    """Also returns the gradients of the inputs, for a fixed gradient of the result."""

    def differentiated(*inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*leaves)
        seeded = torch.Generator().manual_seed(1)
        gradient = torch.randn(result.shape, generator=seeded).to(result.dtype)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return result, torch.autograd.grad(result, wanted, gradient)

    return differentiated


def _description(value, inputs):
    if not isinstance(value, torch.Tensor):
        return value
    aliases = [torch._C._is_alias_of(value, x) for x in tree_leaves(inputs) if torch.is_tensor(x)]
    return value.dtype, value.shape, value.stride(), value.grad_fn and value.grad_fn.name(), aliases


def _widened(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double() if is_float else value


def _assert_as_accurate(own, theirs, true, factor):
    if not own.is_floating_point():
        assert torch.equal(own, theirs)
        return
    finite = theirs.isfinite()
    torch.testing.assert_close(own[~finite], theirs[~finite], equal_nan=True)
    finite &= true.isfinite()  # float64 multiplies by a convolution's padding, and float32 doesn't
    own, theirs, true = own[finite], theirs[finite], true[finite]
    epsilon = torch.finfo(own.dtype).eps
    if true.numel() >= ENOUGH_FOR_AN_AVERAGE:
        assert (own - true).norm() <= factor * (theirs - true).norm() + epsilon / 8 * true.norm()
    elif true.numel():  # where stock may be right by luck
        tolerance = max(1e-4, 2 * epsilon) * max(true.abs().max(), 1)
        torch.testing.assert_close(own, theirs, rtol=0, atol=tolerance)
