"""The native half of `torch.cuda`, answered from the profile. Each vendor's surface builds on it.

PyTorch's own Python half runs unchanged on top, so its checks, messages and helpers are the real
ones. These modules are imported just before `torch.cuda`, while torch is only partly there.
"""

from torchkeel.virtual_gpu.cuda import (
    copies,
    devices,
    graph_trees,
    graphs,
    history,
    libraries,
    memory,
    pluggable,
    streams,
)
from torchkeel.virtual_gpu.gpu import VirtualGpu


def bindings(gpu: VirtualGpu, describe: devices.Describe) -> dict[str, object]:
    found = devices.bindings(gpu, describe)
    for part in (streams, memory, history, copies, libraries, graphs, graph_trees):
        found |= part.bindings(gpu)
    return found | pluggable.bindings(found)
