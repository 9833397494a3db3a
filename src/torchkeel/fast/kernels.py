"""Chooses the native kernels for this processor, and puts them under PyTorch's operators."""

import functools
import importlib
import re
from collections.abc import Callable
from types import ModuleType

import torch

from torchkeel.base.errors import UnsupportedError
from torchkeel.cpu import _torch
from torchkeel.cpu.hook import NEWEST_KNOWN_TORCH

OLDEST_TORCH = (2, 10)  # the first whose stable C interface has a parallel loop
_PRODUCTS = frozenset({"product", "batched_product", "matrix_vector_product"})
# These compete with MKL and oneDNN, which run their tuned code on Intel's processors.
_NOT_FOR_INTEL = _PRODUCTS | {"linear", "linear_without_bias", "attention", "tanh"}
_WATCHED = _PRODUCTS | {"product_of_16_bits", "convolution"}


@functools.cache
def native() -> ModuleType:
    """The module for the instruction set that PyTorch itself uses, or UnsupportedError."""
    instructions = torch.backends.cpu.get_cpu_capability()
    if instructions not in ("AVX2", "AVX512"):
        raise UnsupportedError(
            f"the fast kernels need x86 with AVX2, and PyTorch uses {instructions} here"
        )
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if not OLDEST_TORCH <= version <= NEWEST_KNOWN_TORCH:
        served = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_KNOWN_TORCH)
        raise UnsupportedError(
            f"the fast kernels need PyTorch {served}, and this is {torch.__version__}"
        )
    try:
        module = importlib.import_module(f"torchkeel.fast._{instructions.lower()}")
    except ImportError as error:
        raise UnsupportedError(
            f"the fast kernels can't be loaded ({error}); install torchkeel again"
        ) from error
    try:
        module.attach(_torch.extension_path())
    except module.Mismatch as error:
        raise _misfit(error) from error
    return module


def chosen() -> list[str]:
    """The kernels for this processor. Nothing is timed, so every run chooses alike."""
    competes = torch.backends.mkl.is_available() and not native().is_intel()
    return [name for name in native().names() if competes or name not in _NOT_FOR_INTEL]


def set_enabled(enabled: bool) -> None:
    """Switch all of them on or off, or raise UnsupportedError and change nothing."""
    _switch(chosen(), native().switch_on if enabled else native().switch_off)


def watch() -> None:
    """Count the products and convolutions that we could serve, but leave them to PyTorch."""
    _switch(_watched(), native().watch)


def take_multiply_adds() -> int:
    """The count since the last call. Each kernel stops counting at four billion."""
    return sum(map(native().take_work, _watched()))


def _watched() -> list[str]:
    return [name for name in chosen() if name in _WATCHED]


def _switch(names: list[str], switch: Callable[[str], None]) -> None:
    try:
        for name in names:
            native().switch_off(name)  # which finds its place
        for name in names:
            switch(name)
    except native().Mismatch as error:
        raise _misfit(error) from error


def _misfit(error: Exception) -> UnsupportedError:
    return UnsupportedError(f"the fast kernels don't fit PyTorch {torch.__version__}: {error}")
