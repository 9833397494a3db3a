"""What goes through the group's own backend, such as gloo: introductions, and distant ranks."""

import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchkeel.symmetric_memory import topics
from torchkeel.symmetric_memory.errors import GroupError

_SLICE = datetime.timedelta(milliseconds=50)


def exchange(group: dist.ProcessGroup, text: str) -> list[str]:
    """Every rank's text. Each talks to each, so that all notice a dead one, which a ring hides."""
    row = text.encode().ljust(topics.MAX_BYTES, b"\0")
    # A fake backend, which moves nothing, thus seems to have heard our own text from everyone.
    sent, heard = bytearray(row * group.size()), bytearray(row * group.size())
    inbox, outbox = (torch.frombuffer(rows, dtype=torch.uint8) for rows in (heard, sent))
    _finish(lambda: dist.all_to_all_single(inbox, outbox, group=group, async_op=True))
    starts = range(0, len(heard), len(row))
    return [heard[at : at + len(row)].rstrip(b"\0").decode(errors="replace") for at in starts]


def all_reduce(group: dist.ProcessGroup, tensor: torch.Tensor, operation: str) -> None:
    """In place, on a contiguous tensor of real numbers."""
    work = tensor.int() if tensor.dtype == torch.int16 else tensor  # which gloo lacks
    op = getattr(dist.ReduceOp, "SUM" if operation == "avg" else operation.upper())
    _finish(lambda: dist.all_reduce(work, op, group, async_op=True))
    if work is not tensor:
        tensor.copy_(work)
    if operation == "avg":
        tensor.div_(group.size())


def _finish(start: Callable[[], Any]) -> None:
    """Waits in slices, between which Python handles Ctrl-C."""
    try:
        work = start()
        while work is not None:
            was_over = work.is_completed()
            try:
                work.wait(_SLICE)
                return
            except RuntimeError:
                if was_over:
                    raise
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise GroupError(f"the group's backend failed; a rank may have exited: {error}") from error
