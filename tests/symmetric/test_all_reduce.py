"""The all-reduce gives every rank the same, right bits: in shared memory, and through gloo."""

import functools
import os
import random

import pytest
import torch
import torch.distributed as dist

import torchkeel
from symmetric.ranks import on_ranks
from torchkeel import symmetric_memory as symm
from torchkeel.symmetric_memory import compiled, links, reduction

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
COMBINE = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
CASES = [
    *((dtype, op) for dtype in FLOATS + INTEGERS for op in COMBINE),
    *((dtype, "avg") for dtype in [*FLOATS, torch.complex64]),
    (torch.complex128, "sum"),
]
functional = torch.ops.torchkeel.all_reduce


def inputs(size, shape, dtype=torch.float32, seed=0):
    """Every rank's, which each can therefore reduce by itself."""
    generator = torch.Generator().manual_seed(seed)
    if dtype in INTEGERS:
        low, high = (0, 2) if dtype == torch.bool else (-(2**62), 2**62)
        return torch.randint(low, high, (size, *shape), generator=generator).to(dtype)
    return torch.randn(size, *shape, dtype=dtype, generator=generator)


def reduced(every, op="sum"):
    """In the order of the ranks, and rounded once."""
    if every.is_complex():
        return torch.view_as_complex(reduced(torch.view_as_real(every), op))
    wide = every.float() if every.dtype in HALVES else every
    total = functools.reduce(COMBINE.get(op, torch.add), wide)
    return (total / len(every) if op == "avg" else total).to(every.dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bits_on_all_ranks(tensor):
    bits = tensor.reshape(-1).view(torch.uint8)
    everyones = [torch.empty_like(bits) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, bits)
    assert all(torch.equal(bits, theirs) for theirs in everyones)


@on_ranks(1, 2, 3, 5)
def test_results(rank, size):
    assert symm.shares_memory()
    rng = random.Random(0)
    buffer = symm.empty(1 << 16, dtype=torch.uint8)
    for seed, (dtype, op) in enumerate(CASES):
        every = inputs(size, [rng.randrange(1, 3000)], dtype, seed)
        expected, mine = reduced(every, op), every[rank].clone()
        assert_equal(functional(mine, op, "0"), expected)
        assert_equal(mine, every[rank])
        symmetric = buffer.view(dtype)[3 : 3 + len(mine)].copy_(mine)
        assert_equal(functional(symmetric, op, "0"), expected)
        assert_equal(symmetric, mine)
        for tensor in (mine, symmetric):
            assert symm.all_reduce(tensor, op) is tensor
            assert_equal(tensor, expected)

    several_pieces = 2 * reduction.PIECE_BYTES // 4 + 17
    for shape in [(), (0,), (3, 0), (1,), (several_pieces,), (1,) * 60]:
        every = inputs(size, shape)
        for tensor in (torch.empty(shape), symm.empty(shape)):
            assert_equal(symm.all_reduce(tensor.copy_(every[rank])), reduced(every))


@on_ranks(2)
def test_half_precision_rounds_as_pytorch_does(rank, size):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)  # infinities and NaNs too
    shuffled = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for dtype in HALVES:
        for other in (shuffled, patterns.roll(1), torch.zeros_like(patterns)):
            every = torch.stack([patterns, other]).view(dtype)
            for op in [*COMBINE, "avg"]:
                assert_equal(functional(every[rank], op, "0"), reduced(every, op))

    torch.set_flush_denormal(rank == 0)
    assert_same_bits_on_all_ranks(
        symm.all_reduce(torch.ones(99, dtype=torch.int32).view(torch.float))
    )


@on_ranks(2)
def test_layouts_and_arguments(rank, size):
    every = inputs(size, (6, 8))
    for view in (lambda t: t.T, lambda t: t[1::2, ::3], lambda t: t[:, 2], lambda t: t[2:]):
        for whole in (torch.empty(6, 8), symm.empty(6, 8)):
            expected = every[rank].clone()
            view(expected).copy_(view(reduced(every)))
            symm.all_reduce(view(whole.copy_(every[rank])))
            assert_equal(whole, expected)
    own_layout = every[rank].T.contiguous().T if rank else every[rank]
    assert_equal(functional(own_layout, "sum", "0"), reduced(every))
    assert_equal(
        functional(every[rank, 0].expand(3, 8), "sum", "0"), reduced(every)[0].expand(3, 8)
    )
    conjugated = torch.tensor([1j]).conj()
    assert symm.all_reduce(conjugated).item() == -2j

    for op in ("SUM", "AVG", "PRODUCT", "MIN", "MAX"):
        for given in (getattr(dist.ReduceOp, op), dist.ReduceOp(getattr(dist.ReduceOp, op))):
            result = symm.all_reduce(every[rank].clone(), op=given, group=dist.group.WORLD)
            assert_equal(result, reduced(every, op.lower()))
    for tensor, op in [
        (torch.ones(2, dtype=torch.int32), "avg"),
        (torch.ones(2, dtype=torch.float8_e5m2), "sum"),
        (torch.ones(2), "total"),
    ]:
        with pytest.raises(torchkeel.UsageError, match=rf"no all_reduce\({op}\) of"):
            symm.all_reduce(tensor, op)
    with pytest.raises(torchkeel.UsageError, match="bxor"):
        symm.all_reduce(torch.ones(2), dist.ReduceOp.BXOR)
    with pytest.raises(TypeError, match="expected a ReduceOp"):
        symm.all_reduce(torch.ones(2), dist.group.WORLD)
    with pytest.raises(torchkeel.UsageError, match="is for the CPU"):
        symm.all_reduce(torch.ones(2, device="meta"))
    with pytest.raises(TypeError, match="process group or its name"):
        symm.all_reduce(torch.ones(2), group=[0, 1])

    with torch.inference_mode():
        assert symm.all_reduce(torch.ones(1)).item() == 2
    tensor = torch.ones(1)
    with torch.device("meta"):
        assert symm.all_reduce(tensor).item() == 2


