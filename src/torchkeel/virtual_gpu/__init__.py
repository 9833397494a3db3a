"""A virtual GPU under real PyTorch. Importing this package imports no torch.

In the order in which a call passes through them, its parts are:

    cuda/         the native half of `torch.cuda` or `torch.xpu`, answered from the card's profile
    bridge/       C++ that makes libtorch believe in the card
    kernels/      a kernel for every operator
    compiler/     Triton launches and torch.compile
    distributed/  process groups and collectives
    execution/    gives a call its results, scratch memory and values, and emits its event
    cpu_kernels/  computes values on the CPU
    state/        memory, values and findings

None of them names a vendor: they ask `seam`, and `vendors/` holds what differs.
"""

from torchkeel.virtual_gpu.activation import activate, active, prepare
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.state.findings import Guess, Overflow, Unsupported

__all__ = ["Guess", "Overflow", "Unsupported", "VirtualGpu", "activate", "active", "prepare"]
