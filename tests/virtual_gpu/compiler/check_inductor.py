"""`torch.compile` in a plan."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

MIB = 1 << 20
HALF = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def nothing_is_refused(gpu):
    torch.compiler.reset()
    yield
    assert not gpu.unsupported
    assert not gpu.compiled_at


class Mlp(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width).cuda(), nn.Linear(4 * width, width).cuda()

    def forward(self, x):
        return self.down(F.gelu(self.up(x))).relu()


def test_fused_operators_need_no_temporaries(gpu, peak, launches):
    x = torch.ones(1024, device="cuda")
    compiled = torch.compile(lambda x: x.sin().cos() * 2)
    assert gpu.holds_invented_values(compiled(x))
    assert not gpu.holds_invented_values(x)
    assert peak(compiled, x) == x.nbytes
    assert [launch.bytes_moved for launch in launches] == [2 * x.nbytes] * 2


def test_a_compiled_loss_keeps_one_buffer_of_logits(peak):
    head, x = nn.Linear(64, 32768, bias=False, **HALF), torch.randn(4096, 64, **HALF)
    labels = torch.zeros(4096, dtype=torch.long, device="cuda")
    loss = torch.compile(lambda: F.cross_entropy(head(x).float(), labels))
    loss().backward()
    assert 256 * MIB < peak(lambda: loss().backward()) < 270 * MIB


def test_dynamic_shapes_are_counted_at_their_size(peak, launches):
    compiled = torch.compile(lambda table, rows: table[rows] + 1, dynamic=True)
    table = torch.ones(1000, 64, device="cuda")
    for count in (10, 300):
        rows = torch.zeros(count, dtype=torch.long, device="cuda")
        compiled(table, rows)
        assert launches[-1].bytes_moved == rows.nbytes + 2 * count * 64 * 4
        assert peak(compiled, table, rows) == count * 64 * 4


def test_sizes_that_depend_on_data_pass_inductors_own_assertions():
    def select(x, limit):
        return x[x > 0].sum() + x.new_ones(limit.sum().item()).sum()

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        compiled = torch.compile(select, fullgraph=True)
        result = compiled(torch.randn(64, device="cuda"), torch.ones(4, device="cuda").long())
    assert result.shape == ()


def test_flex_attention_never_makes_its_scores(peak, launches):
    length = 2048
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length)
    q = torch.randn(1, 4, length, 64, **HALF, requires_grad=True)
    attend = torch.compile(flex_attention)
    attend(q, q, q, block_mask=mask).sum().backward()
    forward, backward = (launch.flops for launch in launches if launch.flops)
    assert forward == 4 * q.numel() * length * 17 // 32  # 136 of its 256 blocks
    assert backward == 2.5 * forward
    assert peak(lambda: attend(q, q, q, block_mask=mask).sum().backward()) < 6 * q.nbytes


def kept_blocks(gpu, mask):
    assert not gpu.holds_invented_values(mask.kv_num_blocks)
    return int(mask.kv_num_blocks.sum()), int(mask.full_kv_num_blocks.sum())


def window(batch, head, query, key):
    return (query >= key) & (query - key < 1024)


@pytest.mark.parametrize(("length", "is_compiled"), [(4096, False), (16384, False), (65536, True)])
def test_a_long_block_mask_is_known(gpu, length, is_compiled):
    create = torch.compile(create_block_mask) if is_compiled else create_block_mask
    mask = create(window, None, None, length, length)
    # A row has a partial block at each edge of the window, and seven full ones between them.
    rows = length // 128
    assert kept_blocks(gpu, mask) == (2 * rows - 8, 7 * rows - 28)


def test_a_block_mask_can_be_made_inside_one_graph():
    @torch.compile(fullgraph=True, backend="eager")
    def counts(length):
        return create_block_mask(window, None, None, length, length).kv_num_blocks

    assert counts(256).tolist() == [[[1, 1]]]


def test_a_block_mask_is_known_as_far_as_the_tensors_that_it_reads(gpu):
    def mask_of(documents):
        def same_document(batch, head, query, key):
            return (documents[query] == documents[key]) & (query - key > -8192)

        return create_block_mask(same_document, 2, None, 8192, 8192)

    documents = torch.arange(8192, device="cuda") // 2048
    assert kept_blocks(gpu, mask_of(documents)) == (0, 2 * 4 * 16**2)
    unknown = torch.randn(8192, 4096, device="cuda").argmax(1)
    assert gpu.holds_invented_values(mask_of(unknown).kv_num_blocks)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_cuda_graphs_replay_without_new_memory(mode, launches):
    model, x = Mlp(), torch.randn(512, 256, device="cuda")
    compiled, reserved, counts = torch.compile(model, mode=mode), [], []
    for _ in range(5):
        launches.clear()
        model.zero_grad()
        compiled(x).sum().backward()
        reserved.append(torch.cuda.memory_reserved())
        counts.append(len(launches))
    assert any(each["segment_pool_id"] != (0, 0) for each in torch.cuda.memory_snapshot())
    assert reserved[2] == reserved[4]
    assert counts[3] == counts[4] > 0


def test_a_template_of_a_product_has_its_flops(launches):
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    a, b = torch.randn(128, 256, **HALF), torch.randn(512, 256, **HALF)
    compiled = torch.compile(lambda a: (a @ b.T).relu(), options=options, dynamic=True)
    compiled(a), compiled(a[:64])
    assert [each.flops for each in launches if each.flops] == [2 * n * 256 * 512 for n in (128, 64)]


def test_an_odd_vocabulary_is_padded_as_timing_would_choose(peak):
    x, weight = torch.randn(8192, 768, **HALF), torch.randn(50257, 768, **HALF)
    compiled = torch.compile(lambda: (x @ weight.T).sum())
    compiled()
    assert peak(compiled) >= (8192 + 768) * 50264 * 2


def test_convolutions_and_dropout():
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Dropout(), nn.Conv2d(64, 64, 3)
    model = nn.Sequential(*layers).cuda()
    with torch.autocast("cuda"):
        torch.compile(model)(torch.randn(8, 3, 32, 32, device="cuda")).sum().backward()
    assert model[0].weight.grad.shape == (64, 3, 3, 3)


def test_attention_in_compiled_code(peak):
    q = torch.randn(1, 4, 4096, 64, **HALF, requires_grad=True)
    attend = torch.compile(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True).sum())
    attend().backward()
    assert peak(lambda: attend().backward()) < 12 * q.nbytes


def test_dynamo_sees_no_frame_of_the_virtual_gpu():
    traced = []

    def backend(graph, _inputs):
        traced.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    # The hook breaks the graph, so the first layer runs eagerly while Dynamo is watching.
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
    model[0].register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    torch.compile(model, backend=backend)(torch.ones(4, 4, device="cuda"))
    assert traced == [F.linear]  # as on the CPU


def test_distributed_data_parallel(join, launches):
    join(world_size=4)
    model = Mlp(2048)  # more than one bucket, so Dynamo splits the graph
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model))
    for _ in range(2):
        compiled(torch.randn(8, 2048, device="cuda")).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert any("gelu_backward" in launch.name for launch in launches)


def test_fully_sharded_blocks(join, launches):
    join(world_size=4)
    model = nn.Sequential(Mlp(), Mlp())
    for block in model:
        block.compile()
        fully_shard(block)
    fully_shard(model)(torch.randn(8, 256, device="cuda")).sum().backward()
    assert model[0].up.weight.grad.to_local().shape == (256, 256)
    assert sum("gelu_backward" in launch.name for launch in launches) == 2


def test_collectives_inside_a_graph(join):
    from torch.distributed._functional_collectives import all_gather_tensor

    join(world_size=4)
    world = torch.distributed.group.WORLD
    compiled = torch.compile(lambda x: all_gather_tensor(x + 1, 0, world) * 2, fullgraph=True)
    assert compiled(torch.ones(8, device="cuda")).shape == (32,)


def test_combo_kernels_can_be_timed(launches):
    options = {"combo_kernels": True, "benchmark_combo_kernel": True}
    compiled = torch.compile(lambda a, b: (a.sin(), b.cos()), options=options)
    inputs = torch.ones(64, 4096, device="cuda"), torch.ones(64, 1024, device="cuda")
    compiled(*inputs)
    launches.clear()
    compiled(*inputs)
    assert len(launches) == 1
