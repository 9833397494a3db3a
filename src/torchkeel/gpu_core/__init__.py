"""The compiled core of plans and replays: the caching allocator, the timeline and the trace.

Its source is native/gpu_core. Where it is missing, importing this works and using it explains why.
"""

from typing import TYPE_CHECKING

from torchkeel.base.errors import UnsupportedError

__all__ = ["native", "require_core"]


class _Missing:
    def __init__(self, error: ImportError) -> None:
        self._message = (
            f"plans and replays need torchkeel's compiled core, which can't be loaded ({error}); "
            "on Linux or macOS, install a C++20 compiler and Python's headers, then torchkeel "
            "again, with TORCHKEEL_BUILD_HEAP=1 and pip's --force-reinstall --no-cache-dir"
        )

    def __getattr__(self, name: str) -> object:
        raise AttributeError(name) if name.startswith("__") else UnsupportedError(self._message)


if TYPE_CHECKING:
    from torchkeel.gpu_core import _native as native
else:
    try:
        import torchkeel.gpu_core._native as native
    except ImportError as error:
        native = _Missing(error)


def require_core() -> None:
    native.core_address()
