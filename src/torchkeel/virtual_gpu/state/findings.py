"""What a verdict must own up to: guesses, unsupported calls and overflows, each with its line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torchkeel.base import guard
from torchkeel.base.errors import UnsupportedError
from torchkeel.gpu_allocator.out_of_memory import Shortage
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.guessed_sizes import GuessedSizes
from torchkeel.virtual_gpu.state.stacks import current_lines, is_printing_a_tensor

GuessKind = Literal["value", "size", "weights"]


@dataclass
class Guess:
    """Something unknown that the program was told anyway."""

    kind: GuessKind
    """A value that it read, a size that depends on data, or host weights left unwritten."""
    description: str
    line: Frame
    """The innermost line of the user's own code."""
    origin: Frame
    """The innermost line outside PyTorch, which may be a library's."""
    count: int = 0


@dataclass
class Unsupported:
    """A call that the virtual GPU could not make."""

    name: str
    reason: str
    line: Frame
    raised: bool
    """False if the program went on without the call: an effect withheld from invented data."""
    count: int = 0

    def __str__(self) -> str:
        where = f"{self.line.filename}:{self.line.line}"
        return f"the virtual GPU can't run {self.name} (at {where}): {self.reason}"


@dataclass(frozen=True)
class Overflow:
    """A request that did not fit."""

    message: str
    shortage: Shortage
    line: Frame
    rests_on_guess: bool
    """Whether a tensor whose size was guessed was alive, or was the one asked for."""
    raised: bool
    """False under `keep_going`."""


@dataclass(frozen=True)
class Note:
    """A difference from a real GPU machine that the user should know of."""

    code: str
    text: str
    line: Frame
    overestimates: bool
    """Whether the real run may need less memory, so that running out here proves nothing."""


class Findings:
    """Repeats at one line are counted, not listed again."""

    def __init__(self) -> None:
        self.guesses: dict[tuple[str, Frame, Frame], Guess] = {}
        self.unsupported: dict[tuple[str, Frame], Unsupported] = {}
        self.overflows: list[Overflow] = []
        self.overflow_observers: list[Callable[[Overflow], object]] = []
        self.notes: dict[str, Note] = {}
        self.compiled_at: list[Frame] = []
        self.guessed_sizes = GuessedSizes()
        self.cudnn_call_bytes = 0
        self.formats: set[str] = set()  # those that it used, of the ones that some cards lack

    def guess(self, kind: GuessKind, description: str) -> Guess:
        if is_printing_a_tensor():  # which also selects its finite elements, to choose a format
            kind, description = "value", "unknown values printed"
        if kind == "value":
            guard.note_invention()
        else:
            guard.note_invented_tensor()
        if kind == "size":
            self.guessed_sizes.just_guessed = True
        line, origin = current_lines()
        if kind == "weights":  # one model is one guess, however many layers build it
            origin = line
        guess = self.guesses.setdefault(
            (kind, line, origin), Guess(kind, description, line, origin)
        )
        guess.count += 1
        return guess

    def note(self, code: str, text: str, *, overestimates: bool = False) -> None:
        """A later note with the same code replaces this one, so that it can give a total."""
        self.notes[code] = Note(code, text, current_lines()[0], overestimates)

    def skip(self, name: str, reason: str, *, raised: bool = False) -> Unsupported:
        line, _ = current_lines()
        call = self.unsupported.setdefault((name, line), Unsupported(name, reason, line, raised))
        call.count += 1
        return call

    def refuse(self, name: str, reason: str) -> UnsupportedError:
        """Note an unsupported call, and return the error to raise."""
        return UnsupportedError(str(self.skip(name, reason, raised=True)))

    def overflow(self, message: str, shortage: Shortage, *, raised: bool) -> None:
        guessed = bool(self.guessed_sizes)
        overflow = Overflow(message, shortage, current_lines()[0], guessed, raised)
        self.overflows.append(overflow)
        for observer in self.overflow_observers:
            observer(overflow)
