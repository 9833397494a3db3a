"""Support for third-party libraries on the virtual GPU, in one small module for each.

An adapter is a module with `install(gpu)`. It is loaded just before the program imports its
library, so a program pays only for the libraries that it uses. It must not import that library: it
declares its changes through `base.patching`.
"""

import functools
import importlib
import os

from torchkeel.adapters import missing
from torchkeel.base.import_hook import before_import
from torchkeel.virtual_gpu import VirtualGpu

# Each adapter, and the modules whose import loads it. "module:function" names another `install`.
ALWAYS: dict[str, tuple[str, ...]] = {
    "accelerate": ("accelerate",),
    "flash_attn": ("flash_attn",),
    "hub_kernels": ("kernels",),
    "torchvision": ("torchvision",),
    "transformers": ("transformers",),
    "unsupported": tuple(missing.UNSUPPORTED),
}
FOR_COMPUTING: dict[str, tuple[str, ...]] = {
    "bitsandbytes:install_for_computing": ("bitsandbytes",),
    "deepspeed:install_for_computing": ("deepspeed",),
    "vllm:install_for_computing": ("vllm",),
}
FOR_PLANS: dict[str, tuple[str, ...]] = {
    "accelerate:assume_ample_host_memory": ("accelerate",),
    "bitsandbytes:install_for_plans": ("bitsandbytes",),
    "datasets": ("datasets",),
    "deepspeed:install_for_plans": ("deepspeed",),
    "generation": ("transformers",),
    "hub_downloads": ("huggingface_hub",),
    "hub_uploads": ("huggingface_hub",),
    "lightning": ("lightning", "pytorch_lightning"),
    "missing_weights": ("transformers",),
    "numpy": ("numpy",),
    "safetensors_loading": ("safetensors",),
    "torch_hub": ("torch.hub",),
    "torchvision:bound_samples": ("torchvision",),
    "trackers": ("clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb"),
    "vllm:install_for_plans": ("vllm",),
}


def install(gpu: VirtualGpu) -> None:
    """Call this once, right after `virtual_gpu.activate`."""
    missing.install(gpu)
    # Or else transformers would download binaries for a card that it believes in.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    chosen = FOR_COMPUTING if gpu.compute_values else FOR_PLANS
    for adapter, modules in (chosen | ALWAYS).items():
        for module in modules:
            before_import(module, functools.partial(_load, adapter, gpu))


@functools.cache
def _load(adapter: str, gpu: VirtualGpu) -> None:
    module, _, function = adapter.partition(":")
    getattr(importlib.import_module(f"{__name__}.{module}"), function or "install")(gpu)
