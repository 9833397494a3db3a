"""Follows the blocks whose size was guessed, to tell whether an overflow could be their fault."""

from collections.abc import Iterable, Sequence

from torchkeel.gpu_core import native


class GuessedSizes:
    """True while such a block is alive, or is being allocated.

    The core notes each one's guessed dimension, and keeps the calls that touch it from the memo.
    """

    def __init__(self) -> None:
        self.just_guessed = False
        self.latest = 0  # the address of the last block sized by a guess

    def __bool__(self) -> bool:
        return self.just_guessed or native.guessed_blocks() > 0

    def follow(self, read: Iterable[int], made: Iterable[tuple[int, Sequence[int]]]) -> None:
        """Note a call, by the addresses that it read and the addresses and shapes that it made.

        A result inherits a guessed dimension if one of its own is a multiple of it.
        """
        extents = set(map(native.guessed_extent, read))
        for address, shape in made:
            if self.just_guessed:
                self.latest = address
            candidates = [max(shape, default=0)] if self.just_guessed else extents
            for extent in candidates:
                if address and extent > 1 and any(size % extent == 0 for size in shape):
                    native.set_guessed_extent(address, extent)
