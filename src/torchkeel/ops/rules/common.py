"""The vocabulary of the built-in rules."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchkeel.ops._torch import builtin_overloads
from torchkeel.ops.entries import registry, traits_of
from torchkeel.ops.parts import Workspace

Needs = Iterator[int | Workspace]
Rule = TypeVar("Rule", bound=Callable[..., Any])

FLOAT, LONG = 4, 8  # bytes

TORCH_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
NEWEST_KNOWN_RELEASE = (2, 14)  # the last one against which the rules were checked


def overloads_of(*operators: str) -> list[str]:
    return [name for operator in operators for name in builtin_overloads()[operator]]


def describe(names: Iterable[str], **traits: object) -> None:
    for name in names:
        for trait, value in traits.items():
            setattr(traits_of(f"aten::{name}"), trait, value)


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
    return tensor.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def is_deterministic(*, strictly: bool = False) -> bool:
    """Some kernels stay as they are when PyTorch is only asked to warn of nondeterminism."""
    only_warns = strictly and torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which CUDA kernels add up values of `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def multiprocessors(tensor: Tensor) -> tuple[int, int]:
    """How many the tensor's card has, and how many threads each of them can hold."""
    card = torch.get_device_module(tensor.device).get_device_properties(tensor.device)
    if tensor.is_xpu:
        return card.gpu_subslice_count, card.max_work_group_size
    return card.multi_processor_count, card.max_threads_per_multi_processor


def divide_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple
