"""A virtual GPU under real PyTorch. Importing this package imports no torch."""

from torchkeel.virtual.activation import activate, active, prepare
from torchkeel.virtual.findings import Guess, Overflow, Unsupported
from torchkeel.virtual.gpu import VirtualGpu

__all__ = ["Guess", "Overflow", "Unsupported", "VirtualGpu", "activate", "active", "prepare"]
