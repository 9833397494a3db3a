"""The plugin of the inner sessions. It switches the virtual GPU on before torch is imported."""

import functools
import gc
import os
import sys

import pytest

from torchkeel import virtual_gpu

gc.disable()  # or else one check could free the garbage of another while it measures
os.environ.setdefault("USE_HUB_KERNELS", "0")  # as the adapters would, which these checks lack

GPU = virtual_gpu.activate(
    os.environ.get("CHECK_CARD", "a100-80gb"),
    compute_values=os.environ["CHECK_MODE"] == "computing",
    device_count=int(os.environ.get("CHECK_DEVICES", 1)),
)
DEVICE, VENDOR = GPU.profile.device_type, GPU.profile.platform.vendor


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
        torch.get_device_module(DEVICE).reset_peak_memory_stats()
        before = (
            torch.get_device_module(DEVICE).memory_stats().get("requested_bytes.all.current", 0)
        )
        function(*args, **kwargs)
        return torch.get_device_module(DEVICE).memory_stats()["requested_bytes.all.peak"] - before

    return measure


@pytest.fixture
def in_use():
    """The bytes that tensors have asked for now."""
    import torch

    return lambda: (
        torch.get_device_module(DEVICE).memory_stats().get("requested_bytes.all.current", 0)
    )


@pytest.fixture(scope="session")
def all_groups():
    from torchkeel.virtual_gpu import distributed

    return distributed.install(GPU, lambda: sys.exit("impossible checkpoint"), every_backend=False)


@pytest.fixture
def groups(all_groups):
    """Process groups on NCCL are simulated. Those that a check makes end with it."""
    import torch.distributed as dist

    all_groups.most_communicators = 0
    yield all_groups
    dist.destroy_process_group()
    gc.collect(0)  # which holds all that is new, since the collector is off


@pytest.fixture
def join(groups):
    """Become one rank of a job on NCCL."""
    import torch.distributed as dist

    return functools.partial(
        dist.init_process_group, backend=GPU.profile.platform.process_group, rank=0
    )
