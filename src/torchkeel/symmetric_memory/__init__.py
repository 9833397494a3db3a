"""Symmetric memory on the CPU: buffers that the ranks of one host read and write directly.

tensor = symmetric_memory.empty(1024)
handle = symmetric_memory.rendezvous(tensor, torch.distributed.group.WORLD)
symmetric_memory.all_reduce(any_tensor)
"""

from torchkeel.symmetric_memory._torch import get_signal_pad_size, set_signal_pad_size
from torchkeel.symmetric_memory.errors import GroupError, MismatchError
from torchkeel.symmetric_memory.handle import SymmetricMemory, rendezvous
from torchkeel.symmetric_memory.operators import all_reduce
from torchkeel.symmetric_memory.peers import shares_memory
from torchkeel.symmetric_memory.staging import staged
from torchkeel.symmetric_memory.tensors import empty, is_symm_mem_tensor

__all__ = [
    "GroupError",
    "MismatchError",
    "SymmetricMemory",
    "all_reduce",
    "empty",
    "get_signal_pad_size",
    "is_symm_mem_tensor",
    "rendezvous",
    "set_signal_pad_size",
    "shares_memory",
    "staged",
]
