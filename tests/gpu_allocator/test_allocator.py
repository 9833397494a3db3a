import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_allocator import invariants
from gpu_allocator.programs import SETTINGS, FallingDriver, Machine, random_program
from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.gpu_allocator.allocator import CachingAllocator, TieBreak
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import History
from torchkeel.gpu_allocator.out_of_memory import OutOfMemory
from torchkeel.gpu_allocator.settings import MIB, Settings
from torchkeel.gpu_allocator.snapshots import segments_of, snapshot
from torchkeel.snapshots.statistics import flatten

POOL, OTHER_POOL = (0, 1), (0, 2)


def device(text="", mebibytes=1024, **options):
    return CachingAllocator(Driver(mebibytes * MIB), Settings.parse(text), **options)


def cache(allocator, *mebibytes):
    """Leave one free segment of each size in the cache, and return their addresses."""
    blocks = [allocator.malloc(size * MIB) for size in mebibytes]
    addresses = [block.address for block in blocks]
    for block in blocks:
        allocator.free(block)
    return addresses


def segment_sizes(allocator):
    return [segment["total_size"] / MIB for segment in segments_of(allocator)]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1 << 32),
    text=st.sampled_from(SETTINGS),
    backend=st.sampled_from(["cuda", "xpu"]),
    tie_break=st.sampled_from(TieBreak),
    mebibytes=st.integers(64, 1024),
)
def test_invariants_hold_and_everything_can_be_given_back(
    seed, text, backend, tie_break, mebibytes
):
    machine = Machine(mebibytes * MIB, text, backend=backend, tie_break=tie_break)
    allocator = machine.allocator
    for command in random_program(seed, 150, ("streams", "flushes", "pools", "switches")):
        machine.execute(*command)
        invariants.check(allocator)
    machine.run([("free", name) for name in machine.blocks])
    for pool_id in allocator.pools.ids:
        allocator.pools[pool_id].users = 0
    allocator.empty_cache()
    assert segments_of(allocator) == []


