"""Where a plan and the adapter of a serving engine meet. Neither knows the other."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from torchkeel.adapters.remedies.changes import Change
from torchkeel.serving.result import Server
from torchkeel.serving.workload import Workload


@dataclass
class _Meeting:
    server: Server | None = None  # the latest that this process has begun to start
    offers: tuple[Change, ...] = ()  # that may let it start
    is_the_program: bool = False  # it was started by its own command, and not by a script
    workload: Callable[[], Workload | None] = lambda: None
    unobserved: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Keeps the plan from skipping in the engine's own loops."""
    end_plan: Callable[[], NoReturn] = sys.exit


meeting = _Meeting()
