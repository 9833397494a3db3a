"""Lets autograd's device threads finish before the interpreter does.

`backward()` returns while its thread is still dropping Python objects. If that thread asks for the
GIL once Python is shutting down, the process aborts.
"""

import contextlib
import time
from pathlib import Path

_PATIENCE_SECONDS = 5
_QUIET_LOOKS = 3  # a busy thread also sleeps for a moment, on a lock


def wait_for_autograd_threads() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    quiet_looks = 0
    while quiet_looks < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(0.001)
        quiet_looks = 0 if _one_is_busy() else quiet_looks + 1


def _one_is_busy() -> bool:
    # Reading releases the GIL, which wakes whoever waits for it. So one that sleeps is idle.
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            name, _, fields = status.read_bytes().rpartition(b") ")
            if b"(pt_autograd_" in name and not fields.startswith(b"S"):
                return True
    return False
