"""The compiled part. Where it is missing, no group shares memory and `empty` explains why."""

import sys

from torchkeel.base.errors import UnsupportedError

__all__ = ["is_available", "native", "require"]

try:
    import torchkeel.symmetric_memory._native as native
except ImportError as error:
    native = None  # type: ignore[assignment]
    _why_missing = (
        f"torchkeel's compiled symmetric memory can't be loaded ({error}); "
        "install torchkeel again, with a C++20 compiler at hand"
        if sys.platform == "linux"
        else f"symmetric memory on the CPU needs Linux, and this is {sys.platform}"
    )


def is_available() -> bool:
    return native is not None


def require() -> None:
    if not is_available():
        raise UnsupportedError(_why_missing)
