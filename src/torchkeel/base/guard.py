"""What a process tells the guard of its plan. Outside a plan, these calls do nothing.

A message is a write to a descriptor that can't exist. The guard answers that call as it does the
others, so it has acted on a message before the process goes on.
"""

import contextlib
import json
import os

DESCRIPTOR = 0x7FFF7E11

_has_invented = False


def note_invention() -> None:
    """Call this before the program sees an invented value, or the end of a shortened loop.

    From then on, the plan ends before anything but a download leaves its processes.
    """
    global _has_invented
    if not _has_invented:
        tell("invention")
        _has_invented = True


def tell(*message: object) -> None:
    with contextlib.suppress(OSError):
        os.write(DESCRIPTOR, json.dumps(message).encode())
