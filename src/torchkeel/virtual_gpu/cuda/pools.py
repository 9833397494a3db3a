"""`torch.cuda.MemPool`."""

import itertools
from collections.abc import Callable
from typing import Any

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.state.memory import Memory

PoolId = tuple[int, int]


def bindings(
    memory: Memory,
    on_device: Callable[..., Callable[..., Any]],
    refuse_allocator: Callable[[], None],
) -> dict[str, object]:
    numbers = itertools.count(1)
    acquire = on_device(lambda allocator, pool, flags: allocator.pools.acquire(pool, **flags))
    release = on_device(lambda allocator, pool: allocator.pools.release(pool))

    class MemPool:
        allocator = None
        _id: Any = None

        def __init__(
            self,
            allocator: object,
            _by_user: bool,
            use_on_oom: bool = False,
            no_split: bool = False,
        ) -> None:
            if allocator is not None:
                refuse_allocator()
            flags = {"use_on_oom": use_on_oom, "no_split": no_split}
            self._device = bridge.current_device()
            self._id = acquire(self._device, (0, next(numbers)), flags)

        @property
        def id(self) -> Any:
            return self._id

        def use_count(self) -> int:
            return int(memory.allocators[self._device].pools[self._id].users)

        def __del__(self) -> None:
            if self._id is None:
                return
            allocator = memory.allocators[self._device]
            with memory.settled():
                allocator.pools.release(self._id)
                allocator.empty_cache(pool_id=self._id)

    def begin_for_thread(allocator: CachingAllocator, pool: PoolId) -> None:
        allocator.pools.begin(pool, this_thread_only=True)

    def begin_for_stream(allocator: CachingAllocator, pool: PoolId) -> None:
        allocator.pools.begin(pool, stream=bridge.current_stream(allocator.device))

    return {
        "_MemPool": MemPool,
        "_graph_pool_handle": lambda: (0, next(numbers)),
        "_cuda_beginAllocateCurrentStreamToPool": on_device(begin_for_stream),
        "_cuda_beginAllocateToPool": on_device(lambda allocator, pool: allocator.pools.begin(pool)),
        "_cuda_beginAllocateCurrentThreadToPool": on_device(begin_for_thread),
        "_cuda_endAllocateToPool": on_device(lambda allocator, pool: allocator.pools.end(pool)),
        "_cuda_releasePool": release,
    }