@on_ranks(2)
def test_autograd(rank, size):
    weight = torch.ones(3, requires_grad=True)
    (functional(weight, "sum", "0") * (rank + 1)).sum().backward()
    assert weight.grad.tolist() == [3, 3, 3]
    with pytest.raises(torchkeel.UnsupportedError, match="no gradient"):
        functional(weight, "max", "0").sum().backward()

    weight.grad = None
    symm.all_reduce(weight * 5).sum().backward()  # as with torch.distributed.all_reduce
    assert weight.grad.tolist() == [5, 5, 5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        symm.all_reduce(weight.exp()).sum().backward()


@on_ranks(2)
def test_compiled_calls_are_not_dropped(rank, size):
    def step(x, y):
        symm.all_reduce(x + 1, dist.ReduceOp.MAX)  # unused on this rank, but the other one waits
        symm.all_reduce(y)
        return symm.all_reduce(x * 2, group=dist.group.WORLD) + 1

    run = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True) if rank else step
    for length in (4, 9):
        x, y = torch.ones(length, requires_grad=True), torch.ones(length)
        result = run(x, y)
        result.sum().backward()
        assert (result.tolist(), y.tolist()) == ([5] * length, [2] * length)
        assert x.grad.tolist() == [2] * length


@on_ranks(1)
def test_inductor_keeps_the_order_of_independent_calls(rank, size):
    def step(x):
        symm.all_reduce(x * 3, "max")  # fusion would rather compute its input with the next sum
        for _ in range(2):
            x = x + symm.all_reduce(x @ x)
        return x

    order = []

    def stop_before_any_compiler_runs(nodes):
        calls = [
            n.node for n in nodes if getattr(n.node, "op_overload", None) is functional.default
        ]
        order.extend(call.constant_args[0] for call in calls)
        raise RuntimeError("that's enough")

    from torch._inductor import cpu_vec_isa

    cpu_vec_isa.valid_vec_isa_list = list  # finding them would compile
    options = {"_post_fusion_custom_pass": stop_before_any_compiler_runs, "pattern_matcher": False}
    with (
        torch.compiler.config.patch(force_disable_caches=True),
        pytest.raises(Exception, match="enough"),
    ):
        torch.compile(step, fullgraph=True, options=options)(torch.ones(32, 32))
    assert order == ["max", "sum", "sum"]


@on_ranks(4)
def test_subgroups_and_more_ranks_than_cores(rank, size):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    members = [[0, 2], [1, 3], [1, 2, 3], [3]]
    groups = [dist.new_group(ranks) for ranks in members]
    symmetric = symm.empty(100)
    for turn in range(10):
        for ranks, group in zip(members, groups, strict=True):
            if rank not in ranks:
                with pytest.warns(UserWarning, match="isn't in the group"):
                    assert symm.all_reduce(torch.ones(1), group=group).item() == 1
                continue
            for tensor in (symmetric, torch.empty(100)):
                symm.all_reduce(tensor.fill_(10**rank + turn), group=group)
                assert tensor.tolist() == [sum(10**r + turn for r in ranks)] * 100


@on_ranks(3)
def test_ranks_that_are_apart_use_gloo(rank, size):
    near, unreachable, uncompiled = (dist.new_group(r) for r in ([0, 1], [0, 1, 2], [0, 1, 2]))
    with pytest.MonkeyPatch.context() as patch:
        if rank == 2:
            patch.setattr(links, "host_identity", lambda: "another-host")
        assert not symm.shares_memory()
        assert rank == 2 or symm.shares_memory(near)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 2:  # a cloned virtual machine looks like the same host
            patch.setattr(links, "_address", lambda name: f"\0torchkeel-clone-{name}")
        assert not symm.shares_memory(unreachable)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            patch.setattr(compiled, "native", None)
        assert symm.all_reduce(torch.ones(1), group=uncompiled).item() == 3
        assert not symm.shares_memory(uncompiled)

    for seed, (dtype, op) in enumerate(CASES):
        every = inputs(size, (5, 40), dtype, seed)
        result = symm.all_reduce(every[rank].clone().T, op).T
        tolerance = {"rtol": 0.05, "atol": 0.05} if dtype in HALVES else {}
        torch.testing.assert_close(result, reduced(every, op), **tolerance)
        assert_same_bits_on_all_ranks(result)
    assert symm.all_reduce(torch.empty(0)).shape == (0,)
    assert symm.all_reduce(symm.empty(()).fill_(1)).item() == 3

    with pytest.raises(symm.MismatchError, match=r"rank 2 called .* float32\[3\]"):
        symm.all_reduce(torch.ones(1 + rank))
    with pytest.raises(torchkeel.UnsupportedError, match="a group for each host"):
        symm.rendezvous(symm.empty(1), dist.group.WORLD)
    assert symm.all_reduce(torch.ones(1)).item() == 3


@on_ranks(1)
def test_a_fake_group_is_left_to_its_backend(rank, size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    with pytest.raises(torchkeel.UsageError, match="init_process_group"):
        symm.all_reduce(torch.ones(1))
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    assert not symm.shares_memory()
    assert symm.all_reduce(torch.ones(5)).shape == (5,)

    dist.destroy_process_group()
    dist.init_process_group("cuda:fake", store=FakeStore(), rank=3, world_size=8)
    with pytest.raises(torchkeel.UnsupportedError, match="no backend for the CPU"):
        symm.all_reduce(torch.ones(5))
