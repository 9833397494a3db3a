"""Loads the bridge, and declares its C functions. Those that take tensors are operators."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_long, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

from torchkeel.gpu_core import native
from torchkeel.virtual_gpu.seam import platform

MAX_DEVICES = 64
DEVICE_TYPES = {"cuda": 1, "xpu": 12}  # c10::DeviceType

# What the virtual GPU claims on a CPU wheel: the libraries of PyTorch 2.13's default wheel.
CUDA_VERSION = (13, 0)
CUDNN_VERSION = (9, 20, 0)
NCCL_VERSION = (2, 30, 7)  # that of 2.14's
MIOPEN_VERSION = (3, 5, 0)

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "plug_in": (None, [c_void_p, c_int, c_int, c_long, c_long, c_long]),
    "limit_allocations": (None, [c_size_t]),
    "use_plugin": (None, [c_void_p, c_void_p]),
    "current_device": (c_int, []),
    "current_stream": (c_int64, [c_int]),
    "set_device": (None, [c_int]),
    "set_stream": (None, [c_int, c_int64]),
    "discard": (None, [c_void_p, c_size_t]),
    "has_orderings": (c_int, []),
    "take_ordering": (c_int, [POINTER(c_int64)]),
    "block_of": (c_void_p, [c_void_p]),
    "owns_block": (c_int, [c_void_p]),
    "set_owns_block": (None, [c_void_p, c_int]),
    "revoke_data": (None, [c_void_p, c_char_p]),
    "revoke_storage": (None, [c_void_p, c_char_p]),
    "memoise": (None, [c_char_p, c_char_p]),
    "register_storage_kernels": (None, []),
    "route": (None, [c_char_p, c_char_p]),
    "route_attention_choice": (None, []),
    "structured_operator": (c_char_p, []),
    "skip_large_host_writes": (None, []),
    "peak_unwritten_bytes": (c_size_t, []),
}

bridge = SimpleNamespace()  # filled by `load`


def load(torch_folder: Path, library: Path, device_count: int) -> None:
    """Load the bridge: after libtorch, whose slots it takes over, and before `torch._C`."""
    hide_real_gpus()
    ctypes.CDLL(str(torch_folder / "lib" / "libtorch.so"))
    loaded = ctypes.PyDLL(str(library))  # its calls are too short to be worth releasing the GIL
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"torchkeel_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(bridge, name, function)
    library_name = platform().convolutions
    bridge.plug_in(
        native.core_address(),
        DEVICE_TYPES[platform().device_type],
        device_count,
        cuda_version_number(),
        version_number(CUDNN_VERSION) if library_name == "cuDNN" else 0,
        version_number(MIOPEN_VERSION) if library_name == "MIOpen" else 0,
    )


def hide_real_gpus() -> None:
    """Keep a real driver from finding a card. `os.environ` still shows what the user set."""
    os.putenv("CUDA_VISIBLE_DEVICES", "")


def cuda_version_number() -> int:
    major, minor = CUDA_VERSION
    return major * 1000 + minor * 10


def version_number(version: tuple[int, int, int]) -> int:
    major, minor, patch = version
    return major * 10000 + minor * 100 + patch
