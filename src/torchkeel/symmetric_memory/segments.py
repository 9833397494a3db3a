"""Memory that can be handed to another process.

It is an anonymous file: it takes no room in /dev/shm, and the kernel frees it with its last
mapping, however the processes end. Its pages are allocated at once and its size is sealed, so no
access can raise SIGBUS.
"""

import contextlib
import ctypes
import errno
import os
import weakref
from collections.abc import Sequence

import torch

from torchkeel.base.errors import UnsupportedError
from torchkeel.base.sizes import format_size
from torchkeel.cpu import limits
from torchkeel.cpu.native import native as heap
from torchkeel.symmetric_memory import compiled
from torchkeel.symmetric_memory.compiled import native

_STEP = 64 << 20  # a signal undoes one step of the allocation, and is handled before the next
_SHORTAGES = {
    errno.ENOMEM: "the kernel has no more memory or address space for this process",
    errno.ENOSPC: "the kernel has no more shared memory",
    errno.EFBIG: "it exceeds the limit on a file's size; raise `ulimit -f`",
}


class Mapping:
    """Some rank's segment, mapped for as long as this object or a tensor over it lives."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.address, self.size = native.map(descriptor, size), size
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(native.unmap, self.address, size)
        weakref.finalize(self, self._cleanup.close).atexit = False  # exit handlers may need it

    def tensor(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
        """The caller has checked the bounds. `offset` counts elements."""
        memory = (ctypes.c_ubyte * self.size).from_address(self.address)
        memory.owner = self  # type: ignore[attr-defined]
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        # Without strides it is contiguous.
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, ())


class Segment(Mapping):
    """This rank's own: it begins as zeros, and the memory API counts it."""

    def __init__(self, size: int) -> None:
        compiled.require()
        _require_free(size)
        try:
            self._create(size)
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
            raise _out_of_memory(size, _SHORTAGES[error.errno]) from None

    def _create(self, size: int) -> None:
        with contextlib.ExitStack() as undo:
            self.descriptor = native.create_file(size)
            undo.callback(os.close, self.descriptor)
            super().__init__(self.descriptor, size)
            undo.callback(self._cleanup.close)  # at once, though a traceback may hold on to us
            heap.adopt(self.address, size)
            self._cleanup.callback(heap.disown, self.address)
            for start in range(0, size, _STEP):
                os.posix_fallocate(self.descriptor, start, min(_STEP, size - start))
            undo.pop_all()
        self._cleanup.callback(os.close, self.descriptor)


def _require_free(size: int) -> None:
    """Asked for more pages than there are, the kernel would kill a process instead of refusing."""
    with contextlib.suppress(UnsupportedError):  # the host doesn't say
        if size > limits.free_and_total()[0]:
            heap.empty_caches()
            if size > (free := limits.free_and_total()[0]):
                raise _out_of_memory(size, f"only {format_size(free)} of memory is free")


def _out_of_memory(size: int, reason: str) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"CPU out of memory. Tried to allocate {format_size(size)} of symmetric memory: {reason}"
    )
