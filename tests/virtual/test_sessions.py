"""The virtual GPU must be there before torch is, so its checks run in pytest sessions of their own.

To run some of them directly:

    CHECK_MODE=planning PYTHONPATH=tests/virtual pytest -p virtual_session FILE
"""

import sys
from pathlib import Path

import pytest

from processes import execute

HERE = Path(__file__).parent


@pytest.mark.parametrize(("mode", "devices"), [("planning", "1"), ("computing", "2")])
def test_session(mode, devices, tmp_path):
    result = execute(
        *(sys.executable, "-m", "pytest", "-p", "virtual_session", "-p", "no:cacheprovider"),
        *("--quiet", "--tb=short", "--basetemp", tmp_path, *sorted((HERE / mode).glob("*.py"))),
        env={
            "CHECK_MODE": mode,
            "CHECK_DEVICES": devices,
            "PYTHONPATH": str(HERE),
            "HF_HUB_OFFLINE": "1",
        },
    )
    assert result.returncode == 0, result.stdout + result.stderr
