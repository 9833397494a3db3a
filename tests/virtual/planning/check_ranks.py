"""Data parallelism runs on PyTorch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture(autouse=True)
def eight_ranks():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


def layers():
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4))).cuda()


def test_ddp():
    model = nn.parallel.DistributedDataParallel(layers(), init_sync=False)
    model.register_comm_hook(None, noop_hook)
    model(torch.randn(8, 2048, device="cuda")).sum().backward()
    assert all(weight.grad.is_cuda for weight in model.parameters())


def test_fsdp_keeps_an_eighth(gpu):
    def in_use():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    model = layers()
    whole = in_use()
    for module in [*model, model]:
        fully_shard(module)
    assert whole - in_use() == 56 << 20
    model(torch.randn(8, 2048, device="cuda")).sum().backward()
    assert model[0].weight.grad.to_local().shape == (256, 2048)
    assert gpu.holds_invented_values(model[0].weight)
