"""Lets PyTorch's native threads finish before the interpreter does.

Such a thread wakes its caller first, and drops its tensors afterwards, for which it needs the GIL.
If it is still waiting for the GIL when Python shuts down, Python ends it with `pthread_exit`. That
unwinds through a C++ destructor, and so aborts the process.
"""

import os
import time

_PATIENCE_SECONDS = 5
_QUIET_LOOKS = 3  # a busy thread also sleeps for a moment, on a lock


def wait_for_idle_threads(prefix: str) -> None:
    """Wait until all threads whose names begin with `prefix` are asleep, if there are any."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    quiet_looks = 0
    while quiet_looks < _QUIET_LOOKS and time.monotonic() < deadline:
        # Reading releases the GIL, which wakes whoever waits for it. So one that sleeps is idle.
        states = _thread_states(prefix.encode())
        if not states:
            return
        quiet_looks = quiet_looks + 1 if states == {b"S"} else 0
        time.sleep(0.001)


def _thread_states(prefix: bytes) -> set[bytes]:
    states = set()
    for thread in os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ():
        try:
            with open(f"/proc/self/task/{thread}/stat", "rb") as file:
                name, _, fields = file.read().partition(b" (")[2].rpartition(b") ")
        except OSError:  # the thread has ended
            continue
        if name.startswith(prefix):
            states.add(fields[:1])
    return states
