"""A program's own options, where argparse reads them and their names say what they do."""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

from torchkeel.adapters.remedies import hooks
from torchkeel.adapters.remedies.changes import Change, Code, Effect, shorter_input
from torchkeel.adapters.remedies.edits import Flags
from torchkeel.adapters.remedies.program import Batch, Program

_BATCH = r"(per_(device|gpu)_)?(train_|micro_)?(batch(_?size)?|bsz?)"
_ACCUMULATION = r"(grad(ient)?_)?accum(ulation|ulate)?(_grad)?(_steps|_batches|_iter)?"
_LENGTH = r"(max_)?(seq(uence)?_|context_)?len(gth)?|block_size"
_SIDE = r"resolution|im(g|age)_?size|imgsz"
_CHECKPOINTING = r"(use_)?(grad(ient)?_|activation_)?checkpointing|grad_(ckpt|checkpoint)"


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._options: dict[str, tuple[argparse.Action, Any]] = {}
        # A trial may be forked inside the public method, when that looks at the arguments.
        hooks.after("argparse:ArgumentParser._parse_known_args", self._note)

    def offers(self) -> Iterator[Change]:
        program = self._program
        if (batch := self._number(_BATCH)) and batch[1] > 1:
            program.batch = Batch(batch[1], lambda n: [Flags((batch[0], f"{batch[1] // n}"))])
        if steps := self._number(_ACCUMULATION):
            program.accumulate = lambda n: [Flags((steps[0], f"{steps[1] * n}"))]
        for pattern, power, name in ((_LENGTH, 1, "length"), (_SIDE, 2, "size")):
            flag, value = self._number(pattern) or ("", 0)
            for less in (value * 3 // 4, value // 2, value // 4) if value >= 64 else ():
                edit = Flags((flag, str(less)))
                yield shorter_input(f"{name} {less}", (less / value) ** power, edit)
        if switch := self._switch(_CHECKPOINTING):
            yield program.checkpointing(switch)
        if switch := self._switch(r"(use_)?8bit_adam"):
            yield Change(Code.OPTIMIZER_8BIT, "8-bit optimizer", Effect.RESULTS, (switch,))
        half = "bf16" if program.has_bfloat16 else "fp16"
        if switch := self._switch(f"(use_)?(amp|{half})") or self._choice("mixed_precision", half):
            yield Change(Code.AUTOCAST, "autocast", Effect.ROUNDING, (switch,))

    def _note(self, result: Any, parser: Any, words: list[str], *_: object, **__: object) -> None:
        is_of_the_command = words == sys.argv[max(len(sys.argv) - len(words), 1) :]
        if is_of_the_command and hooks.user_lines():
            for action in parser._actions:
                if action.option_strings:
                    self._options[action.dest] = action, getattr(result[0], action.dest, None)

    def _matching(self, pattern: str) -> Iterator[tuple[str, argparse.Action, Any]]:
        """The longest name first, since a `micro_batch_size` counts beside a `batch_size`."""
        for name in sorted(self._options, key=len, reverse=True):
            if re.fullmatch(pattern, name):
                action, value = self._options[name]
                yield max(action.option_strings, key=len), action, value

    def _number(self, pattern: str) -> tuple[str, int] | None:
        return next(((f, v) for f, _, v in self._matching(pattern) if type(v) is int), None)

    def _switch(self, pattern: str) -> Flags | None:
        off = (f for f, action, on in self._matching(pattern) if action.const is True and not on)
        return next((Flags((flag,)) for flag in off), None)

    def _choice(self, pattern: str, wanted: str) -> Flags | None:
        for flag, action, value in self._matching(pattern):
            if value in (None, "no") and wanted in (action.choices or ()):
                return Flags((flag, wanted))
        return None
