"""The pools of CUDA graphs and `MemPool`s, and which requests go to them."""

from __future__ import annotations

from torchkeel.base.errors import UsageError
from torchkeel.gpu_core import native
from torchkeel.snapshots.model import DEFAULT_POOL, PoolId


class Pools:
    """The compiled allocator knows a pool by its number, which is its place in `ids`."""

    def __init__(self, allocator: native.Allocator, *, is_cuda: bool) -> None:
        self.ids: list[PoolId] = [DEFAULT_POOL]
        self.numbers = {DEFAULT_POOL: 0}
        self._allocator, self._is_cuda = allocator, is_cuda

    def __getitem__(self, pool_id: PoolId) -> native.Pool:
        return self._allocator.pool(self.numbers[pool_id])

    def acquire(
        self,
        pool_id: PoolId,
        *,
        use_on_oom: bool = False,
        no_split: bool = False,
        custom_allocator: bool = False,
    ) -> PoolId:
        """Create a private pool, or add a user to it. Its cache is kept while it has one."""
        if pool_id not in self.numbers:
            self.numbers[pool_id] = self._allocator.add_pool()
            self.ids.append(pool_id)
        pool = self[pool_id]
        pool.users += 1
        pool.use_on_oom |= use_on_oom and self._is_cuda
        pool.no_split |= no_split and self._is_cuda
        pool.custom_allocator |= custom_allocator
        return pool_id

    def release(self, pool_id: PoolId) -> None:
        if pool_id not in self.numbers or not self[pool_id].users:
            raise UsageError(f"the private pool {pool_id} has no user to release")
        self[pool_id].users -= 1

    def begin(
        self,
        pool_id: PoolId,
        *,
        stream: int | None = None,
        this_thread_only: bool = False,
        capturing: bool = False,
    ) -> None:
        """Acquire a pool, and until `end` send it the requests of one stream or thread, or all.

        Where several scopes would take a request, CUDA's newest wins, and XPU's oldest.
        """
        number, streams = self.numbers[self.acquire(pool_id)], None if stream is None else {stream}
        self._allocator.begin_scope(number, streams, this_thread_only, capturing, self._is_cuda)

    def end(self, pool_id: PoolId) -> None:
        """Stop sending requests to a pool. The user that `begin` added stays until `release`."""
        if pool_id not in self.numbers or not self._allocator.end_scope(self.numbers[pool_id]):
            raise UsageError(f"no allocations are going to the private pool {pool_id}")
