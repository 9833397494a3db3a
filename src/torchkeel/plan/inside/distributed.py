"""A plan is of one card, so it refuses a process group on NCCL, at the user's line."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torchkeel.virtual import VirtualGpu


def install(gpu: VirtualGpu, on_nccl_group: Callable[[], object]) -> None:
    distributed: Any = sys.modules["torch"].distributed
    if not distributed.is_available():
        return
    initialise = distributed.init_process_group

    @functools.wraps(initialise)
    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if backend is not None and "nccl" not in backend.lower():  # NCCL is a GPU's default
            return initialise(backend, *args, **kwargs)
        on_nccl_group()
        raise gpu.findings.refuse(
            "init_process_group with NCCL",
            "a plan is of one card; start the program without torchrun or its distributed option",
        )

    distributed.init_process_group = init_process_group
    distributed.distributed_c10d.init_process_group = init_process_group
