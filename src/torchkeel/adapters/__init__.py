"""Support for third-party libraries on the virtual GPU, in one small module for each.

An adapter is a module with `install(gpu)`. It is loaded just before the program imports its
library, so a program pays only for the libraries that it uses. It must not import that library: it
declares its changes through `base.patching`. `gpu.compute_values` is false in a plan.
"""

import functools
import importlib

from torchkeel.adapters import missing
from torchkeel.base.import_hook import before_import
from torchkeel.virtual_gpu import VirtualGpu

# Each adapter, and the modules whose import loads it.
ADAPTERS: dict[str, tuple[str, ...]] = {
    "accelerate": ("accelerate",),
    "numpy": ("numpy",),
    "bitsandbytes": ("bitsandbytes",),
    "datasets": ("datasets",),
    "deepspeed": ("deepspeed",),
    "flash_attn": ("flash_attn",),
    "generation": ("transformers",),
    "hub_kernels": ("kernels",),
    "lightning": ("lightning", "pytorch_lightning"),
    "missing_weights": ("transformers",),
    "torch_hub": ("torch.hub",),
    "torchvision": ("torchvision",),
    "transformers": ("transformers",),
    "unsupported": tuple(missing.UNSUPPORTED),
    "vllm": ("vllm",),
    "hub_downloads": ("huggingface_hub",),
    "hub_uploads": ("huggingface_hub",),
    "safetensors_loading": ("safetensors",),
    "trackers": ("clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb"),
}


def install(gpu: VirtualGpu) -> None:
    """Call this once, right after `virtual.activate`."""
    missing.install(gpu)
    for adapter, modules in ADAPTERS.items():
        for module in modules:
            before_import(module, functools.partial(_load, adapter, gpu))


@functools.cache
def _load(adapter: str, gpu: VirtualGpu) -> None:
    importlib.import_module(f"{__name__}.{adapter}").install(gpu)
