"""Reaches into a running frame: its variables, its `for` loops, and whose code it is."""

import contextlib
import ctypes
import dis
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame

from torchkeel.analysis import origins
from torchkeel.analysis.origins import Owner
from torchkeel.snapshots.model import Frame

_OURS = f"{Path(__file__).parents[3]}/"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class ForLoop(NamedTuple):
    """Offsets into the bytecode."""

    start: int
    end: int
    turns: frozenset[int]  # where the next item is about to be fetched
    builds_a_list: bool  # as a comprehension does, just under the iterator


@functools.cache
def owner_of(filename: str) -> Owner:
    if filename.startswith(_OURS):
        return Owner.TORCH
    return origins.owner_of(Frame(filename, 0, ""))


def place_of(frame: FrameType, line: int | None = None) -> Frame:
    return Frame(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _SUSPENDS)


@functools.cache
def for_loops(code: CodeType) -> list[ForLoop]:
    instructions, loops = list(dis.get_instructions(code)), []
    for number, each in enumerate(instructions):
        if each.opname == "FOR_ITER":
            before = instructions[number - 1]
            start = before.offset if before.opname == "EXTENDED_ARG" else each.offset
            body = [other for other in instructions[number:] if other.offset < each.argval]
            jumps = {j.offset for j in body if j.opname == "JUMP_BACKWARD" and j.argval == start}
            # From Python 3.12, the event of a loop on one line comes before its jump.
            turns = {start, each.offset} | (jumps if sys.version_info >= (3, 12) else set())
            appends = any(other.opname == "LIST_APPEND" and other.arg == 2 for other in body)
            loops.append(ForLoop(start, each.argval, frozenset(turns), appends))
    return loops


def local_variables(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_globals  # in 3.12, a module's `f_locals` spoils a running comprehension
    variables = dict(frame.f_locals)
    _write_back(frame, {})
    return variables


def scope_of(frame: FrameType) -> Mapping[str, Any]:
    return ChainMap(local_variables(frame), frame.f_globals, frame.f_builtins)


def assign(frame: FrameType, name: str, value: object) -> None:
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        _write_back(frame, {name: value})
    else:
        frame.f_globals[name] = value


def _write_back(frame: FrameType, changes: dict[str, object]) -> None:
    """Before 3.13, `f_locals` is a copy that the frame keeps, and would keep dead tensors alive."""
    copy = frame.f_locals
    copy.update(changes)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        # 3.10 renews it at each line. And the program may hold it, from `locals()`.
        if sys.version_info >= (3, 11) and sys.getrefcount(copy) <= 3:
            code = frame.f_code
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                copy.pop(name, None)


def keep_from_compiler(code: CodeType) -> None:
    """Dynamo looks at every frame that starts in compiled code, even at a trace function's."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
