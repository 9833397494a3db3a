"""Tells the supervisor what `torch.save` and safetensors are about to write.

Both write from native code while they hold the GIL, and safetensors writes under another name
first. Asking here ends a plan on the user's line, before any of that.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal

from torchkeel.base.import_hook import when_imported
from torchkeel.plan.guard.audit import absolute
from torchkeel.plan.guard.changes import Change
from torchkeel.virtual import VirtualGpu

# Saving gives invented weights real bytes, in RAM and on disk.
MAX_INVENTED_BYTES = 1 << 30

Holds = Literal["weights", "genuine"] | None


class _Saving(threading.local):
    path: str | None = None
    has_weights = False


class Checkpoints:
    def __init__(
        self,
        gpu: VirtualGpu,
        ask: Callable[[Change, Holds], object],
        on_too_large: Callable[[], object],
    ) -> None:
        self._gpu, self._ask, self._on_too_large = gpu, ask, on_too_large
        self._saving = _Saving()
        self._invented_bytes = 0

    def install(self) -> None:
        import torch

        save = torch.save

        @functools.wraps(save)
        def announce_and_save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            saving = self._saving
            outer, saving.path, saving.has_weights = saving.path, _path_of(f), False
            try:
                self._announce(saving.path, None)
                save(obj, f, *args, **kwargs)
                # NumPy may have carried invented values into a tensor that doesn't show them.
                if not (saving.has_weights or self._gpu.host_has_invented_values):
                    self._announce(saving.path, "genuine")
            finally:
                saving.path = outer

        torch.save = torch.serialization.save = announce_and_save
        # Every storage passes the taggers before any is written. Ours only looks.
        torch.serialization.register_package(0, self._inspect, lambda storage, location: None)
        when_imported("safetensors.torch", self._install_in_safetensors)

    def _inspect(self, storage: Any) -> None:
        storage = storage.untyped()
        if self._are_weights(storage):
            if not self._saving.has_weights:
                self._saving.has_weights = True
                self._announce(self._saving.path, "weights")
            self._count(storage.nbytes())

    def _install_in_safetensors(self) -> None:
        module: Any = sys.modules["safetensors.torch"]
        save_file = module.save_file

        @functools.wraps(save_file)
        def announce_and_save(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            sizes = [each.nbytes for each in tensors.values() if self._are_weights(each)]
            self._announce(_path_of(filename), "weights" if sizes else None)
            self._count(sum(sizes))
            return save_file(tensors, filename, *args, **kwargs)

        module.save_file = announce_and_save

    def _are_weights(self, data: Any) -> bool:
        """Even small ones that were computed are of a run that never was."""
        if not hasattr(data, "device") or data.device.type == "meta":
            return False
        return data.device.type == "cuda" or self._gpu.holds_invented_values(data)

    def _announce(self, path: str | None, holds: Holds) -> None:
        if path is not None:
            self._ask(Change("overwrite", path), holds)

    def _count(self, size: int) -> None:
        self._invented_bytes += size
        if self._invented_bytes > MAX_INVENTED_BYTES:
            self._on_too_large()


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    is_path = isinstance(name, str | bytes | os.PathLike)
    return absolute(name) if is_path and name not in ("<stdout>", "<stderr>") else None  # type: ignore[arg-type]
