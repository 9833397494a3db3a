"""Buffers, signals, their accounting, and PyTorch's own names for them."""

import ctypes
import gc
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import torchkeel
from symmetric.ranks import join_group, on_ranks, shared_files
from torchkeel import symmetric_memory as symm

MIB = 1 << 20


@on_ranks(1, 3)
def test_buffers(rank, size):
    tensor = symm.empty(4, 8, dtype=torch.int32).fill_(rank)
    assert symm.is_symm_mem_tensor(tensor[1:].T)
    assert not any(map(symm.is_symm_mem_tensor, [tensor.clone(), tensor.to_sparse()]))
    handle = symm.rendezvous(tensor, dist.group.WORLD)
    if rank == 0:  # only the first is collective
        assert symm.rendezvous(tensor[2], dist.group.WORLD.group_name) is handle
    assert (handle.rank, handle.world_size, handle.buffer_size) == (rank, size, 128)
    assert handle.buffer_ptrs[rank] == tensor.data_ptr()
    assert list((ctypes.c_size_t * size).from_address(handle.buffer_ptrs_dev)) == handle.buffer_ptrs

    right, left = (rank + 1) % size, (rank - 1) % size
    assert handle.get_remote_tensor(right, (4, 8), torch.int32).eq(right).all()
    handle.barrier()
    handle.get_buffer(right, (8,), torch.int32, storage_offset=24).fill_(100 + rank)
    handle.barrier()
    assert tensor[:, 0].tolist() == [rank, rank, rank, 100 + left]

    for complaint, call in {
        "has only 128": lambda: handle.get_buffer(0, (8,), torch.int32, 25),
        "negative": lambda: handle.get_buffer(0, (8,), torch.int32, -1),
        "no rank -1": lambda: handle.get_buffer(-1, (1,), torch.int32),
        f"no rank {size}": lambda: handle.put_signal(size),
        "has only 9216": lambda: handle.get_signal_pad(0, (2305,)),
        "no channel": lambda: handle.barrier(2304 // size),
        "timeout_ms": lambda: handle.wait_signal(0, timeout_ms=-1),
        "symmetric_memory.empty": lambda: symm.rendezvous(torch.ones(1), dist.group.WORLD),
        "uint32": lambda: handle.memset32(tensor, 0, 1),
        "don't lie in": lambda: handle.stream_write_value32(handle.get_signal_pad(0), 2304, 1),
    }.items():
        with pytest.raises(torchkeel.UsageError, match=complaint):
            call()
    with pytest.raises(RuntimeError, match="negative"):
        symm.empty(-1)

    brief = symm.rendezvous(symm.empty(1).fill_(rank), dist.group.WORLD)
    view = brief.get_buffer(right, (), torch.float32)
    del brief
    handle.barrier()
    assert view.item() == right  # its owner has freed it


@on_ranks(2)
def test_signals(rank, size):
    peer = 1 - rank
    tensor = symm.empty(1, dtype=torch.int64)
    handle = symm.rendezvous(tensor, dist.group.WORLD)
    theirs, pad = handle.get_buffer(peer, (1,), torch.int64), handle.get_signal_pad(rank)
    assert (pad.dtype, pad.nbytes) == (torch.uint32, symm.get_signal_pad_size())

    for value in range(200):
        theirs.fill_(value)
        handle.put_signal(peer)
        handle.wait_signal(peer)
        assert tensor.item() == value
        handle.barrier(channel=1)

    handle.put_signal(peer, channel=3)
    with pytest.raises(symm.GroupError, match=f"put_signal .* timed out .* rank {peer}"):
        handle.put_signal(peer, channel=3, timeout_ms=1)  # the first hasn't been taken
    with pytest.raises(symm.GroupError, match="wait_signal on channel 4 timed out"):
        handle.wait_signal(peer, channel=4, timeout_ms=1)
    dist.barrier()
    assert pad.int().nonzero().tolist() == [[size * 3 + peer]]
    handle.wait_signal(peer, channel=3)
    assert not pad.int().any()
    dist.barrier()

    handle.stream_write_value32(handle.get_signal_pad(peer), size * 5 + rank, 1)
    handle.wait_signal(peer, channel=5)
    assert handle.memset32(pad, 100, 2**32 - 1, count=2)[99:103].tolist() == [
        0,
        *[2**32 - 1] * 2,
        0,
    ]

    # Each rank's threads wait while another must run, so they can't be holding the GIL.
    with ThreadPoolExecutor(2) as pool:
        if rank == 0:
            waits = [pool.submit(handle.barrier, 6), pool.submit(symm.all_reduce, torch.ones(1))]
            handle.put_signal(peer, channel=7)
            assert [wait.result() for wait in waits] == [None, 2]
        else:
            handle.wait_signal(peer, channel=7)
            symm.all_reduce(torch.ones(1))
            handle.barrier(6)

    other = symm.rendezvous(tensor, dist.new_group())
    symm.set_signal_pad_size(64)
    assert symm.rendezvous(symm.empty(1), dist.group.WORLD).signal_pad_size == 64
    other.put_signal(peer)
    dist.barrier()
    assert not pad[:size].int().any()  # each group has its own pad


@on_ranks(2)
def test_accounting(rank, size):
    torchkeel.install()
    gc.disable()  # nothing may wait for the collector
    torchkeel.record_memory_history(device="cpu")
    tensor = symm.empty(8 * MIB, dtype=torch.uint8)
    assert torchkeel.memory_allocated("cpu") == 8 * MIB <= torchkeel.memory_reserved("cpu")
    [segment] = [s for s in torchkeel.snapshot("cpu")["segments"] if s["allocated_size"]]
    assert segment["address"] == tensor.data_ptr()
    assert "test_accounting" in [frame["name"] for frame in segment["blocks"][0]["frames"]]

    with torchkeel.memory_limit(12 * MIB, "cpu"):
        files = shared_files()
        with pytest.raises(torch.OutOfMemoryError):
            symm.empty(8 * MIB, dtype=torch.uint8)
        assert shared_files() == files
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(8 * MIB, dtype=torch.uint8)

    handle = symm.rendezvous(tensor, dist.group.WORLD)
    assert torchkeel.memory_allocated("cpu") < 9 * MIB  # the peer counts its own
    symm.all_reduce(tensor)
    del tensor
    assert torchkeel.memory_allocated("cpu") > 8 * MIB
    del handle
    assert torchkeel.memory_allocated("cpu") < 2 * MIB
    dist.destroy_process_group()
    assert (torchkeel.memory_allocated("cpu"), shared_files()) == (0, 0)

    join_group(rank, size, "again")  # it has the name that the first group had
    assert symm.all_reduce(torch.ones(1)).item() == 2


@on_ranks(2)
def test_pytorchs_own_names_work_after_install(rank, size):
    name = "torch.distributed._symmetric_memory"
    if rank == 0:
        __import__(name)
    was_imported = name in sys.modules
    torchkeel.install()
    assert (name in sys.modules) == was_imported
    import torch.distributed._symmetric_memory as pytorchs

    tensor = pytorchs.empty((2, 3), dtype=torch.bfloat16, device="cpu").fill_(rank + 1)
    handle = pytorchs.rendezvous(tensor, group=dist.group.WORLD)
    assert handle.get_buffer(1 - rank, (), torch.bfloat16).item() == 2 - rank
    assert getattr(pytorchs, "is_symm_mem_tensor", symm.is_symm_mem_tensor)(pytorchs.empty(1))
    ops, out = torch.ops.symm_mem, torch.empty_like(tensor)
    assert ops.one_shot_all_reduce(tensor, "sum", "0").eq(3).all()
    assert ops.one_shot_all_reduce_out(tensor, "sum", "0", out) is out
    assert out.eq(3).all()
    assert ops.two_shot_all_reduce_(tensor, "sum", "0") is tensor
    assert ops.two_shot_all_reduce_out(tensor, "sum", "0", out).eq(6).all()
    with pytest.raises(torchkeel.UsageError, match="doesn't go in"):
        ops.one_shot_all_reduce_out(tensor, "sum", "0", out[:1])
    for empty in (pytorchs.empty, symm.empty):  # other devices are still PyTorch's
        with pytest.raises(RuntimeError, match="SymmetricMemory does not support"):
            empty(1, device="meta")

    for method in ("get_buffer", "get_signal_pad", "barrier", "put_signal", "wait_signal"):
        theirs = getattr(pytorchs._SymmetricMemory, method).__doc__
        places = [
            theirs.index(f"{p}:") for p in inspect.signature(getattr(handle, method)).parameters
        ]
        assert places == sorted(places)
        assert theirs.count(": ") == 1 + len(places)
