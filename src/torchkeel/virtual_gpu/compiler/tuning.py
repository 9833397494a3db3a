"""The choices that Inductor makes by timing on the card, and the memory that the timing takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.hardware.catalog import find_profile
from torchkeel.ops.costs import precision_of
from torchkeel.timing.card import Card, missing_rates
from torchkeel.timing.kernels import device_seconds
from torchkeel.timing.work import Product, Work
from torchkeel.virtual_gpu.clock import tasks
from torchkeel.virtual_gpu.events import Event, OperatorCall
from torchkeel.virtual_gpu.gpu import VirtualGpu

_CARD_WITH_RATES = "a100-40gb"  # stands in for a profile that has none, since only ratios matter
_LEAST_SECONDS = 1e-6  # Inductor divides by its timings
# Assumed. No fitted kernel is unaligned, and the clock understates what that costs tensor cores.
# Padding takes more memory, so this errs on the safe side.
_UNALIGNED = 2


def install(gpu: VirtualGpu) -> None:
    def card() -> Card:
        return Card(find_profile(_CARD_WITH_RATES) if missing_rates(gpu.profile) else gpu.profile)

    def benchmark(_self: Any, call: Callable[[], object], *_args: Any, **_kwargs: Any) -> float:
        """Milliseconds by the clock's model, which tells whether padding a product pays."""
        seconds = [_LEAST_SECONDS]

        def add(event: Event) -> None:
            if isinstance(event, OperatorCall):
                seconds.extend(_seconds(card(), each) for each in tasks.of_operator(event).work)

        with gpu.events.watching(add):
            call()
        _with_flush_buffer(call)
        return 1000 * sum(seconds)

    patching.replace(
        "torch._inductor.runtime.benchmarking:TritonBenchmarker.benchmark_gpu", benchmark
    )
    patching.replace(
        "torch._inductor.runtime.benchmarking:InductorBenchmarker.benchmark_gpu", benchmark
    )
    # The originals ask nvidia-smi and the driver for clock rates.
    patching.replace(
        "torch._inductor.utils:get_device_tflops",
        lambda dtype: card().peak(precision_of(dtype)) / 1e12,
    )
    patching.replace(
        "torch._inductor.utils:get_gpu_dram_gbps", lambda: card().memory_bandwidth / 1e9
    )

    @patching.wrap("torch._inductor.select_algorithm:AlgorithmSelectorCache.__call__")
    def select(
        original: Any, selector: Any, name: str, choices: Any, input_nodes: Any, layout: Any,
        input_gen_fns: Any = None, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """cuBLAS or cuDNN wins where it competes, and otherwise the first template."""
        choices = [choice for choice in choices if choice is not None]
        if layout.device.type == "cuda" and len(choices) > 1:
            examples = selector.get_inputs(choices, input_nodes, layout, input_gen_fns)
            _with_flush_buffer(lambda: None)
            del examples
            choices = [selector.pick_deterministic_choice(choices)]
        return original(
            selector, name, choices, input_nodes, layout, input_gen_fns, *args, **kwargs
        )


def tune_kernel(tuner: Any, arguments: Mapping[str, Any]) -> None:
    """Allocate what a kernel's first launch does, when it has configurations to compare.

    Inductor times it on copies of the tensors that it changes. Where those would raise the peak
    so far, it keeps them on the host instead.
    """
    descends = tuner.inductor_meta.get("coordinate_descent_tuning") and tuner.size_hints
    if len(tuner.configs) == 1 and not descends:
        return
    room = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    sizes = []
    for name, tensor in arguments.items():
        if name in tuner.mutated_arg_names:
            size = _span(tensor)
            if size <= room or not tuner.optimize_mem:
                sizes.append(size)
                room -= size

    def copy() -> object:
        return [_allocate(size) for size in sizes]

    copy()
    _with_flush_buffer(copy)


def _seconds(card: Card, work: Work) -> float:
    is_slowed = isinstance(work, Product) and not work.is_aligned and work.precision != "float32"
    return device_seconds(card, work) * (_UNALIGNED if is_slowed else 1)


def _with_flush_buffer(call: Callable[[], object]) -> None:
    flush = _allocate(torch.cuda.get_device_properties().L2_cache_size)
    call()
    del flush


def _allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
