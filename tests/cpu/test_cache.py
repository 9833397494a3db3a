import threading
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchkeel
from memory import KiB, MiB, status_bytes, tensor

pytestmark = pytest.mark.usefixtures("heap")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(st.integers(0, 23).flatmap(lambda bits: st.integers(0, 2**bits)), max_size=12))
def test_tensors_are_aligned_and_cost_their_size(sizes):
    kept = []
    for size in sizes:
        allocated, reserved = torchkeel.memory_allocated(), torchkeel.memory_reserved()
        kept.append(torch.empty(size, dtype=torch.uint8))
        assert kept[-1].data_ptr() % 64 == 0
        assert torchkeel.memory_allocated() - allocated == -(-size // 64) * 64
        assert torchkeel.memory_reserved() - reserved <= -(-size // (2 * MiB)) * 2 * MiB


@pytest.mark.parametrize("size", [8 * KiB, 100 * KiB, 3 * MiB])
def test_emptying_the_cache_lowers_rss_between_survivors(size):
    tensors = [tensor(size) for _ in range(96 * MiB // size)]
    survivors = tensors[::8]
    del tensors
    rss, reserved = status_bytes("RssAnon"), torchkeel.memory_reserved()
    torchkeel.empty_cache()
    assert reserved - torchkeel.memory_reserved() > 80 * MiB
    assert rss - status_bytes("RssAnon") > 75 * MiB
    assert all(survivor.all() for survivor in survivors)


def test_a_repeated_step_asks_the_system_for_nothing():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 24, 3), torch.nn.Conv2d(24, 40, 3))
    for step in range(6):
        if step == 3:
            torchkeel.reset_accumulated_memory_stats()
        model(torch.ones(8, 3, 100, 100)).sum().backward()
    assert torchkeel.memory_stats()["reserved_bytes.all.allocated"] <= 2 * MiB
    assert torchkeel.memory_stats()["allocated_bytes.all.allocated"] > 100 * MiB


def test_idle_cache_goes_back_by_itself():
    torchkeel.set_idle_seconds(0.2)
    try:
        burst = tensor(64 * MiB)
        target = torchkeel.memory_reserved() - 62 * MiB
        del burst
        for _ in range(600):
            time.sleep(0.1)
            if torchkeel.memory_reserved() <= target:
                return
        pytest.fail("the cache stayed")
    finally:
        torchkeel.set_idle_seconds(10)


def test_emptying_the_caches_is_safe_beside_running_kernels():
    a = torch.randn(300, 300)
    expected, results = a @ a, []
    worker = threading.Thread(target=lambda: results.extend(a @ a for _ in range(300)))
    worker.start()
    while worker.is_alive():
        torchkeel.empty_cache()
    assert len(results) == 300
    assert all(torch.equal(result, expected) for result in results)
