"""`--virtual-gpu`, and the plugin's CUDA paths run on it."""

import os
import sys

import pytest
from platformdirs import user_cache_dir

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the virtual GPU needs Linux")

CACHE = os.environ.get("TORCHKEEL_CACHE") or user_cache_dir("torchkeel")
SUITE = """
    import pytest, torch
    from torchkeel.hardware.capabilities import Capabilities
    from torchkeel.hardware.profile import FEATURES
    from torchkeel.testing import capabilities
    kept = []

    @pytest.mark.no_tensor_leaks
    @pytest.mark.requires("cuda", "sm==89", "multi_gpu")
    def test_a_workspace_is_no_leak(device, tf32):
        a = torch.randn(64, 64, device=device) / 8
        assert a.device == device
        tf32.assert_close((a @ a).cpu(), a.cpu() @ a.cpu())

    @pytest.mark.max_tensor_memory("10MiB")
    def test_over_budget():
        torch.empty(3 << 20, device="cuda:1")

    @pytest.mark.no_tensor_leaks(device="cuda")
    def test_leak():
        kept.extend([torch.ones(1 << 20), torch.ones(1024, device="cuda")])

    def test_gates_answer_from_the_profile():
        profile = Capabilities.from_profile("l4", count=2)
        for gate in (*FEATURES, "memory>=22GiB", "sm>=90", "gpus==2", "nvidia", "cudnn"):
            assert capabilities().check(gate).support == profile.check(gate).support, gate

    def test_mistakes_fail_as_on_a_gpu():
        on_gpu = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(2)
        with pytest.raises(TypeError, match="cpu"):
            on_gpu.numpy()
"""


@pytest.fixture(autouse=True)
def _build_the_bridge_only_once(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_CACHE", CACHE)  # pytester moves HOME, and the cache with it


def test_gates_fixtures_and_memory_markers_in_an_xdist_worker(pytester):
    pytester.makeconftest("import torch\nassert torch.cuda.is_available()")
    pytester.makepyfile(test_it=SUITE)
    options = ["--virtual-gpu=NVIDIA L4", "--virtual-gpu-count=2", "--require=cuda", "-n1"]
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(passed=4, skipped=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "virtual GPU: 2 x l4 (NVIDIA L4)",
            "*needed 12.0 MiB on cuda:1*",
            "*12.0 MiB*test_it.py:16 in test_over_budget*",
            "*4.00 KiB that the test allocated on cuda:0*",
            "*4.00 KiB*test_it.py:20 in test_leak*",
        ]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--virtual-gpu=a100"], "could mean a100-40gb or a100-80gb"),
        (["--virtual-gpu=t4", "--virtual-gpu-count=0"], "not 0"),
        (["--virtual-gpu-count=2"], "needs --virtual-gpu"),
        (["--virtual-gpu=t4", "-p", "eager"], "too early, by eager. *run --virtual-gpu t4"),
        (["--virtual-gpu=t4", "-p", "has_l4"], "already has another: 1 x l4"),
    ],
)
def test_what_cannot_be_provided_is_a_usage_error(pytester, options, message):
    pytester.makepyfile(
        eager="import torch",
        has_l4="from torchkeel import virtual_gpu\nvirtual_gpu.activate('l4', compute_values=True)",
    )
    result = pytester.runpytest_subprocess(*options)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: --virtual-gpu*{message}*"])


def test_an_empty_name_switches_it_off(pytester):
    pytester.makeini("[pytest]\naddopts = --virtual-gpu=t4 --virtual-gpu-count=2")
    result = pytester.runpytest_inprocess("--virtual-gpu=")
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
