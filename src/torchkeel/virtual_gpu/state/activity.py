"""Running totals of what the card has done. The compiled core keeps them."""

from __future__ import annotations

from typing import NamedTuple


class Activity(NamedTuple):
    kernels: int = 0
    """Operator calls and launches, without copies."""
    backward_kernels: int = 0
    bytes_to_host: int = 0

    def since(self, earlier: Activity) -> Activity:
        return Activity(*(now - then for now, then in zip(self, earlier, strict=True)))
