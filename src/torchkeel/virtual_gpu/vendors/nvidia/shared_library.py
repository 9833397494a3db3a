"""Builds a shared library whose functions are answered in Python.

Once it is loaded, the dynamic linker gives it to whatever asks for its name, so extensions link
against it and ctypes finds it.
"""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from torchkeel.base.cache import cache_folder
from torchkeel.virtual_gpu.bridge.build import find_compiler

Functions = Mapping[str, Callable[..., int | None]]
"""Each gets six words, whatever it was called with, and returns a status, or None for success."""

_Handler = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 6)
_FORWARD = """extern "C" {{
int (*on_{0})(W, W, W, W, W, W);
int {0}(W a, W b, W c, W d, W e, W f) {{ return on_{0}(a, b, c, d, e, f); }}
}}
"""
_UNKNOWN_ERROR = 999  # in both CUDA and NVML
_handlers: list[object] = []  # which C holds no reference to


def load(name: str, functions: Functions) -> None:
    source = "using W = unsigned long;\n" + "".join(map(_FORWARD.format, functions))
    path = cache_folder() / "driver" / hashlib.sha256(source.encode()).hexdigest()[:16] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}.tmp")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-x", "c++", "-", "-o", str(draft)]
        subprocess.run([*find_compiler(), *flags], input=source.encode(), check=True)
        draft.replace(path)
    library = ctypes.CDLL(str(path))
    for symbol, function in functions.items():
        _handlers.append(handler := _Handler(_with_status(function)))
        slot = ctypes.c_void_p.in_dll(library, f"on_{symbol}")
        slot.value = ctypes.cast(handler, ctypes.c_void_p).value


def put(address: int, *values: int, kind: Any = ctypes.c_uint) -> int:
    """Writes a result, and returns the status of success."""
    (kind * len(values)).from_address(address)[:] = values
    return 0


def put_words(address: int, *values: int) -> int:
    return put(address, *values, kind=ctypes.c_uint64)


def succeed(*_: int) -> None:
    """For a function that has nothing to do here."""


def _with_status(function: Callable[..., int | None]) -> Callable[..., int]:
    def call(*words: int) -> int:
        try:
            return function(*words) or 0
        except Exception:  # ctypes would print it, and return a status at random
            return _UNKNOWN_ERROR

    return call
