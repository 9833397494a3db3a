"""libcuda.so.1, for extensions that link against it or map memory through it. It runs no kernel."""

import ctypes
import functools
import itertools
import mmap
from dataclasses import dataclass

from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.state import outside
from torchkeel.virtual_gpu.vendors.nvidia import shared_library
from torchkeel.virtual_gpu.vendors.nvidia.shared_library import put, put_words, succeed

_PAGE_BYTES = 2 << 20
_MAP_NORESERVE = 0x4000
_OUT_OF_MEMORY, _NOT_SUPPORTED = 2, 801
_ERRORS = {_OUT_OF_MEMORY: ctypes.create_string_buffer(b"out of memory")}
_OTHER_ERROR = ctypes.create_string_buffer(b"operation not supported on the virtual GPU")
# Extensions link against these, but call them only to launch kernels or to share memory.
_UNSUPPORTED = (
    *("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"),
    *("cuMemExportToShareableHandle", "cuMemImportFromShareableHandle"),
)


@functools.cache
def load(gpu: VirtualGpu) -> None:
    """Only where it is needed, since a library that finds a driver may try to launch kernels."""
    memory = _VirtualMemory(gpu)
    functions = {
        **dict.fromkeys(_UNSUPPORTED, lambda *_: _NOT_SUPPORTED),
        **dict.fromkeys(("cuInit", "cuCtxSetCurrent", "cuMemSetAccess"), succeed),
        "cuDriverGetVersion": lambda out, *_: put(out, native.cuda_version_number()),
        "cuGetErrorString": _error_string,
        "cuCtxGetCurrent": lambda out, *_: put_words(out, 1),
        "cuCtxGetDevice": lambda out, *_: put(out, bridge.current_device()),
        "cuDevicePrimaryCtxRetain": lambda out, *_: put_words(out, 1),
        "cuDeviceGetAttribute": lambda out, *_: put(out, 0),  # it has no optional feature
        "cuMemGetAllocationGranularity": lambda out, *_: put_words(out, _PAGE_BYTES),
        "cuMemAddressReserve": memory.reserve,
        "cuMemAddressFree": succeed,  # a tensor may still point there
        "cuMemCreate": memory.create,
        "cuMemRelease": memory.release,
        "cuMemMap": memory.map,
        "cuMemUnmap": memory.unmap,
    }
    shared_library.load("libcuda.so.1", functions)


def _error_string(code: int, out: int, *_: int) -> None:
    put_words(out, ctypes.addressof(_ERRORS.get(ctypes.c_uint(code).value, _OTHER_ERROR)))


@dataclass
class _Pages:
    device: int
    size: int
    users: int = 1  # its handle, and each mapping


class _VirtualMemory:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._memory = gpu.memory
        self._ranges: list[mmap.mmap] = []
        self._pages: dict[int, _Pages] = {}  # by handle
        self._mapped: dict[int, int] = {}  # the handle at each address
        self._handles = itertools.count(1)

    def reserve(self, out: int, size: int, *_: int) -> None:
        """The addresses are the host's, so that a small tensor there can hold values."""
        self._ranges.append(mmap.mmap(-1, size + _PAGE_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE))
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._ranges[-1]))
        put_words(out, start + -start % _PAGE_BYTES)

    def create(self, out: int, size: int, *_: int) -> int:
        device = bridge.current_device()
        if not outside.take(self._memory, device, size):
            return _OUT_OF_MEMORY
        self._pages[handle := next(self._handles)] = _Pages(device, size)
        return put_words(out, handle)

    def release(self, handle: int, *_: int) -> None:
        pages = self._pages[handle]
        pages.users -= 1
        if not pages.users:
            del self._pages[handle]
            outside.give_back(self._memory, pages.device, pages.size)

    def map(self, address: int, _size: int, _offset: int, handle: int, *_: int) -> None:
        self._pages[handle].users += 1
        self._mapped[address] = handle

    def unmap(self, address: int, size: int, *_: int) -> None:
        for start in [each for each in self._mapped if address <= each < address + size]:
            self.release(self._mapped.pop(start))
