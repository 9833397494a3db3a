"""The private names of PyTorch that the CPU device uses."""

import sys


def extension_path() -> str:
    """The loaded library through whose dependencies libc10, OpenMP and MKL are found."""
    return str(sys.modules["torch._C"].__file__)
