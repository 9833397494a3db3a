"""Switching the virtual GPU on: its options, and what it refuses."""

import os
import sys
from pathlib import Path

import pytest

from processes import execute, python
from torchkeel import virtual_gpu
from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.snapshots.loading import load


@pytest.mark.parametrize(
    ("card", "options", "error", "message"),
    [
        ("a1000000", {}, UsageError, "a1000000"),
        ("t4", {"device_count": 0}, UsageError, "1 to 64"),
        ("t4", {"conf": "max_split_size_mb:many"}, UsageError, "max_split_size_mb"),
    ],
)
def test_bad_requests_are_refused(card, options, error, message, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(error, match=message):
        virtual_gpu.activate(card, compute_values=False, **options)
    assert virtual_gpu.active() is None


def test_it_says_so_if_torch_came_first(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", sys)
    with pytest.raises(UnsupportedError, match="torch was imported too early"):
        virtual_gpu.activate("t4", compute_values=True)


def test_a_plan_on_a_hopper_card(tmp_path):
    """One process for several options, since each costs an import of torch."""
    result = python(
        f"""
        import os, pickle, sys
        from torchkeel import virtual_gpu

        gpu = virtual_gpu.activate(
            "h100-80gb", compute_values=False, keep_going=True, record=True, context_bytes=1 << 30
        )
        assert "torch" not in sys.modules
        import torch

        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        free, total = torch.cuda.mem_get_info()
        assert total - free == 1 << 30
        x = torch.ones(1, 2, 16, 16, dtype=torch.half, device="cuda")
        cudnn = torch.nn.attention.SDPBackend.CUDNN_ATTENTION
        assert torch._fused_sdp_choice(x, x, x) == cudnn.value
        x @ x
        assert torch.cuda.memory_allocated() == x.nbytes + (32 << 20)

        torch.cuda.memory._record_memory_history()
        held = [torch.ones(15 << 30, device="cuda") for _ in range(4)]
        assert [overflow.raised for overflow in gpu.overflows] == [False]
        assert gpu.peak_reserved() > 240 << 30
        own = torch.cuda.memory._snapshot()["device_traces"][0]
        assert sum(event["action"] == "alloc" for event in own) == 4
        with open({str(tmp_path / "plan.pickle")!r}, "wb") as file:
            pickle.dump(gpu.snapshot(), file)
        """
    )
    assert [line for line in result.stderr.splitlines() if "building" not in line] == []
    trace = load(tmp_path / "plan.pickle").trace_of(0)
    assert [event.action for event in trace[:2]] == ["segment_map", "alloc"]


PROGRAMS = """
def attention():
    query, key, value = (torch.randn(8, 4096, 16, device="cuda").requires_grad_() for _ in "qkv")

    def softmax(scores):
        top = scores.max(-1, keepdim=True).values
        powers = (scores - top).exp()
        return powers / powers.sum(-1, keepdim=True)

    def attend():
        scores = torch.einsum("bqd,bkd->bqk", query, key) / 4
        return torch.einsum("bqk,bkd->bqd", softmax(scores), value)

    output = attend()
    loss = output.sum()
    loss.backward()
    return torch.cuda.memory._snapshot()


def cross_entropy():
    logits = torch.randn(1024, 128000, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels = torch.randint(128000, (1024,), device="cuda")
    loss = torch.nn.functional.cross_entropy(logits, labels)
    loss.backward()
    return torch.cuda.memory._snapshot()
"""


@pytest.mark.parametrize("name", ["attention", "cross-entropy"])
def test_every_event_matches_a_real_gpu(name, tmp_path):
    folder = os.environ.get("TORCHKEEL_GPU_SNAPSHOTS")
    if not folder:
        pytest.skip("TORCHKEEL_GPU_SNAPSHOTS names no folder of snapshots from real GPUs")
    (tmp_path / "programs.py").write_text("import torch\n" + PROGRAMS)
    python(
        f"""
        import pickle
        from torchkeel import virtual_gpu

        virtual_gpu.activate("a100-80gb", compute_values=False)
        import programs, torch

        torch.cuda.memory._record_memory_history()
        with open("ours.pickle", "wb") as file:
            pickle.dump(programs.{name.replace("-", "_")}(), file)
        """,
        cwd=tmp_path,
    )
    ours, real = (
        [(event.action, event.size) for event in load(path).trace_of(0)]
        for path in (tmp_path / "ours.pickle", Path(folder, f"{name}.pickle"))
    )
    assert ours == real


def test_exit_while_autograd_still_waits_for_the_gil():
    """Without the wait at exit, Python ends that thread inside a destructor, and aborts."""
    python("""
        import ctypes, os, pathlib, sys, time
        from torchkeel import virtual_gpu

        virtual_gpu.activate("t4", compute_values=False)
        import torch

        class SlowToDie:  # gives the thread a turn once Python is shutting down
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        kept, sleep_with_the_gil = SlowToDie(), ctypes.PyDLL(None).usleep
        x = torch.randn(1024, 1280, device="cuda", requires_grad=True)
        (x * 2).sum().backward()
        # From here on, the thread runs only while this one sleeps, and never takes the GIL from it.
        tasks = pathlib.Path("/proc/self/task").iterdir()
        (thread,) = (int(t.name) for t in tasks if "pt_autograd_" in (t / "comm").read_text())
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        os.sched_setaffinity(thread, core)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        sys.setswitchinterval(100)
        (x * 2).sum().backward()
        sleep_with_the_gil(200_000)
    """)


def test_an_unused_gpu_can_become_another_card():
    program = """
from torchkeel import virtual_gpu
from torchkeel.hardware.catalog import find_profile
gpu = virtual_gpu.activate("l4", compute_values=False, record=True)
import torch
torch.cuda.init()
gpu.reconfigure(card := find_profile("h100"), conf="expandable_segments:True", context_bytes=7)
assert torch.cuda.mem_get_info() == (card.total_memory - 7, card.total_memory)
x = torch.ones(8, 1 << 30, device="cuda")  # 32 GiB, which an L4 doesn't have
assert gpu.snapshot()["segments"][0]["is_expandable"]
assert 0.009 < gpu.clock.seconds < 0.02  # at about 3 TB/s
gpu.reconfigure(card)
"""
    assert "can't become another card" in execute(sys.executable, "-c", program).stderr
