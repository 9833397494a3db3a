"""Tells the supervisor what `torch.save` and safetensors are about to write.

Both write from native code while they hold the GIL, and safetensors writes under another name
first. Asking here ends a plan on the user's line, before any of that.

Saving would give invented weights real bytes, so a large checkpoint is written hollow: as a sparse
file that has its shapes, and loads as zeros.
"""

import contextlib
import functools
import io
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from torchkeel.base.import_hook import when_imported
from torchkeel.plan.guard.changes import Change, Holds
from torchkeel.plan.guard.paths import absolute
from torchkeel.virtual import VirtualGpu

HOLLOW_FROM_BYTES = 64 << 20
MAX_BUFFERED_BYTES = 2 << 30  # over the whole plan, for targets that can't be sparse


class _Save(contextlib.ExitStack):
    """One call of `torch.save`."""

    def __init__(self, file: Any) -> None:
        super().__init__()
        self.path, self.weight_bytes = _path_of(file), 0
        # A distributed checkpoint is many saves into one file, which count together.
        is_open = self.path and isinstance(file, io.IOBase) and file.seekable()
        self.offset: int = file.tell() if is_open else 0
        self.is_hollow = False


class Checkpoints:
    def __init__(
        self,
        gpu: VirtualGpu,
        ask: Callable[[Change, Holds], object],
        on_too_large: Callable[[], object],
    ) -> None:
        self._gpu, self._ask, self._on_too_large = gpu, ask, on_too_large
        self._thread = threading.local()
        self._buffered_bytes = 0

    def install(self) -> None:
        import torch

        save = torch.save

        @functools.wraps(save)
        def announce_and_save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            f = _unwrapped(f)
            with _Save(f) as call:
                call.callback(setattr, self._thread, "save", getattr(self._thread, "save", None))
                self._thread.save = call
                self._announce(call.path, None)
                save(obj, f, *args, **kwargs)
            # NumPy may have carried invented values into a tensor that doesn't show them.
            if not (call.weight_bytes or self._gpu.host_has_invented_values):
                self._announce(call.path, "genuine")

        torch.save = torch.serialization.save = announce_and_save
        # Every storage passes the taggers before any is written. Ours only looks.
        torch.serialization.register_package(0, self._inspect, lambda storage, location: None)
        when_imported("safetensors.torch", self._install_in_safetensors)

    def _inspect(self, storage: Any) -> None:
        call, storage = getattr(self._thread, "save", None), storage.untyped()
        if call is None or not self._are_weights(storage):
            return
        before = call.weight_bytes
        call.weight_bytes += storage.nbytes()
        if call.path is None:
            self._buffered_bytes += storage.nbytes()
            if self._buffered_bytes > MAX_BUFFERED_BYTES:
                self._on_too_large()
            return
        if not before:
            self._announce(call.path, "weights")
        if not call.is_hollow and call.offset + call.weight_bytes >= HOLLOW_FROM_BYTES:
            call.is_hollow = True
            self._note_hollow()
            call.enter_context(sys.modules["torch"].serialization.skip_data())

    def _install_in_safetensors(self) -> None:
        module: Any = sys.modules["safetensors.torch"]
        save_file = module.save_file

        @functools.wraps(save_file)
        def announce_and_save(tensors: Any, filename: Any, metadata: Any = None) -> Any:
            values = tensors.values() if isinstance(tensors, dict) else ()
            weight_bytes = sum(each.nbytes for each in values if self._are_weights(each))
            self._announce(_path_of(filename), "weights" if weight_bytes else None)
            if weight_bytes < HOLLOW_FROM_BYTES:
                return save_file(tensors, filename, metadata)
            self._note_hollow()
            return _write_hollow_safetensors(module, tensors, filename, metadata)

        module.save_file = announce_and_save

    def _are_weights(self, data: Any) -> bool:
        """Even small ones that were computed belong to a run that never was."""
        if not hasattr(data, "device") or data.device.type == "meta":
            return False
        return data.device.type == "cuda" or self._gpu.holds_invented_values(data)

    def _announce(self, path: str | None, holds: Holds) -> None:
        if path is not None:
            self._ask(Change("overwrite", path), holds)

    def _note_hollow(self) -> None:
        self._gpu.findings.guess("weights", "a large checkpoint was saved without its values")


def _unwrapped(file: Any) -> Any:
    """`torch.distributed.checkpoint` hides its file in a wrapper that only keeps it open."""
    is_wrapper = type(file).__qualname__.endswith("transform_save_stream.<locals>.NoCloseWriter")
    return file.raw if is_wrapper else file


def _path_of(file: Any) -> str | None:
    name = file.name if isinstance(file, io.BufferedWriter | io.BufferedRandom) else file
    is_path = isinstance(name, str | bytes | os.PathLike) and name not in ("<stdout>", "<stderr>")
    return absolute(name) if is_path else None


def _write_hollow_safetensors(module: Any, tensors: Any, filename: Any, metadata: Any) -> None:
    """The format is the header's length, the header, and the data. The library names the dtypes."""
    empty = {name: tensor.new_empty(0, device="cpu") for name, tensor in tensors.items()}
    header, end = json.loads(module.save(empty, metadata)[8:]), 0
    for name, tensor in tensors.items():
        header[name] |= {"shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
