"""Running totals of what the card has done. The compiled core keeps them."""

from __future__ import annotations

from typing import NamedTuple


class Activity(NamedTuple):
    kernels: int = 0
    """Operator calls and launches, without copies."""
    backward_kernels: int = 0
    bytes_to_host: int = 0
    fingerprint: int = 0
    """The sum of a hash of each call's name, dtypes and shapes, modulo 2**64."""

    def since(self, earlier: Activity) -> Activity:
        return Activity(*((now - then) % 2**64 for now, then in zip(self, earlier, strict=True)))
