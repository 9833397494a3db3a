"""What Inductor's CUDA graph trees (`mode="reduce-overhead"`) need of torch/csrc/cuda/Module.cpp.

They replay graphs without the allocator, and then put their pool back into the state that it had
after a capture. A storage is passed as the address of its StorageImpl.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.snapshots import ALLOCATED
from torchkeel.snapshots.model import PoolId
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.gpu import VirtualGpu


class _Block(NamedTuple):
    segment: int
    address: int
    size: int
    requested: int
    site: int


class PoolState(NamedTuple):
    pool: PoolId
    blocks: list[_Block]


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    memory = gpu.memory

    def checkpoint(device: int, pool: PoolId) -> PoolState:
        with memory.settled():
            return PoolState(pool, _allocated_in(memory.allocators[device], pool))

    def restore(device: int, state: PoolState, stale: Sequence[int], live: Sequence[int]) -> None:
        allocator = memory.allocators[device]
        with memory.settled():
            for block in _allocated_in(allocator, state.pool):
                allocator.native.free(block.address, 0)
            allocator.native.poll(0)
            if not all(allocator.native.allocate_at(*block) for block in state.blocks):
                raise RuntimeError("the pool no longer has the segments of its checkpoint")
            for storage in stale:
                bridge.set_owns_block(storage, False)
            for storage in live:
                if memory.requested(bridge.block_of(storage) or 0):
                    bridge.set_owns_block(storage, True)

    def has_exactly(device: int, pool: PoolId, addresses: set[int]) -> bool:
        return addresses == {block.address for block in checkpoint(device, pool).blocks}

    def free_block_of(storage: int) -> None:
        if not bridge.owns_block(storage):
            raise RuntimeError("Expected standard deleter")
        bridge.set_owns_block(storage, False)
        if address := bridge.block_of(storage):
            memory.free(address)

    return {
        "_cuda_CUDAAllocator_AllocatorState": PoolState,
        "_cuda_getCheckpointState": checkpoint,
        "_cuda_setCheckpointPoolState": restore,
        "_cuda_checkPoolLiveAllocations": has_exactly,
        "_free_And_Remove_DeleterFn": free_block_of,
        "_has_Standard_Deleter": lambda storage: bool(bridge.owns_block(storage)),
        "_set_storage_data_ptr_access_error_msg": lambda storage, message: bridge.revoke_data(
            storage, message.encode()
        ),
        "_set_storage_access_error_msg": lambda tensor, message: bridge.revoke_storage(
            _torch.address_of_impl(tensor), message.encode()
        ),
        "_construct_CUDA_Tensor_From_Storage_And_Metadata": _tensor_over,
        "_tensors_data_ptrs_at_indices_equal": lambda tensors, addresses, indices: all(
            tensors[index].data_ptr() == addresses[index] for index in indices
        ),
    }


def _allocated_in(allocator: CachingAllocator, pool: PoolId) -> list[_Block]:
    return [
        _Block(segment, address, size, requested, site)
        for segment, number, *_, blocks in allocator.native.segments()
        if allocator.pools.ids[number] == pool
        for address, size, requested, state, site in blocks
        if state == ALLOCATED
    ]


def _tensor_over(metadata: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    with _torch.without_torch_function(), _torch.without_dispatch_modes():
        tensor = torch.empty(0, dtype=metadata["dtype"], device=storage.device)
        return tensor.set_(
            storage, metadata["storage_offset"], metadata["size"], metadata["stride"]
        )
