"""Builds the heap's C++ tests (native/tests) with sanitizers, and runs them."""

import platform
import shutil
import sys
from pathlib import Path

import pytest

from processes import execute

ROOT = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
@pytest.mark.slow
def test_the_heap_under_sanitizers(sanitizers):
    build = ROOT / "build" / f"sanitize-{sanitizers.replace(',', '-')}"
    options = [f"-DTORCHKEEL_SANITIZE={sanitizers}", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"]
    # The sanitizers of GCC before 14 can't cope with the address randomisation of new kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if not shutil.which("setarch") or execute(*fixed_addresses, "true").returncode != 0:
        fixed_addresses = []
    for command in (
        [TOOLS / "cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options],
        [TOOLS / "cmake", "--build", build],
        [*fixed_addresses, build / "native" / "heap_tests"],
    ):
        result = execute(*command)
        assert result.returncode == 0, result.stdout + result.stderr
    assert "ok stress_on_pages" in result.stdout
