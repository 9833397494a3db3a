"""With computed values, a program's own allocator serves the virtual GPU's tensors."""

import subprocess

import pytest
import torch

from processes import TORCHKEEL, execute

LIBRARY = """
#include <stdlib.h>
long live, calls;
void* take(size_t size, int device, void* queue) {
  if (size == 12345) return NULL;
  live += size, ++calls;
  return malloc(size);
}
void give(void* block, size_t size, int device, void* queue) { live -= size, free(block); }
"""
PROGRAM = """
import ctypes, pytest, torch

kind = torch.accelerator.current_accelerator().type
memory, library = getattr(torch, kind).memory, ctypes.CDLL("./own.so")
live, calls = (ctypes.c_long.in_dll(library, name) for name in ("live", "calls"))
own = getattr(memory, f"{kind.upper()}PluggableAllocator")("./own.so", "take", "give")
memory.change_current_allocator(own)
x = torch.arange(1000.0, device=kind, requires_grad=True)
(x * x).sum().backward()
assert (x.grad[-1].item(), live.value) == (1998, 8000) and calls.value > 4
del x
assert live.value == 0
with pytest.raises(RuntimeError, match="must return host memory"):
    torch.empty(12345, dtype=torch.uint8, device=kind)
with pytest.raises(RuntimeError, match="does not yet support getDeviceStats"):
    memory.memory_allocated()
with pytest.raises(RuntimeError, match="already initialized"):
    memory.change_current_allocator(own)
"""


@pytest.mark.parametrize("card", ["l4", "arc-b580"])
@pytest.mark.slow
def test_the_library_is_called_and_a_plan_refuses_it(card, tmp_path):
    if card == "arc-b580" and not hasattr(torch.xpu.memory, "XPUPluggableAllocator"):
        pytest.skip("this PyTorch has no pluggable allocator for XPUs")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "own.so"]
    subprocess.run(build, input=LIBRARY, text=True, check=True)
    (tmp_path / "program.py").write_text(PROGRAM)
    result = execute(TORCHKEEL, "run", "--virtual-gpu", card, "program.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    planned = execute(TORCHKEEL, "plan", "--device", card, "program.py", cwd=tmp_path)
    assert "a plan counts only PyTorch's caching allocator" in planned.stderr
