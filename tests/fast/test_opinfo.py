"""PyTorch's own samples and error cases for the operators that reach the fast kernels."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from against_stock import assert_like_stock, fast, needs_kernels, used_kernels

pytestmark = needs_kernels

OPERATORS = [
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "matmul", "einsum", "tensordot"),
    *(f"nn.functional.{name}" for name in ("linear", "bilinear", "conv1d", "conv2d", "batch_norm")),
    *(f"nn.functional.{name}" for name in ("max_pool2d", "scaled_dot_product_attention", "gelu")),
    *("constant_pad_nd", "native_batch_norm", "_native_batch_norm_legit", "tanh"),
]


@pytest.fixture(scope="module")
def op_db():
    with pytest.MonkeyPatch.context() as patch:  # or the import freezes PyTorch's settings
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def differentiated(op, sample):
    """A function of the sample's float tensors, which also returns their gradients."""
    parts = sample.input, sample.args, sample.kwargs
    leaves, layout = torch.utils._pytree.tree_flatten(parts)
    places = [n for n, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) is torch.float32]

    def call(*tensors):
        own = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            own[place] = tensor.clone().requires_grad_(leaves[place].requires_grad)
        first, args, kwargs = layout.unflatten(own)
        result = tree_leaves(op(first, *args, **kwargs))[0]
        wanted = [own[place] for place in places if own[place].requires_grad]
        gradient = torch.arange(result.numel()).cos().view(result.shape).to(result.dtype)
        return result, torch.autograd.grad(result, wanted, gradient, allow_unused=True)

    return call, [leaves[place].detach() for place in places]


@pytest.mark.parametrize("name", OPERATORS)
def test_samples(name, op_db):
    op = next(each for each in op_db if each.name == name)
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples[:: len(samples) // 60 + 1]:
        function, inputs = differentiated(op, sample)
        # These are so small that a few lucky roundings decide stock's error.
        assert_like_stock(function, *inputs, factor=4)


def test_the_samples_reach_the_kernels(op_db):
    with fast():
        for op in (each for each in op_db if each.name in OPERATORS):
            for sample in list(op.sample_inputs("cpu", torch.float32))[:40]:
                op(sample.input, *sample.args, **sample.kwargs)
        assert used_kernels() >= {"product", "batched_product", "batch_norm"}


def test_errors_are_pytorchs(op_db):
    ops = [each for each in op_db if each.name in OPERATORS and each.error_inputs_func]
    cases = [(op, case) for op in ops for case in op.error_inputs("cpu")]
    assert len(cases) > 20
    with fast():
        for op, case in cases:
            sample = case.sample_input
            with pytest.raises(case.error_type, match=case.error_regex or None):
                op(sample.input, *sample.args, **sample.kwargs)
