"""Rules that were read from PyTorch's source, some of which depend on its release."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu.kernels import attention_choice
from torchkeel.virtual_gpu.vendors.nvidia.kernels import VENDOR

MIB = 1 << 20
IS_NEW = torch.__version__ >= "2.14"


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def indices(limit, *shape):
    return torch.randint(limit, shape, device="cuda")


@pytest.fixture
def deterministic():
    yield lambda **options: torch.use_deterministic_algorithms(True, **options)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("key_heads", "enable_gqa"), [(4, True), (1, False)])
def test_fewer_key_heads_need_the_score_matrix_only_before_2_14(key_heads, enable_gqa, peak):
    query, key = tensor(1, 32, 1024, 64).requires_grad_(), tensor(1, key_heads, 1024, 64)

    def attend():
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=enable_gqa)

    scores = 32 * 1024 * 1024 * 4
    assert (peak(attend) < scores) == IS_NEW
    if IS_NEW:  # three gradients and an accumulator for each query head, and the output's copy
        assert peak(attend().backward, torch.empty_like(query)) >= 5 * query.nbytes


def test_deterministic_flash_keeps_an_accumulator_for_each_block(peak, deterministic):
    def backward():
        query = tensor(1, 1024, 4, 64, dtype=torch.half).transpose(1, 2).requires_grad_()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output = F.scaled_dot_product_attention(query, query.detach(), query.detach())
        return peak(output.backward, torch.empty_like(output))

    plain = backward()
    deterministic(warn_only=True)
    assert backward() == plain
    deterministic()
    assert backward() - plain == (108 // 4 - 1) * MIB


def test_varlen_attention_takes_the_accumulators_of_flash(peak):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    query = tensor(4096, 8, 64, dtype=torch.half).requires_grad_()
    starts = torch.tensor([0, 1000, 4096], dtype=torch.int32, device="cuda")
    output = varlen.varlen_attn(query, query.detach(), query.detach(), starts, starts, 3096, 3096)
    accumulators = (4096 + 2 * 128) * 8 * (64 + 1) * 4
    taken = peak(output.backward, torch.empty_like(output))
    assert taken == pytest.approx(3 * query.nbytes + accumulators, rel=0.01)


def test_what_cudnn_attention_accepts(deterministic):
    def accepts(sm, width=64, length=8, mask=None):
        query, key = (tensor(1, 2, size, width, dtype=torch.half) for size in (length, 8))
        request = attention_choice.Request(query, key, key, mask, 0.0, False, False)
        card = DeviceProfile(name="", product="", architecture=f"sm_{sm}", total_memory=1)
        return VENDOR.attention[attention_choice.CUDNN](request, card)

    assert [accepts(sm, width=256) for sm in (80, 90, 100)] == [False, True, IS_NEW]
    assert [accepts(sm, length=1) for sm in (90, 100)] == [True, not IS_NEW]
    assert [accepts(90, mask=tensor(*[1] * n, 8, 8)) for n in range(3)] == [True, False, True]
    deterministic(warn_only=True)
    assert accepts(90)
    deterministic()
    assert not accepts(90)


def test_masked_scatter_takes_a_prefix_sum_of_the_broadcast_mask(peak):
    x, mask = tensor(1024, 1024), tensor(1024, 1, dtype=torch.bool)
    assert peak(x.masked_scatter_, mask, torch.empty_like(x)) == 9 * MIB


def test_group_norm_copies_a_channels_last_input(peak):
    x = tensor(4, 64, 64, 64).to(memory_format=torch.channels_last)
    assert peak(F.group_norm, x, 8) == pytest.approx(2 * x.nbytes, rel=0.01)


def test_the_gradient_of_cdist_is_stored_for_each_pair(peak):
    x = tensor(1024, 256).requires_grad_()
    distances = torch.cdist(x, x.detach(), p=1)
    assert peak(distances.backward, torch.empty_like(distances)) == (1024 + 1) * MIB


def test_embedding_bags_have_partial_sums_and_a_small_table_has_none(peak, deterministic):
    def backward(embed, rows):
        output = embed(indices(rows, 2048, 10), tensor(rows, 1024).requires_grad_())
        return peak(output.backward, torch.empty_like(output)) - rows * 4096

    assert backward(F.embedding_bag, 4096) == pytest.approx((2048 + 4096) * 4096, rel=0.05)
    assert backward(F.embedding, 2) < MIB or torch.__version__ < "2.11"
    deterministic()
    assert backward(F.embedding, 2) > 2048 * 4096


def test_scatters_count_for_a_mean_and_sort_when_deterministic(peak, deterministic):
    out, source, index = tensor(1024, 256), tensor(1024, 1024), indices(256, 1024, 1024)
    assert peak(out.scatter_add_, 1, index, source) == 0
    assert peak(out.scatter_reduce_, 1, index, source, "mean") == 5.25 * MIB
    deterministic()
    assert peak(out.scatter_add_, 1, index, source) == 6 * index.nbytes


def test_an_accumulated_value_is_expanded(peak):
    x, rows = tensor(1024, 1024), indices(1024, 512)
    taken = peak(x.index_put_, (rows,), tensor(1), accumulate=True)
    assert taken == pytest.approx(2 * MIB, rel=0.01)


def test_randperm_and_unique_sort(peak):
    assert peak(torch.randperm, MIB, device="cuda") == 6 * 8 * MIB
    assert peak(torch.unique, torch.rand(MIB, device="cuda")) == 3 * 4 * MIB


def test_an_rnn_with_batch_first_copies_its_input_and_gradient_in_backward(peak):
    def backward(batch_first):
        output, _ = torch.nn.GRU(256, 256, batch_first=batch_first).cuda()(tensor(64, 64, 256))
        return peak(output.backward, tensor(64, 64, 256))

    assert backward(True) - backward(False) == 2 * 4 * MIB


def test_deleting_a_mem_pool_empties_its_cache():
    before, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor(8 * MIB)
    assert torch.cuda.memory_reserved() == before + 32 * MIB
    del pool
    assert torch.cuda.memory_reserved() == before
