"""Switches the heap's recorder. The program has a say, and so do `run` and the pytest plugin."""

import atexit
from collections.abc import Callable
from typing import NamedTuple

from torchkeel.cpu.native import native

DEFAULT_MAX_ENTRIES = 250_000


class Options(NamedTuple):
    max_entries: int = DEFAULT_MAX_ENTRIES
    allocation_stacks: bool = True
    free_stacks: bool = True
    skipped_actions: frozenset[str] = frozenset()


_PROGRAM = object()
_wishes: dict[object, Options] = {}


def set_for_program(options: Options | None, clear: bool) -> None:
    """The program's own choice, which can't stop or clear a recording that others rely on."""
    _wish(_PROGRAM, options, clear=clear and _wishes.keys() <= {_PROGRAM})


def start(max_entries: int = DEFAULT_MAX_ENTRIES) -> Callable[[], None]:
    """Record whatever the program chooses, until the returned function is called."""
    owner = object()
    _wish(owner, Options(max_entries))
    return lambda: _wish(owner, None)


def current() -> Options | None:
    """Enough to satisfy everyone."""
    wishes = list(_wishes.values())
    if not wishes:
        return None
    return Options(
        max(wish.max_entries for wish in wishes),
        any(wish.allocation_stacks for wish in wishes),
        any(wish.free_stacks for wish in wishes),
        frozenset.intersection(*(wish.skipped_actions for wish in wishes)),
    )


def _wish(owner: object, options: Options | None, clear: bool = False) -> None:
    if options is None:
        _wishes.pop(owner, None)
    else:
        _wishes[owner] = options
    combined = current()
    if combined is None:
        native.stop_recording()
        return
    atexit.unregister(native.stop_capturing_stacks)
    atexit.register(native.stop_capturing_stacks)
    native.record(combined.max_entries, combined.allocation_stacks, combined.free_stacks, clear)
