"""The other tests use the kernels that PyTorch's instruction set selects. This forces the rest."""

import sys
from pathlib import Path

import pytest
import torch

from processes import execute, python

FLAGS = {"AVX2": {"avx2", "fma"}, "AVX512": {"avx512bw", "avx512dq", "avx512vl"}}
KERNEL_TESTS = [
    Path(__file__).with_name(f"test_{name}.py")
    for name in ("products", "images", "attention", "activations")
]


@pytest.mark.parametrize("instructions", FLAGS)
def test_kernels_of(instructions):
    if not FLAGS[instructions] <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor lacks {instructions}")
    if instructions == torch.backends.cpu.get_cpu_capability():
        pytest.skip("the other tests use these kernels")
    env = {"ATEN_CPU_CAPABILITY": instructions.lower()}
    loaded = python("from torchkeel.fast import kernels; print(kernels.native().__name__)", env=env)
    assert loaded.stdout.strip() == f"torchkeel.fast._{instructions.lower()}"
    result = execute(
        sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *KERNEL_TESTS, env=env
    )
    assert result.returncode == 0, result.stdout + result.stderr
