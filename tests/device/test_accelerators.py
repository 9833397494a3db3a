"""For cuda and xpu, the memory API hands over to PyTorch. No real GPU is involved here."""

from unittest import mock

import pytest
import torch

import torchkeel
from processes import TORCHKEEL, execute
from torchkeel.device import _torch

ON_A_VIRTUAL_GPU = """
import torch, torchkeel
MiB = 2**20
empty = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
assert torchkeel.memory_allocated() == 0

kept = empty(4 * MiB)
assert torchkeel.memory_stats() == torchkeel.memory_stats(0) == torch.cuda.memory_stats()
assert torchkeel.memory_allocated() == 4 * MiB != torch.cpu.memory_allocated()
assert torchkeel.mem_get_info("cuda") == torch.cuda.mem_get_info()
assert torchkeel.memory_summary() == torch.cuda.memory_summary()

with torchkeel.measure() as outer:
    empty(64 * MiB)
    with torchkeel.measure("cuda:0") as inner:
        empty(32 * MiB)
        torchkeel.reset_peak_memory_stats()
assert (outer.peak_increase_bytes, inner.peak_increase_bytes) == (64 * MiB, 32 * MiB)
torchkeel.empty_cache()

torchkeel.record_memory_history(max_entries=100)
failures = []
torchkeel.attach_out_of_memory_observer(lambda *arguments: failures.append(arguments))
try:
    with torchkeel.memory_limit("100MiB"):
        assert torchkeel.get_memory_limit() == 100 * MiB
        empty(200 * MiB)
except torch.OutOfMemoryError:
    assert len(failures) == 1 and torchkeel.get_per_process_memory_fraction() == 1.0
    assert "oom" in [event["action"] for event in torchkeel._snapshot()["device_traces"][0]]
    print(len(torchkeel.memory_snapshot()))
"""


def test_the_api_on_a_virtual_cuda_device():
    result = execute(TORCHKEEL, "run", "--virtual-gpu", "t4", "-c", ON_A_VIRTUAL_GPU)
    assert result.stdout == "1\n", result.stderr


@pytest.fixture
def xpu():
    present = {"is_available": lambda: True, "init": lambda: None, "current_device": lambda: 1}
    with mock.patch.multiple(torch.xpu, **present):
        yield


def test_xpu_calls_reach_pytorch(xpu):
    stat = {"current": 5, "peak": 7, "allocated": 9, "freed": 4}
    stats = {"allocated_bytes": dict.fromkeys(["all", "small_pool", "large_pool"], stat)}
    with mock.patch("torch.xpu.memory_stats_as_nested_dict", autospec=True, return_value=stats):
        assert torchkeel.max_memory_allocated("xpu:1") == 7
        assert "Memory of xpu:1" in torchkeel.memory_summary("xpu")
    with mock.patch("torch.xpu.reset_peak_memory_stats", autospec=True) as reset:
        torchkeel.reset_peak_memory_stats("xpu")
    reset.assert_called_once_with(1)


def test_a_call_that_pytorch_lacks_is_named(xpu):
    with pytest.raises(torchkeel.UnsupportedError, match="no out-of-memory observers for xpu"):
        torchkeel.attach_out_of_memory_observer(print, "xpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_gpu_has_no_memory_and_takes_no_limit():
    assert torchkeel.memory_allocated("cuda") == 0
    with pytest.raises(torchkeel.UnsupportedError, match="no cuda device is available"):
        torchkeel.set_memory_limit("1GiB", "cuda")


def test_a_plugin_for_cuda_is_handed_to_pytorchs_own_class(compile_c):
    source = (str(compile_c("tests/fixtures/allocators.c")), "checked_alloc", "checked_free")
    with (
        mock.patch("torch.cuda.CUDAPluggableAllocator", autospec=True) as own_class,
        mock.patch("torch.cuda.change_current_allocator", autospec=True) as change,
    ):
        torchkeel.change_current_allocator(torchkeel.PluggableAllocator(*source), "cuda")
    own_class.assert_called_once_with(*source)
    change.assert_called_once_with(own_class.return_value)


def test_pytorch_still_has_the_private_names_that_we_use():
    assert _torch.record_memory_history("cuda") is torch.cuda.memory._record_memory_history
    assert _torch.snapshot("cuda") is torch.cuda.memory._snapshot
    with mock.patch("torch.cuda.memory._get_current_allocator", return_value="current"):
        assert _torch.current_allocator("cuda") == "current"


@pytest.mark.skipif(not torch.version.cuda, reason="only CUDA builds have the function")
def test_pytorch_still_takes_out_of_memory_observers():
    assert callable(torch._C._cuda_attach_out_of_memory_observer)
