import random
from collections import deque

import pytest

from mock_snapshot import FORWARD, MIB, RECORDED, Gpu, stack
from torchkeel.analysis.devices import analyse
from torchkeel.analysis.origins import Kind
from torchkeel.snapshots.loading import load


def leaks_of(gpu):
    return [(leak.site.line, leak.bytes_per_step / MIB) for leak in gpu.analysis().growth.leaks]


def test_a_steady_run_with_warm_up_has_no_leak():
    growth = Gpu().build_model().train(5).analysis().growth
    assert (growth.allocated_bytes, growth.leaks) == ([78 * MIB] * 5, [])


@pytest.mark.parametrize("steps", [3, 40])
def test_the_line_that_leaks_is_named(steps):
    assert leaks_of(Gpu().build_model().train(steps, leak=0.5)) == [(9, 0.5)]


def test_two_steps_are_too_few_to_tell():
    assert Gpu().build_model().train(2, leak=1).analysis().growth is None


def test_a_leak_in_every_tenth_step():
    gpu = Gpu().build_model()
    for step in range(41):
        gpu.train(leak=step % 10 == 0)
    assert leaks_of(gpu) == [(9, pytest.approx(0.1, rel=0.001))]


def test_a_leak_is_seen_though_it_is_freed_before_the_snapshot():
    gpu, kept = Gpu().build_model(), []
    for _ in range(5):
        kept.append(gpu.train().allocate(1, stack(9)))
    for block in kept:
        gpu.free(block, stack(10))
    assert leaks_of(gpu) == [(9, 1)]


def holding(sizes, keep, gpu=None):
    """Each step allocates the next size, and the latest `keep` blocks are kept."""
    gpu, kept = gpu or Gpu().build_model(), deque()
    for size in sizes:
        kept.append(gpu.train().allocate(size, stack(9)))
        if len(kept) > keep:
            gpu.free(kept.popleft(), stack(9))
    return gpu


def test_a_buffer_that_fills_and_then_stays_is_no_leak():
    assert leaks_of(holding([1] * 20, keep=5)) == []


@pytest.mark.parametrize("steps", [3, 4, 30])
def test_batches_of_varying_length_are_no_leak(steps):
    for seed in range(10):
        rng = random.Random(seed)
        assert leaks_of(holding([rng.random() for _ in range(steps)], keep=1)) == []


def test_a_tensor_that_is_concatenated_to_for_ever():
    [leak] = holding([n / 16 for n in range(1, 13)], keep=1).analysis().growth.leaks
    assert (leak.bytes_per_step, leak.adds_blocks) == (MIB / 16, False)


def test_a_loop_that_does_not_train():
    gpu = Gpu().build_model()
    for _ in range(8):
        for _layer in range(6):
            gpu.free(gpu.allocate(12, FORWARD), FORWARD)
        gpu.allocate(1, FORWARD)
    assert len(gpu.analysis().step_ends) == 8
    assert leaks_of(gpu) == [(7, 1)]


@pytest.mark.parametrize("first_layer", [[12], [1, 6, 12]], ids=["plain", "with autocast's copies"])
def test_the_layers_of_one_forward_are_not_steps(first_layer):
    gpu = Gpu().build_model()
    for size in first_layer:
        gpu.allocate(size, stack("model.py:3:forward") + FORWARD[1:])
    for _layer in range(12):
        gpu.allocate(12, FORWARD)
    assert gpu.analysis().growth is None


def test_a_recorded_leak():
    [device] = analyse(load(RECORDED))
    [leak] = device.growth.leaks
    assert (leak.site.name, leak.kind) == ("forward", Kind.ACTIVATIONS)
    assert (leak.bytes_per_step, leak.adds_blocks) == (512 * 256 * 4, True)
