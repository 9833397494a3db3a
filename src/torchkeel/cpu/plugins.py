"""Loads a user's allocator from a shared library."""

import ctypes
import os

from torchkeel.base.errors import InputError


def locate(library: str | os.PathLike[str]) -> str:
    """A file that exists is made absolute; a bare name is left to the system's search."""
    path = os.path.expanduser(library)
    return os.path.abspath(path) if os.path.exists(path) else path


def load_functions(library: str, *names: str) -> list[int]:
    """The addresses of the named functions. The library stays loaded for good."""
    try:
        loaded = ctypes.CDLL(library)
    except OSError as error:
        raise InputError(f"can't load the allocator's library: {error}") from None
    for name in names:
        if not hasattr(loaded, name):
            raise InputError(
                f"{library} has no function {name!r}; check the name, "
                'and in C++ declare it extern "C"'
            )
    return [ctypes.cast(loaded[name], ctypes.c_void_p).value or 0 for name in names]
