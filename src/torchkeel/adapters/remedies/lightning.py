"""Lightning: its Trainer's arguments. Loaders and optimizers are those of plain PyTorch."""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from torchkeel.adapters.remedies import hooks, source
from torchkeel.adapters.remedies.changes import Change, Code, Effect
from torchkeel.adapters.remedies.edits import Arguments, Statement
from torchkeel.adapters.remedies.program import Program, checkpointing_line


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._made: source.Call | None = None
        self._precision, self._accumulated, self._is_automatic = "", 1, True
        self._checkpointing: Statement | None = None
        for package in ("lightning.pytorch", "pytorch_lightning"):
            trainer = f"{package}.trainer.trainer:Trainer"
            hooks.after(f"{trainer}.__init__", functools.partial(self._note_trainer, trainer))
            hooks.before(f"{trainer}.fit", functools.partial(self._note_fit, trainer))

    def offers(self) -> Iterator[Change]:
        program = self._program
        if self._checkpointing:
            yield program.checkpointing(self._checkpointing)
        if not self._made:
            return
        if self._is_automatic:
            program.accumulate = lambda n: [
                self._set(accumulate_grad_batches=self._accumulated * n)
            ]
        half = "bf16" if program.has_bfloat16 else "16"
        if self._precision == "32-true":
            edit = self._set(precision=f"{half}-mixed")
            yield Change(Code.AUTOCAST, "autocast", Effect.ROUNDING, (edit,))
        if program.half and not self._precision.endswith("16-true"):
            yield program.half_weights(self._set(precision=f"{half}-true"))

    def _set(self, **values: object) -> Arguments:
        assert self._made
        sources = tuple((name, repr(value)) for name, value in values.items())
        return Arguments(self._made.site, self._made.callee, sources)

    def _note_trainer(self, owner: str, _: None, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._made = source.written_call(f"{owner}.__init__", r"\w*Trainer")
        self._precision, self._accumulated = trainer.precision, trainer.accumulate_grad_batches

    def _note_fit(self, owner: str, _: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        self._is_automatic = model.automatic_optimization
        fit = source.written_call(f"{owner}.fit", "fit")
        node = fit and source.call_at(fit.site.line, "fit")
        if fit and node and (line := checkpointing_line(model)):
            given = [*node.args, *(each.value for each in node.keywords if each.arg == "model")]
            if given and isinstance(given[0], ast.Name | ast.Attribute):
                name = ast.unparse(given[0])
                self._checkpointing = Statement(fit.site, name, line, fit.first_line, "model")
