"""Fails when PyTorch changes a private name that no other check would notice."""

import inspect
import re

import torch

from torchkeel import ops
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.state import stacks

# Calls that have no meaning without a card, and are left undefined.
NOT_SERVED = {"_cuda_cudaHostAllocator", "_cuda_getAllocator", "_cuda_getCurrentSolverHandle"}
NOT_SERVED |= {"_cuda_lock_mutex", "_cuda_unlock_mutex"}


def test_torch_cuda_calls_only_bindings_that_are_ours():
    source = inspect.getsource(torch.cuda) + inspect.getsource(torch.cuda.memory)
    names = set(re.findall(r"_C\.(_cuda_\w+)\(", source)) - NOT_SERVED
    owners = {name: getattr(getattr(torch._C, name, None), "__module__", "") for name in names}
    assert len(owners) > 30
    assert {name for name, owner in owners.items() if "torchkeel" not in str(owner)} == set()


def test_every_operator_in_our_tables_exists():
    names = set(_torch.all_operator_names())
    listed = {entry.qualname for entry in ops.registry if entry.qualname.startswith("aten::")}
    assert listed - names <= {"aten::_scaled_mm_v2"}  # newer than the oldest supported release


def test_the_frames_that_we_look_for_keep_their_names():
    assert hasattr(torch.autograd.graph, stacks.STARTS_BACKWARD)
    assert torch._tensor_str.__file__.endswith(stacks._PRINTER)


def test_attention_backends_keep_their_numbers():
    backend = torch.nn.attention.SDPBackend
    order = (backend.MATH, backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION)
    assert [each.value for each in (*order, backend.CUDNN_ATTENTION)] == [0, 1, 2, 3]
