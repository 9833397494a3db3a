"""Where the program is: its Python stack, and the user's own line in it.

The compiled core reads stacks, and gives each distinct one a number.
"""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.gpu_core import native
from torchkeel.snapshots.model import Frame, Stack

NOWHERE = Frame("<unknown>", 0, "")
STARTS_BACKWARD = "_engine_run_backward"
NO_MODULE, WORKSPACE_MODULE = 0, 1  # owners of allocations; ModuleTracker numbers the others

_OURS = str(Path(__file__).parents[2]) + os.sep
_PRINTER = os.path.join("torch", "_tensor_str.py")


@functools.cache
def prepare_reader() -> None:
    native.prepare_stacks(_OURS, STARTS_BACKWARD)


@functools.cache
def stack_numbered(number: int) -> Stack:
    return tuple(map(_frame_numbered, native.frame_numbers(number)))


def current_stack() -> Stack:
    """The program's frames, innermost first, without ours."""
    prepare_reader()
    native.mark_unrepeatable()  # a call that asks where it is depends on more than its arguments
    return stack_numbered(native.read_stack())


def current_lines() -> tuple[Frame, Frame]:
    """The user's own line, and the line outside PyTorch that is running, maybe a library's."""
    frames = list(current_stack())
    main = threading.main_thread().ident or 0
    if threading.get_ident() != main:
        # A library's worker thread has no line of the user's, and works for the main thread.
        frames += map(_describe, _walk(sys._current_frames().get(main)))
    outside = [frame for frame in frames if owner_of(frame) is not Owner.TORCH] or frames
    own = [frame for frame in outside if owner_of(frame) is Owner.USER] or outside
    return (own[0], outside[0]) if outside else (NOWHERE, NOWHERE)


def is_printing_a_tensor() -> bool:
    return any(frame.filename.endswith(_PRINTER) for frame in current_stack())


def program_frames() -> list[FrameType]:
    """This thread's live frames without ours, for those who need their variables."""
    frames = _walk(sys._getframe(1))
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)]


def line_of_thread(native_id: int) -> Frame | None:
    """The user's line in a thread; or for a child's thread, in the main one that waits for it."""
    threads = {thread.native_id: thread for thread in threading.enumerate()}
    thread = threads.get(native_id, threading.main_thread())
    frames = map(_describe, _walk(sys._current_frames().get(thread.ident or 0)))
    theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
    owners = (Owner.USER, Owner.LIBRARY)  # under a framework's launcher, no line is the user's
    return next((frame for owner in owners for frame in theirs if owner_of(frame) is owner), None)


@functools.cache
def _frame_numbered(number: int) -> Frame:
    filename, line, name = native.frame(number)
    return Frame(filename, max(line, 0), name)


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _describe(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
