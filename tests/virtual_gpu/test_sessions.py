"""The virtual GPU must be there before torch is, so its checks run in pytest sessions of their own.

To run some of them directly:

    CHECK_MODE=planning PYTHONPATH=tests/virtual_gpu pytest -p virtual_session FILE
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from processes import execute

HERE = Path(__file__).parent
SECONDS = 600


def run_checks(patterns, mode, devices, folder, card="a100-80gb"):
    files = [file for pattern in patterns.split() for file in sorted(HERE.glob(pattern))]
    result = execute(
        *(sys.executable, "-m", "pytest", "-p", "virtual_session", "-p", "no:cacheprovider"),
        *("--quiet", "--tb=short", "--basetemp", folder, *files),
        env={
            "CHECK_CARD": card,
            "CHECK_MODE": mode,
            "CHECK_DEVICES": str(devices),
            "PYTHONPATH": str(HERE),
            "HF_HUB_OFFLINE": "1",
        },
        timeout=SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(SECONDS)
@pytest.mark.parametrize(("mode", "devices"), [("planning", 1), ("computing", 2)])
def test_session(mode, devices, tmp_path):
    run_checks(f"{mode}/check_*.py", mode, devices, tmp_path)


@pytest.mark.timeout(SECONDS)
@pytest.mark.parametrize("mode", ["planning", "computing"])
@pytest.mark.parametrize(("vendor", "card"), [("amd", "mi300x"), ("intel", "arc-b580")])
@pytest.mark.slow
def test_other_vendors_session(vendor, card, mode, tmp_path):
    """The checks that aren't about NVIDIA's kernels or `torch.cuda`, and the vendor's own."""
    shared = "planning/check_training.py planning/check_ranks.py planning/check_libraries.py"
    patterns = {
        "planning": f"vendors/check_{vendor}.py {shared}",
        "computing": "computing/check_values.py",
    }
    run_checks(patterns[mode], mode, 1, tmp_path, card)


@pytest.mark.timeout(SECONDS)
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize(("name", "mode"), [("*", "planning"), ("triton", "computing")])
def test_compiler_session(name, mode, tmp_path):
    run_checks(f"compiler/check_{name}.py", mode, 1, tmp_path)
