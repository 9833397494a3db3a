"""Which tensors the heap serves, and which it leaves to others."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import torchkeel
from memory import MiB, tensor
from processes import python

pytestmark = pytest.mark.usefixtures("heap")


def reloaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    buffer.seek(0)
    return torch.load(buffer)


ROUTES = {
    "operator": lambda x: x + 1,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.load": reloaded,
    "legacy torch.load": lambda x: reloaded(x, _use_new_zipfile_serialization=False),
    "UntypedStorage": lambda x: torch.UntypedStorage(x.nbytes),
    "resize_": lambda x: torch.empty(0, dtype=x.dtype).resize_(x.shape),
    "copy on write": lambda x: torch._lazy_clone(x).add_(1),
    "to_mkldnn": lambda x: x.to_mkldnn(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_storage_is_counted(route):
    source = torch.ones(MiB)
    before = torchkeel.memory_allocated()
    made = ROUTES[route](source)
    assert torchkeel.memory_allocated() - before == source.nbytes
    del made
    assert torchkeel.memory_allocated() == before


def test_memory_that_others_own_is_not_counted(tmp_path):
    torch.save(tensor(MiB), tmp_path / "weights.pt")
    before = torchkeel.memory_allocated()
    outsiders = [
        torch.load(tmp_path / "weights.pt", mmap=True),
        torch.from_numpy(np.ones(MiB, np.uint8)),
        torch.from_dlpack(np.ones(MiB, np.uint8)),
        tensor(MiB).share_memory_(),
    ]
    assert torchkeel.memory_allocated() == before
    assert [int(outsider.sum()) for outsider in outsiders] == [MiB] * 4


def test_the_profiler_sees_allocations_and_frees():
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(3 * MiB, dtype=torch.uint8)
    usage = {event.key: event.self_cpu_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == 3 * MiB
    assert sum(usage.values()) == 0


def test_installing_late_twice_and_from_threads():
    python("""
        import gc, os, threading, torch, torchkeel
        assert not hasattr(torch.cpu, "memory_stats") and not torchkeel.is_installed()

        old, resized = torch.arange(1000.0), torch.ones(10)
        mkldnn = torch.ones(500, 500).to_mkldnn()
        quantized = torch.ao.nn.quantized.dynamic.Linear(9, 9)
        expected = quantized(torch.ones(1, 9))

        def install_between_tensors():
            for _ in range(200):
                assert (torch.ones(300) * 2).sum() == 600
                torchkeel.install()

        threading.excepthook = lambda failure: os._exit(1)
        threads = [threading.Thread(target=install_between_tensors) for _ in range(4)]
        with torch.device("meta"):
            [thread.start() for thread in threads]
            torchkeel.install()
        [thread.join() for thread in threads]

        assert torch.cpu.memory_allocated() == 0 and not torch.accelerator.is_available()
        assert old.sum() == 499500 and torch.equal(quantized(torch.ones(1, 9)), expected)
        del old, mkldnn, quantized  # oneDNN frees these through the new deleter
        gc.collect()
        assert torch.cpu.memory_allocated() == 0
        resized.resize_(1024)
        assert torch.cpu.memory_allocated() == 4096 and resized[:10].sum() == 10
    """)
