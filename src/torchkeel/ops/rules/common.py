"""The vocabulary of the built-in rules."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchkeel.ops.entries import registry
from torchkeel.ops.parts import Workspace

Needs = Iterator[int | Workspace]
Rule = TypeVar("Rule", bound=Callable[..., Any])

FLOAT, LONG = 4, 8  # bytes


def results_of(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        for name in names:
            registry.find(f"aten::{name}").fake_impl.built_in = rule
        return rule

    return enter


def scratch_of(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        for name in names:
            registry.find(f"aten::{name}").scratch.register(rule)
        return rule

    return enter


def contiguous_copy(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> int:
    """What `tensor.contiguous(layout)` allocates."""
    return 0 if tensor.is_contiguous(memory_format=layout) else tensor.nbytes


def is_dense(tensor: Tensor) -> bool:
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which CUDA kernels add up values of `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def divide_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple
