"""Makes the streams of `torch.cpu` real.

PyTorch's classes and functions are changed in place, and not replaced. So whatever holds them
already gets the new behaviour too: a `from torch.cpu import ...`, a subclass, an instance, and
Dynamo's tables, which know functions by their identity.
"""

from typing import Any

from torchkeel.base import patching
from torchkeel.cpu import _torch
from torchkeel.cpu.streams import handles


def extend_torch() -> None:
    handles.adopt_as_default(_torch.stock_default_stream())
    for ours in (handles.CpuStream, handles.CpuEvent, handles.CpuStreamContext):
        for name, member in vars(ours).items():
            if callable(member) or not name.startswith(("__", "_abc_")):
                patching.define(f"torch.cpu:{ours.__bases__[0].__name__}.{name}", member)
    for body in (current_stream, synchronize):
        function = f"torch.cpu:{body.__name__}"
        patching.replace(f"{function}.__code__", _torch.never_compiled(body).__code__)
        patching.replace(f"{function}.__doc__", body.__doc__)


# These two bodies run with the globals of `torch.cpu`, so they import what they need.
def current_stream(device: object = None) -> Any:
    """This thread's current CPU stream. `device` is ignored."""
    from torchkeel.cpu.streams.handles import current_stream

    return current_stream()


def synchronize(device: object = None) -> None:
    """Wait for all CPU streams, and raise a launch's unseen exception. `device` is ignored."""
    from torchkeel.cpu.streams.lanes import synchronize_all

    synchronize_all("cpu")
