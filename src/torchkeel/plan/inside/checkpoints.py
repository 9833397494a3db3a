"""Tells the guard when weights are saved, and keeps large saves from taking real space.

Saving would give invented weights real bytes, so a large checkpoint is written hollow: as a sparse
file that has its shapes, and loads as zeros.
"""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

from torchkeel.adapters.saves import Write, route_saves
from torchkeel.base import guard, patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

HOLLOW_FROM_BYTES = 64 << 20
MAX_BUFFERED_BYTES = 2 << 30  # over the whole plan, for targets that can't be sparse


class _Save(contextlib.ExitStack):
    """One call of `torch.save`."""

    def __init__(self, file: Any) -> None:
        super().__init__()
        self.file, self.path = file, _path_of(file)
        self.weight_bytes, self.is_hollow = 0, False
        # A distributed checkpoint is many saves into one file, which count together.
        self.offset = self.position() if self.path else 0

    def position(self) -> int:
        is_seekable = isinstance(self.file, io.IOBase) and self.file.seekable()
        return self.file.tell() if is_seekable else 0


class Checkpoints:
    def __init__(
        self, gpu: VirtualGpu, on_save: Callable[[], object], on_too_large: Callable[[], object]
    ) -> None:
        """`on_save` is called after each save that holds weights."""
        self._gpu, self._on_save, self._on_too_large = gpu, on_save, on_too_large
        self._thread = threading.local()
        self._buffered_bytes = 0

    def install(self) -> None:
        @patching.wrap("torch:serialization.save")
        @patching.wrap("torch:save")
        def save(original: Any, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            with _Save(_unwrapped(f)) as call:
                call.callback(setattr, self._thread, "save", getattr(self._thread, "save", None))
                self._thread.save = call
                original(obj, call.file, *args, **kwargs)
            if call.weight_bytes:
                self._on_save()

        def look_at_storages() -> None:
            # Every storage passes the taggers before any is written. Ours only looks.
            register = sys.modules["torch"].serialization.register_package
            register(0, self._inspect, lambda storage, location: None)

        when_imported("torch", look_at_storages)
        route_saves(self._save_tensors)

    def _inspect(self, storage: Any) -> None:
        call, storage = getattr(self._thread, "save", None), storage.untyped()
        if call is None or not self._are_weights(storage):
            return
        guard.note_invention()
        call.weight_bytes += storage.nbytes()
        if call.path is None:
            self._buffered_bytes += storage.nbytes()
            if self._buffered_bytes > MAX_BUFFERED_BYTES:
                self._on_too_large()
        elif not call.is_hollow and call.offset + call.weight_bytes >= HOLLOW_FROM_BYTES:
            call.is_hollow = True
            self._note_hollow()
            call.enter_context(sys.modules["torch"].serialization.skip_data())

    def _save_tensors(
        self, tensors: Collection[Any], write_whole: Write, write_hollow: Write
    ) -> None:
        weight_bytes = sum(each.nbytes for each in tensors if self._are_weights(each))
        if weight_bytes:
            guard.note_invention()
        if weight_bytes < HOLLOW_FROM_BYTES:
            write_whole()
        else:
            self._note_hollow()
            write_hollow()
        if weight_bytes:
            self._on_save()

    def _are_weights(self, data: Any) -> bool:
        """Even small ones that were computed belong to a run that never was."""
        if not hasattr(data, "device") or data.device.type == "meta":
            return False
        return data.device.type == platform().device_type or self._gpu.holds_invented_values(data)

    def _note_hollow(self) -> None:
        self._gpu.findings.guess("weights", "a large checkpoint was saved without its values")


def watch_exports(gpu: VirtualGpu) -> None:
    """Weights that were left unwritten on the host can reach a file without any save."""

    @patching.wrap("torch:Tensor.numpy")
    @patching.wrap("torch:Tensor.tolist")
    def export(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if gpu.host_has_invented_values and gpu.holds_invented_values(tensor):
            guard.note_invention()
        return original(tensor, *args, **kwargs)


def _unwrapped(file: Any) -> Any:
    """`torch.distributed.checkpoint` hides its file in a wrapper that only keeps it open."""
    is_wrapper = type(file).__qualname__.endswith("transform_save_stream.<locals>.NoCloseWriter")
    return file.raw if is_wrapper else file


def _path_of(file: Any) -> Any:
    name = file.name if isinstance(file, io.BufferedWriter | io.BufferedRandom) else file
    is_path = isinstance(name, str | bytes | os.PathLike) and name not in ("<stdout>", "<stderr>")
    return name if is_path else None
