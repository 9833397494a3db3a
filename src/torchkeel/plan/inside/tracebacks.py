"""Shows an uncaught error with the user's own frames, and not a screen of PyTorch's and ours."""

import sys
import traceback
from types import TracebackType

from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.snapshots.model import Frame

_LIBRARY_FRAMES = 2  # the innermost, which tell what the library was doing


def install() -> None:
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _show


def _show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    report, hidden = traceback.TracebackException(kind, error, trace), 0
    link: traceback.TracebackException | None = report
    while link is not None:
        kept = _worth_showing(link.stack) or (link.stack[-1:] if link is report else [])
        hidden += len(link.stack) - len(kept)
        link.stack[:] = kept
        link = link.__cause__ or link.__context__
    print(*report.format(), sep="", end="", file=sys.stderr)
    if hidden:
        print(f"({hidden} frames of libraries are hidden; --verbose shows them)", file=sys.stderr)


def _worth_showing(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    owners = [owner_of(Frame(each.filename, 0, each.name)) for each in stack]
    users = [at for at, owner in enumerate(owners) if owner is Owner.USER]
    inner = range(max(users, default=-1) + 1, len(stack))
    libraries = [at for at in inner if owners[at] is Owner.LIBRARY][-_LIBRARY_FRAMES:]
    return [stack[at] for at in (*users, *libraries)]
