"""Callbacks for the moment at which the heap runs out of memory."""

import traceback
from collections.abc import Callable

from torchkeel.cpu.native import native

# As for CUDA: the device's index, the bytes asked for, the bytes allocated, the bytes free.
Observer = Callable[[int, int, int, int], object]

_observers: dict[object, Observer] = {}


def attach(observer: Observer) -> Callable[[], object]:
    """Returns the function that detaches the observer."""
    key = object()
    _observers[key] = observer
    native.set_shortage_observer(_notify)
    return lambda: _observers.pop(key, None)


def _notify(requested: int, allocated: int, free: int) -> None:
    for observer in list(_observers.values()):
        try:
            observer(0, requested, allocated, free)
        except Exception:  # must hide neither the other observers nor the error itself
            traceback.print_exc()
