"""A model is built from its config. Its weights are neither downloaded nor read."""

import re
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.state.values import BLANK

_LOADERS = "vllm.model_executor.model_loader"
_GPTQ = "vllm.model_executor.layers.quantization.utils.gptq_utils"


def install(gpu: VirtualGpu, *, is_old: bool) -> None:
    def leave_unknown(weight: torch.Tensor, *_: object, **__: object) -> None:
        if gpu.values and weight.is_cuda:
            gpu.values.mark(weight, BLANK)

    patching.replace(f"{_LOADERS}.weight_utils:initialize_single_dummy_weight", leave_unknown)
    if not is_old:
        return

    @patching.wrap(f"{_LOADERS}.dummy_loader:DummyModelLoader.load_weights")
    def load_by_layer(original: Any, loader: object, model: torch.nn.Module, config: Any) -> None:
        """A real load quantizes each layer as it arrives, and never holds them all unquantized."""
        for layer in list(model.modules()):
            method = getattr(layer, "quant_method", None)
            if method and getattr(method, "uses_meta_device", False):
                original(loader, layer, config)
                method.process_weights_after_loading(layer)
        original(loader, model, config)

    @patching.wrap(f"{_GPTQ}:is_layer_gptq_quantized")
    def is_quantized(original: Any, prefix: str, quantized_layers: Any, **options: Any) -> Any:
        """Without a checkpoint's list, it would quantize none. GPTQ takes the decoder's layers."""
        if quantized_layers:
            return original(prefix, quantized_layers, **options)
        return not re.search(r"vis(ual|ion)|projector|gate$", prefix)
