"""Lightning: in a plan, a checkpoint goes straight to its file, where it needs no RAM."""

import sys
from typing import Any

from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        patching.wrap(f"{package}.utilities.cloud_io:_atomic_save", optional=True)(_save)


def _save(original: Any, checkpoint: object, filepath: object) -> None:
    if "://" in str(filepath):
        original(checkpoint, filepath)
    else:
        sys.modules["torch"].save(checkpoint, filepath)
