"""`torch.xpu` and the kernels answer as an Arc B580 would."""

import pytest
import torch
import torch._dynamo  # or a call would import it, and leave its frames to the collector
import torch.nn.functional as F

from torchkeel.hardware.capabilities import Capabilities
from torchkeel.ops.rules.common import TORCH_RELEASE

MIB = 1 << 20
needs_2_11 = pytest.mark.skipif(TORCH_RELEASE < (2, 11), reason="older releases lack it")


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="xpu")


def test_the_program_sees_only_an_xpu(gpu):
    assert torch.accelerator.current_accelerator(check_available=True).type == "xpu"
    assert (torch.xpu.device_count(), torch.cuda.is_available()) == (1, False)
    assert (bool(torch.version.xpu), torch.version.cuda, torch.version.hip) == (True, None, None)
    card = torch.xpu.get_device_properties()
    assert (card.name, card.gpu_eu_count) == ("Intel(R) Arc(TM) B580 Graphics", 160)
    assert torch.xpu.get_device_capability()["has_fp64"]
    detected, known = Capabilities.detect(), Capabilities.from_profile(gpu.profile)
    for gate, support in {"xpu": "native", "cuda": "no", "efficient_attention": "emulated"}.items():
        assert detected.check(gate).support == known.check(gate).support == support
    with pytest.raises(AssertionError, match=r'not compiled with CUDA enabled.*use "xpu"'):
        torch.ones(1).cuda()


def test_the_statistics_are_xpus_own():
    take(1)
    torch.xpu.empty_cache()
    torch.xpu.reset_peak_memory_stats()
    torch.xpu.reset_accumulated_memory_stats()
    allocated, reserved = torch.xpu.memory_allocated(), torch.xpu.memory_reserved()
    take(31 * MIB)  # too little is left of its segment to be split off
    nested = torch.xpu.memory_stats_as_nested_dict()
    assert set(nested) == {f"{n}_bytes" for n in ("allocated", "reserved", "active", "requested")}
    assert nested["requested_bytes"]["large_pool"]["freed"] == 31 * MIB
    assert torch.xpu.max_memory_allocated() == allocated + 32 * MIB
    assert torch.accelerator.memory_reserved() == reserved + 32 * MIB
    free, total = torch.xpu.mem_get_info()
    assert total - free == reserved + 32 * MIB
    torch.xpu.empty_cache()
    assert torch.xpu.memory_reserved() == torch.xpu.max_memory_reserved() - 32 * MIB == reserved


@needs_2_11
def test_a_fraction_runs_out_with_xpus_message():
    with pytest.raises(ValueError, match=r"within \(0, 1\]"):
        torch.xpu.set_per_process_memory_fraction(0.0)
    torch.xpu.set_per_process_memory_fraction(0.25)
    try:
        assert torch.xpu.get_per_process_memory_fraction() == pytest.approx(0.25)
        with pytest.raises(torch.OutOfMemoryError, match=r"^XPU out of memory.*`empty_cache`"):
            take(3 << 30)
    finally:
        torch.xpu.set_per_process_memory_fraction(1.0)


@needs_2_11
def test_history_pools_and_graphs():
    torch.xpu.memory._record_memory_history()
    pool, graph, x = torch.xpu.MemPool(), torch.xpu.XPUGraph(), torch.ones(4, device="xpu")
    with torch.xpu.use_mem_pool(pool):
        held = take(30 * MIB)
    snapshot = torch.xpu.memory._snapshot()
    torch.xpu.memory._record_memory_history(None)
    assert [segment["address"] for segment in torch.xpu.memory_snapshot(pool.id)] == [
        held.data_ptr()
    ]
    assert snapshot["device_traces"][0][-1]["addr"] == held.data_ptr()
    assert set(snapshot["allocator_settings"]) == {"PYTORCH_ALLOC_CONF", "expandable_segments"}
    with torch.xpu.graph(graph):
        x *= 2
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 4


@needs_2_11
@pytest.mark.parametrize(("masked", "published"), [(True, 1.660), (False, 0.223)])
def test_attention_peaks_where_a_real_card_did(masked, published):
    """https://github.com/intel/torch-xpu-ops/issues/2390"""
    before = torch.xpu.memory_allocated()
    options = {"device": "xpu", "dtype": torch.bfloat16, "requires_grad": True}
    inputs = [torch.randn(1, 32, 2048, 128, **options) for _ in range(3)]
    mask = torch.ones(1, 1, 2048, 2048, dtype=torch.bool, device="xpu")
    torch.xpu.reset_peak_memory_stats()
    output = F.scaled_dot_product_attention(*inputs, mask if masked else None, is_causal=not masked)
    output.float().pow(2).mean().backward()
    assert (torch.xpu.max_memory_allocated() - before) / 2**30 == pytest.approx(
        published, abs=0.002
    )


def test_inference_with_a_mask_is_fused_and_products_keep_no_workspace(peak, in_use):
    query = torch.empty(1, 8, 4096, 64, device="xpu")
    mask = torch.empty(4096, 4096, device="xpu")
    assert peak(F.scaled_dot_product_attention, query, query, query, mask) < 1.1 * query.nbytes
    before = in_use()
    mask @ mask
    assert in_use() == before


def test_alchemist_has_neither_flash_nor_float64(become):
    become("arc-a770")
    query = torch.empty(1, 1, 64, 64, device="xpu", dtype=torch.half, requires_grad=True)
    assert "Flash" not in F.scaled_dot_product_attention(query, query, query).grad_fn.name()
    with pytest.raises(RuntimeError, match="Required aspect fp64"):
        torch.ones(3, 5, 7, dtype=torch.float64).to("xpu") * 2


def test_what_is_borrowed_or_not_modelled_is_owned_up_to(gpu):
    x = torch.ones(1001, 1001, device="xpu")
    x.T.softmax(1)  # which copies it first
    assert "_softmax" in gpu.findings.notes["borrowed_rules"].text
    torch.compile(torch.neg)(x)
    F.pad(
        torch.empty(1, 1, 1, device="xpu", dtype=torch.uint8).expand(1, 2**16, 2**15),
        [1] * 4,
        "reflect",
    )
    assert [each.name.split(".")[0] for each in gpu.unsupported][:2] == [
        "torch",
        "aten::reflection_pad2d at this size",
    ]
    gpu.findings.compiled_at.clear()
