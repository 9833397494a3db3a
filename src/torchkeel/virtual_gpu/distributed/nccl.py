"""The names by which programs look for NCCL or XCCL and configure it, on a wheel that has none."""

import datetime
from types import SimpleNamespace

import torch

from torchkeel.virtual_gpu.bridge.native import NCCL_VERSION
from torchkeel.virtual_gpu.distributed import _torch
from torchkeel.virtual_gpu.seam import platform


class ProcessGroupNCCL:
    """Only its options are ever made, and none of them changes a tensor's memory."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()
            self._timeout = datetime.timedelta(minutes=10)


def install() -> None:
    if platform().process_group == "xccl":
        _torch.claim_xccl()
    elif not torch.distributed.is_nccl_available():
        major, minor, patch = NCCL_VERSION
        _torch.claim_nccl(ProcessGroupNCCL, major << 32 | minor << 16 | patch)
