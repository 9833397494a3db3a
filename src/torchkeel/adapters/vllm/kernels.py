"""The kernels of vLLM and FlashInfer that their schemas alone don't describe."""

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchkeel import ops
from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.events import KernelLaunch
from torchkeel.virtual_gpu.kernels import custom
from torchkeel.virtual_gpu.tensors import tensors_in


def install(gpu: VirtualGpu, *, is_old: bool) -> None:
    # DeepGEMM calls CUDA itself. CUTLASS and Triton then take the same FP8 weights.
    os.environ.update(VLLM_USE_DEEP_GEMM="0", VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="0")
    custom.WRAPPERS.add("vllm")  # attention and experts: Python that allocates, and calls kernels
    custom.STAND_INS["_C::get_cuda_view_from_cpu_tensor"] = _device_view
    custom.STAND_INS["_C::weak_ref_tensor"] = torch.ops.torchkeel_virtual.borrow.default
    when_imported("vllm.vllm_flash_attn.flash_attn_interface", _describe_attention)
    patching.replace("flashinfer.jit.core:JitSpec.build_and_load", lambda *_, **__: _Unbuilt(gpu))
    _compile_equal_layers_once()

    @patching.wrap("flashinfer.jit.cubin_loader:download_file")
    def download(*_: object, **__: object) -> NoReturn:
        reason = "a plan downloads no kernels. Install flashinfer-cubin, and plan again"
        raise gpu.findings.refuse("FlashInfer's download", reason)

    @patching.wrap("vllm.vllm_flash_attn.cute.interface:_flash_attn_fwd")
    def fourth_attention(_original: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
        """FlashAttention 4 is no operator. It would be compiled, and launched through CUDA."""
        if not (isinstance(q, Tensor) and q.is_cuda):  # a warm-up only compiles it
            return None
        out = options.get("out")
        made, sums = _attention_results(q, v, out)
        out = made if out is None else out
        launch = KernelLaunch(bridge.current_device(), "flash_attention", [q, k, v], [out, sums])
        gpu.events.emit(launch)
        return (out, sums) if is_old else (out, sums, None, None, None)


def _device_view(pinned: Tensor) -> Tensor:
    """A CUDA tensor over pinned memory, which takes none of the card's."""
    host, device = pinned.untyped_storage(), torch.device("cuda", bridge.current_device())
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    vars(storage)["owner"] = pinned
    view = torch.empty(0, dtype=pinned.dtype, device=device)
    return view.set_(storage, pinned.storage_offset(), pinned.shape, pinned.stride())


def _attention_results(q: Tensor, v: Tensor, out: Tensor | None) -> list[Tensor]:
    made = q.new_empty(0) if out is not None else q.new_empty(*q.shape[:-1], v.shape[-1])
    return [made, q.new_empty(q.shape[-2], q.shape[0], dtype=torch.float32)]


def _describe_attention() -> None:
    def third(q: Tensor, _k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
        return [*_attention_results(q, v, rest[3]), q.new_empty(0), q.new_empty(0)]

    fakes: dict[str, Callable[..., Any]] = {
        "_vllm_fa2_C::varlen_fwd": lambda q, _, v, out, *__: _attention_results(q, v, out),
        "_vllm_fa3_C::fwd": third,
        "_vllm_fa3_C::get_scheduler_metadata": lambda batch, *rest: rest[7].new_empty(batch + 1),
    }
    for name, fake in fakes.items():
        ops.registry.find(name).fake_impl.register(fake)


class _Unbuilt:
    """A FlashInfer module that is never compiled. Its Python callers allocate the results."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def __getattr__(self, name: str) -> Callable[..., list[int]]:
        return functools.partial(self._launch, name)

    def _launch(self, name: str, *arguments: object) -> list[int]:
        tensors = [each for each in tensors_in(arguments) if each.is_cuda]
        self._gpu.events.emit(KernelLaunch(bridge.current_device(), name, [], tensors))
        return []


def _compile_equal_layers_once() -> None:
    """vLLM finds equal layers through PyTorch's compile cache, which a plan turns off."""

    @patching.wrap("vllm.compilation.backends:CompilerManager.compile")
    def compile_once(
        original: Any, manager: Any, graph: Any, inputs: Any, *a: Any, **k: Any
    ) -> Any:
        numbers = {node: number for number, node in enumerate(graph.graph.nodes)}
        nodes = [
            (node.target, torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__))
            for node in numbers
            if node.op != "placeholder"
        ]
        layouts = [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in inputs]
        key = repr((nodes, layouts, a[2:3], k.get("compile_range")))
        compiled = vars(manager).setdefault("_torchkeel_compiled", {})
        if key not in compiled:
            compiled[key] = original(manager, graph, inputs, *a, **k)
        return compiled[key]
