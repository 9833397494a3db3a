"""The plugin of the inner sessions. It switches the virtual GPU on before torch is imported."""

import gc
import os

import pytest

from torchkeel import virtual

gc.disable()  # or else one check could free the garbage of another while it measures

GPU = virtual.activate(
    os.environ.get("CHECK_CARD", "a100-80gb"),
    compute_values=os.environ["CHECK_MODE"] == "computing",
    device_count=int(os.environ.get("CHECK_DEVICES", 1)),
)


@pytest.fixture
def gpu():
    """The virtual GPU, with nothing found so far."""
    GPU.findings.guesses.clear()
    GPU.findings.unsupported.clear()
    GPU.findings.overflows.clear()
    return GPU


@pytest.fixture
def peak():
    """The most bytes that a call asks for, on top of those in use before it."""
    import torch

    def measure(function, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
        function(*args, **kwargs)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    return measure
