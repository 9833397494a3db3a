"""One rank's memory under PyTorch's kinds of parallelism, against arithmetic."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from virtual_session import DEVICE

WIDTH, LAYERS = 4096, 4
CARD = torch.get_device_module(DEVICE)
LAYER = WIDTH * WIDTH * 4
MODEL = LAYERS * LAYER


def layers():
    return nn.Sequential(
        *(nn.Linear(WIDTH, WIDTH, bias=False, device=DEVICE) for _ in range(LAYERS))
    )


def batch():
    return torch.randn(1, WIDTH, device=DEVICE)


def backward(model):
    model(batch()).sum().backward()


@pytest.fixture
def held(in_use):
    """The bytes in use since the check began, give or take the activations of one row."""
    backward(nn.Linear(WIDTH, 2, device=DEVICE))  # takes cuBLAS's workspaces
    before = in_use()
    return lambda: pytest.approx(in_use() - before, abs=LAYER // 256)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("as_view", "copies"), [(False, 3), (True, 2)])
def test_ddp_has_buckets_as_large_as_the_gradients(join, held, rank, as_view, copies):
    join(rank=rank, world_size=8)
    model = DistributedDataParallel(layers(), device_ids=[0], gradient_as_bucket_view=as_view)
    assert held() == 2 * MODEL
    for _ in range(3):  # the second rebuilds the buckets, in the order that rank 0 sends
        backward(model)
    assert held() == copies * MODEL


def test_ddp_with_unused_parameters_and_synchronised_batch_norm(join):
    join(rank=1, world_size=2)
    net = nn.Sequential(nn.Linear(WIDTH, 8), nn.SyncBatchNorm(8)).to(DEVICE)
    net.spare = nn.Parameter(torch.ones(4, device=DEVICE))
    model = DistributedDataParallel(net, find_unused_parameters=True)
    for _ in range(2):
        backward(model)
    assert net.spare.grad is None
    assert net[0].weight.grad is not None


def shard(model, **options):
    for module in [*model, model]:
        fully_shard(module, **options)
    return model


@pytest.mark.parametrize("ranks", [8, 1024])
def test_fsdp2_holds_its_shards_and_the_layer_at_work(join, held, ranks):
    join(rank=ranks - 1, world_size=ranks)
    model, seen = shard(layers()), []
    assert held() == MODEL // ranks
    model[2].register_forward_pre_hook(lambda *_: seen.append(held()))
    backward(model)
    # The layer's weights, and the buffer that they were gathered in, kept to overlap with the next.
    assert seen == [MODEL // ranks + 2 * LAYER]
    assert held() == 2 * MODEL // ranks


def test_fsdp2_peaks_in_backward_with_buffers_on_streams_of_their_own(join, peak, held):
    join(world_size=8)
    model = shard(layers())
    # A layer's weights and gradient, the next one's gather, and the last one's reduce-scatter,
    # when two layers already have the shards of their gradients.
    assert peak(backward, model) == pytest.approx(4 * LAYER + 2 * LAYER // 8, abs=LAYER // 256)
    segments = CARD.memory_snapshot()
    assert len({each["stream"] for each in segments if each["total_size"] >= LAYER}) >= 2


def test_hsdp_shards_within_a_node_alone(join, held, groups):
    join(rank=13, world_size=32, device_id=torch.device(DEVICE, 0))
    mesh = init_device_mesh(DEVICE, (4, 8), mesh_dim_names=("replicate", "shard"))
    model = shard(layers(), mesh=mesh)
    backward(model)
    assert held() == 2 * MODEL // 8
    assert dist.get_process_group_ranks(mesh.get_group("replicate")) == [5, 13, 21, 29]
    assert groups.most_communicators == 3


def test_tensor_parallel_under_fsdp2_with_no_explicit_init(groups, held, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "16")
    mesh = init_device_mesh(DEVICE, (4, 4), mesh_dim_names=("data", "tensor"))
    styles = {"[02]": parallel.ColwiseParallel(), "[13]": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(layers(), mesh["tensor"], styles)
    assert held() == MODEL // 4
    optimizer = torch.optim.AdamW(shard(model, mesh=mesh["data"]).parameters())
    backward(model)
    optimizer.step()
    assert held() == 4 * MODEL // 16
    assert groups.most_communicators == 2


def test_fsdp1_keeps_a_gradient_that_another_stream_reads_until_the_next_allocation(join, held):
    join(rank=2, world_size=8)
    model = FullyShardedDataParallel(layers(), auto_wrap_policy=lambda **_: True)
    for _ in range(2):
        backward(model)
    assert held() == 2 * MODEL // 8 + LAYER
    batch()
    assert held() == 2 * MODEL // 8


def test_fsdp1_cannot_collect_the_state_of_parameters_that_other_ranks_own(join):
    join(world_size=8)
    model = FullyShardedDataParallel(layers(), use_orig_params=True)
    with pytest.raises(SystemExit, match="impossible checkpoint"):
        FullyShardedDataParallel.optim_state_dict(model, torch.optim.Adam(model.parameters()))


def test_zero_keeps_the_state_of_its_own_parameters(join, held):
    join(world_size=LAYERS)
    model = DistributedDataParallel(layers(), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    backward(model)
    optimizer.step()
    assert held() == 2 * MODEL + 2 * LAYER
    with pytest.raises(SystemExit, match="impossible checkpoint"):
        optimizer.consolidate_state_dict()


def test_a_distributed_checkpoint_holds_this_rank_and_loads(join, tmp_path):
    join(rank=3, world_size=256)
    state = shard(layers()).state_dict()
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    [file] = tmp_path.glob("*.distcp")
    assert file.stat().st_size == pytest.approx(MODEL // 256, rel=0.01)