@pytest.mark.parametrize(
    ("text", "requested", "block", "segment"),
    [
        ("", 1, 512, 2 * MIB),
        ("", MIB, MIB, 2 * MIB),
        ("", MIB + 1, MIB + 512, 20 * MIB),
        ("", 10 * MIB, 10 * MIB, 10 * MIB),
        ("", 11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        ("", 11 * MIB, 12 * MIB, 12 * MIB),  # a remainder of 1 MiB is not split off
        ("large_segment_size_mb:64", 2 * MIB, 2 * MIB, 64 * MIB),
        ("roundup_power2_divisions:4", 2048, 2048, 2 * MIB),
        ("roundup_power2_divisions:4", 65 * MIB, 80 * MIB, 80 * MIB),
        ("max_split_size_mb:20", 20 * MIB + 1, 22 * MIB, 22 * MIB),
        ("expandable_segments:True", 21 * MIB, 21 * MIB, 40 * MIB),
    ],
)
def test_sizes(text, requested, block, segment):
    allocator = device(text)
    assert allocator.malloc(requested).size == block
    assert allocator.reserved.current == segment


def test_the_smallest_free_block_of_the_stream_wins():
    allocator = device()
    addresses = cache(allocator, 60, 30, 40)
    assert allocator.malloc(35 * MIB, stream=1).address not in addresses
    assert allocator.malloc(35 * MIB).address == addresses[2]


@pytest.mark.parametrize(
    ("tie_break", "winner"), [(TieBreak.ADDRESS, 1), (TieBreak.SEGMENT_AGE, 0)]
)
def test_tie_breaks(tie_break, winner):
    allocator = CachingAllocator(FallingDriver(1 << 30), tie_break=tie_break)
    addresses = cache(allocator, 30, 30)
    assert allocator.malloc(30 * MIB).address == addresses[winner]


def test_the_best_fit_is_found_among_thousands_of_holes():
    allocator, rng = device(), random.Random(0)
    blocks = [allocator.malloc(512 * rng.randint(1, 40)) for _ in range(6000)]
    for block in rng.sample(blocks[::2], 3000):
        allocator.free(block)
    invariants.check(allocator)
    for size in (512 * rng.randint(1, 40) for _ in range(40)):
        blocks = [block for segment in segments_of(allocator) for block in segment["blocks"]]
        holes = [(b["size"], b["address"]) for b in blocks if b["state"] == "inactive"]
        assert allocator.malloc(size).address == min(h for h in holes if h[0] >= size)[1]
    invariants.check(allocator)


@pytest.mark.parametrize(("size", "reused"), [(30, False), (80, False), (81, True)])
def test_an_oversize_block_serves_only_requests_close_to_its_size(size, reused):
    allocator = device("max_split_size_mb:64")
    [address] = cache(allocator, 100)
    assert (allocator.malloc(size * MIB).address == address) is reused


def test_a_full_device_gives_back_an_oversize_block_before_it_flushes():
    allocator = device("max_split_size_mb:64", 200)
    cache(allocator, 20, 70, 100)
    allocator.malloc(30 * MIB)
    assert segment_sizes(allocator) == [20, 100, 30]
    assert allocator.stats()["num_alloc_retries"] == 0


def test_a_full_device_flushes_and_then_fails_with_pytorchs_words():
    allocator = device(mebibytes=100)
    cache(allocator, 30, 40)
    allocator.malloc(50 * MIB)
    assert segment_sizes(allocator) == [50]
    with pytest.raises(OutOfMemory) as caught:
        allocator.malloc(51 * MIB)
    assert str(caught.value).startswith(
        "CUDA out of memory. Tried to allocate 52.00 MiB. GPU 0 has a total capacity of 100.00 MiB "
        "of which 50.00 MiB is free. Of the allocated memory 50.00 MiB is allocated by PyTorch, "
        "and 0 bytes is reserved by PyTorch but unallocated. If reserved"
    )
    assert (allocator.stats()["num_alloc_retries"], allocator.stats()["num_ooms"]) == (2, 1)


def test_a_fraction_limits_new_segments_but_not_the_cache():
    allocator = device(mebibytes=100)
    cache(allocator, 60)
    allocator.set_memory_fraction(0.5)
    allocator.malloc(60 * MIB)
    with pytest.raises(OutOfMemory, match=r"50\.00 MiB allowed"):
        allocator.malloc(1)


def test_a_request_can_be_rejected_without_a_flush():
    allocator = device("throw_on_cudamalloc_oom:True", 100)
    cache(allocator, 60)
    with pytest.raises(OutOfMemory, match="preemptively rejected"):
        allocator.malloc(70 * MIB)
    assert (allocator.stats()["num_oom_rejections"], segment_sizes(allocator)) == (1, [60])


@pytest.mark.parametrize(("fraction", "left"), [(1, [30, 20, 50]), (0.9, [20, 50])])
def test_garbage_collection_takes_the_oldest_and_needs_a_limit(fraction, left):
    allocator = device(
        f"garbage_collection_threshold:0.2,per_process_memory_fraction:{fraction}", 200
    )
    old, young = allocator.malloc(30 * MIB), allocator.malloc(20 * MIB)
    allocator.free(old)
    allocator.free(young)
    allocator.free(allocator.malloc(20 * MIB))
    allocator.malloc(50 * MIB)
    assert segment_sizes(allocator) == left


def test_a_free_waits_for_every_stream_that_used_the_block():
    allocator = device()
    allocator.native.streams_lag = True
    block = allocator.malloc(30 * MIB)
    address = block.address
    for stream in (0, 1, 2):
        allocator.native.record_stream(block.address, stream)
    allocator.free(block)
    stats = flatten(allocator.stats())
    assert (stats["allocated_bytes.all.current"], stats["active_bytes.all.current"]) == (
        0,
        30 * MIB,
    )
    allocator.native.synchronize(1)
    assert allocator.malloc(30 * MIB).address != address
    allocator.native.synchronize(2)
    assert allocator.malloc(30 * MIB).address == address


def test_expandable_segments_give_back_whole_pages_and_fill_the_lowest_gap():
    allocator = device("expandable_segments:True")
    first, middle, _ = (allocator.malloc(size * MIB) for size in (10, 60, 10))
    allocator.free(middle)
    allocator.empty_cache()
    assert segment_sizes(allocator) == [20, 20]
    assert allocator.malloc(25 * MIB).address == first.address + 10 * MIB
    assert segment_sizes(allocator) == [40, 20]


def test_a_private_pool_keeps_its_cache_until_it_is_released():
    allocator = device()
    allocator.pools.begin(POOL)
    [address] = cache(allocator, 30)
    allocator.pools.end(POOL)
    assert cache(allocator, 30) != [address]
    allocator.empty_cache()
    assert flatten(allocator.stats())["reserved_bytes_by_private_pools.0_1.all.current"] == 30 * MIB
    allocator.pools.release(POOL)
    allocator.empty_cache()
    assert segments_of(allocator) == []


def test_a_full_device_borrows_from_a_pool_that_allows_it():
    allocator = device(mebibytes=100)
    block = allocator.malloc(80 * MIB, pool_id=allocator.pools.acquire(POOL, use_on_oom=True))
    address = block.address
    allocator.free(block)
    assert allocator.malloc(30 * MIB).address == address


def test_graph_capture_neither_completes_frees_nor_flushes():
    allocator = device(mebibytes=100)
    block = allocator.malloc(60 * MIB)
    allocator.native.record_stream(block.address, 1)
    allocator.free(block)
    allocator.pools.begin(POOL, capturing=True)
    with pytest.raises(OutOfMemory):
        allocator.malloc(60 * MIB)
    assert allocator.stats()["active"]["all"]["current"] == 1
    allocator.pools.end(POOL)
    allocator.malloc(70 * MIB)


@pytest.mark.parametrize(("backend", "winner"), [("cuda", OTHER_POOL), ("xpu", POOL)])
def test_which_of_two_scopes_wins(backend, winner):
    allocator = device(backend=backend)
    allocator.pools.begin(POOL)
    allocator.pools.begin(OTHER_POOL)
    allocator.pools.begin((0, 3), stream=7)
    allocator.malloc(1)
    assert segments_of(allocator)[0]["segment_pool_id"] == winner


def test_xpu_ignores_cudas_settings_and_keeps_fewer_counts():
    allocator = device("roundup_power2_divisions:2,max_split_size_mb:20", 100, backend="xpu")
    allocator.set_memory_fraction(1.0)
    assert allocator.malloc(66 * MIB).size == 66 * MIB
    with pytest.raises(OutOfMemory, match=r"^XPU .* 100\.00 MiB allowed; .*`empty_cache`"):
        allocator.malloc(66 * MIB)
    stats = allocator.stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"], stats["max_split_size"]) == (1, 0, 0)


def test_a_pool_with_its_own_allocator_never_expands():
    cuda, xpu = (device("expandable_segments:True", backend=name) for name in ("cuda", "xpu"))
    cuda.malloc(1, pool_id=cuda.pools.acquire(POOL, custom_allocator=True))
    assert not segments_of(cuda)[0]["is_expandable"]
    with pytest.raises(UnsupportedError):
        xpu.malloc(1, pool_id=xpu.pools.acquire(POOL, custom_allocator=True))


def test_misuse_is_refused_and_harms_nothing():
    allocator = device()
    block = allocator.malloc(1)
    allocator.free(block)
    for misuse in (
        lambda: allocator.free(block),
        lambda: allocator.malloc(0),
        lambda: allocator.set_memory_fraction(float("nan")),
        lambda: allocator.pools.end(POOL),
        lambda: allocator.pools.release(POOL),
    ):
        with pytest.raises(UsageError):
            misuse()
    with pytest.raises(OutOfMemory, match="more than 1EB"):
        allocator.malloc(1 << 60)
    invariants.check(allocator)


def test_pytorch_reads_the_snapshot_and_the_statistics(monkeypatch):
    import torch
    from torch.cuda import _memory_viz

    allocator = device(device=1)
    allocator.record_history(History(max_entries=3))
    allocator.free(allocator.malloc(100))
    allocator.malloc(3 * MIB, frames=[{"filename": "train.py", "line": 7, "name": "step"}])
    data = snapshot(allocator)
    assert [[event["action"] for event in trace] for trace in data["device_traces"]] == [
        [],
        ["free_completed", "segment_alloc", "alloc"],
    ]
    assert snapshot(allocator)["device_traces"][1][-1]["action"] == "snapshot"
    assert "total_allocated: 3.0MiB" in _memory_viz.segsum(data)
    monkeypatch.setattr(
        torch.cuda.memory, "memory_stats_as_nested_dict", lambda device: allocator.stats()
    )
    assert "22528 KiB" in torch.cuda.memory_summary("cuda:1")
