"""Less usual things that work on a real card."""

import copy

import pytest
import torch


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("layout", "indices"), [(torch.sparse_coo, 2 * 4), (torch.sparse_csr, 5 + 4)]
)
def test_a_sparse_tensor_takes_the_memory_of_its_parts(layout, indices, in_use):
    on_host, before = (3 * torch.eye(4)).to_sparse(layout=layout), in_use()
    moved = on_host.cuda()
    assert in_use() - before == 8 * indices + 4 * 4
    assert (moved.is_cuda, moved.layout, moved.values().tolist()) == (True, layout, [3] * 4)
    assert moved.half().clone().cpu().to_dense().equal(on_host.to_dense().half())


def test_a_module_with_a_sparse_buffer_is_moved_and_copied():
    module = torch.nn.Module()
    module.register_buffer("chosen", torch.eye(2, dtype=torch.bool).to_sparse())
    assert copy.deepcopy(module.cuda()).chosen.indices().tolist() == [[0, 1], [0, 1]]


def test_a_number_can_be_copied_into_a_tensor():
    target = torch.zeros(2, dtype=torch.float64, device="cuda")
    assert target.copy_(0.1).tolist() == [0.1, 0.1]
    assert target.long().copy_(7).tolist() == [7, 7]


def test_the_card_reports_its_cache_and_clocks():
    card = torch.cuda.get_device_properties(0)
    # The data sheet of the A100 80GB.
    assert (card.L2_cache_size, card.memory_bus_width) == (40 << 20, 5120)
    assert card.clock_rate == pytest.approx(1_410_000, rel=0.005)
    assert card.memory_clock_rate == pytest.approx(1_593_000, rel=0.005)
