"""The compiled heap. Where it is missing, importing this works and using it explains why not."""

import sys

from torchkeel.base.errors import UnsupportedError

__all__ = ["has_heap", "native", "require_heap"]

_why_missing = ""


def has_heap() -> bool:
    return not _why_missing


def require_heap() -> None:
    if _why_missing:
        raise UnsupportedError(_why_missing)


class _Missing:
    def __getattr__(self, name: str) -> object:
        raise AttributeError(name) if name.startswith("__") else UnsupportedError(_why_missing)


TYPE_CHECKING = False  # `run` imports this before the program starts, and typing is slow
if TYPE_CHECKING:
    from torchkeel.cpu import _native as native
else:
    try:
        import torchkeel.cpu._native as native
    except ImportError as error:
        native = _Missing()
        _why_missing = (
            f"torchkeel's compiled heap can't be loaded ({error}); "
            "install a C++20 compiler and Python's headers, then torchkeel again, with "
            "TORCHKEEL_BUILD_HEAP=1 and pip's --force-reinstall --no-cache-dir"
            if sys.platform == "linux"
            else f"torchkeel's CPU heap needs Linux, and this is {sys.platform}"
        )
