"""In a plan, the large tensors of a safetensors file are unknown, and are never read into RAM."""

import json
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

from torchkeel.adapters.hollow_download import HOLES
from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu

MAP_NORESERVE = 0x4000  # Linux's; the mmap module has it from Python 3.13


def install(gpu: VirtualGpu) -> None:

    class safe_open:  # a class, as the original is: programs name it in annotations
        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            original = sys.modules["safetensors._safetensors_rust"].safe_open
            if framework not in ("pt", "torch", "pytorch"):
                return original(filename, framework, device, **options)
            options.pop("backend", None)  # the default maps the file, and the other reads it
            return _File(gpu, original(filename, framework, "cpu", **options), device)

    patching.replace("safetensors:safe_open", safe_open)
    patching.wrap("torch:UntypedStorage.from_file")(_map_file)


def _map_file(
    original: Callable[..., Any], filename: Any, shared: bool = False, nbytes: int = 0
) -> Any:
    """Linux refuses a private mapping larger than RAM and swap, unless it reserves none."""
    import torch

    try:
        return original(filename, shared, nbytes)
    except RuntimeError as error:
        if shared or "unable to mmap" not in str(error):
            raise
    with open(os.fspath(filename), "rb") as file:
        mapped = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()


class _File:
    """Marks each tensor on the host, before it moves to the device that was asked for."""

    def __init__(self, gpu: VirtualGpu, file: Any, device: Any) -> None:
        self._gpu, self._file = gpu, file
        self._device = "cpu" if device is None else device
        self._metadata: dict[str, str] | None = file.metadata()
        self._holes = set(json.loads((self._metadata or {}).pop(HOLES, "[]")))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def metadata(self) -> dict[str, str] | None:
        return dict(self._metadata) if self._metadata else None

    def get_tensor(self, name: str) -> Any:
        return self._deliver(name, self._file.get_tensor(name))

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._file.get_slice(name), lambda part: self._deliver(name, part))

    def _deliver(self, name: str, tensor: Any) -> Any:
        from torchkeel.virtual_gpu.state.values import BLANK, SMALL_BYTES

        is_unknown = name in self._holes or tensor.nbytes > SMALL_BYTES
        if is_unknown and self._gpu.values is not None:
            self._gpu.values.mark(tensor, BLANK)
        return tensor if self._device == "cpu" else tensor.to(self._device)


class _Slice:
    def __init__(self, whole: Any, deliver: Callable[[Any], Any]) -> None:
        self._whole, self._deliver = whole, deliver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __getitem__(self, index: Any) -> Any:
        return self._deliver(self._whole[index])
