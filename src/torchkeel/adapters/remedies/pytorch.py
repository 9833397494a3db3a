"""Plain PyTorch: the models, optimizers, loaders and loops that the user has written out."""

import functools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchkeel.adapters.remedies import hooks, source
from torchkeel.adapters.remedies.changes import Change, Code, Effect
from torchkeel.adapters.remedies.edits import (
    Accumulation,
    Arguments,
    Chained,
    Context,
    Edit,
    Removal,
    Substitute,
)
from torchkeel.adapters.remedies.program import (
    Batch,
    Program,
    checkpointing_line,
    is_float32,
    is_installed,
)
from torchkeel.adapters.remedies.source import Call, imports, written_call
from torchkeel.base.import_hook import when_imported
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.seam import platform

_LOADER = "torch.utils.data.dataloader:DataLoader.__init__"
_ATTENTION = "torch.nn.modules.activation:MultiheadAttention.forward"
_IGNORES_THE_SECOND_RESULT = re.compile(r",\s*_\s*=|\)\[0\]")


class _Model(NamedTuple):
    move: Call
    device: str
    is_float32: bool
    checkpointing: str | None


@dataclass
class _Use:
    """A line that calls a model."""

    records_graph: bool
    lacks_autocast: bool
    takes_floats: bool
    is_trained: bool = False
    block: tuple[Frame, int] | None = None  # its statements up to backward


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program, self._device = program, ""
        self._models: dict[Frame, dict[type, _Model]] = {}
        self._uses: dict[Frame, _Use] = {}
        self._since_backward: dict[Frame, list[Frame]] = {}  # the stack of each use
        self._loaders: dict[Call, tuple[int, bool]] = {}  # the batch size, and whether it shuffles
        self._adams: dict[Call, str] = {}
        self._steps: set[Frame] = set()
        self._attention: dict[Call, None] = {}
        for target in (f"{hooks.MODULE}.to", f"{hooks.MODULE}.{platform().device_type}"):
            hooks.after(target, functools.partial(self._note_move, target))
        hooks.after(_LOADER, self._note_loader)
        hooks.after(_ATTENTION, self._note_attention)
        hooks.after(f"{hooks.OPTIMIZER}.__init__", self._note_optimizer)
        hooks.before_model(self._note_use)
        hooks.before_backward(self._note_backward)
        when_imported("torch", self._watch_steps)

    def offers(self) -> Iterator[Change]:
        program = self._program
        # A line that moves models of several kinds may be a loop, or a library's whole pipeline.
        models = [model for same in self._models.values() for model in same.values()]
        models = [model for model in models if len(self._models[model.move.site.line]) == 1]
        yield from self._for_calls()
        yield from self._for_optimizers()
        lines = [edit for model in models for edit in model.move.then(model.checkpointing)]
        if lines and program.trains:
            yield program.checkpointing(*lines)
        if program.half and (wide := [model.move for model in models if model.is_float32]):
            cast = ".bfloat16()" if program.has_bfloat16 else ".half()"
            casts = [Chained(move.site, cast, move.method) for move in wide]
            yield program.half_weights(*casts, *self._autocast(only_floats=True))
        named = [model for model in models if model.move.variable]
        if named and not program.trains and is_installed("accelerate"):
            edits = [edit for model in named for edit in _offload(model)]
            yield Change(Code.OFFLOAD, "weights on the host", Effect.NONE, tuple(edits))
        if self._loaders:
            size = max(self._loaders.values(), key=lambda loader: loader[1])[0]
            program.batch = Batch(size, self._divide_batches)
            if len(self._steps) == 1 and source.call_at(step := min(self._steps), "step"):
                program.accumulate = lambda parts: [Accumulation(step, parts)]

    def _for_calls(self) -> Iterator[Change]:
        wasteful = [line for line, u in self._uses.items() if u.records_graph and not u.is_trained]
        if edits := [edit for line in wasteful for edit in _around(line, "torch.no_grad()")]:
            yield Change(Code.NO_GRAD, "no_grad", Effect.NONE, tuple(edits))
        values = (("need_weights", "False"),)
        if calls := tuple(Arguments(call.site, call.callee, values) for call in self._attention):
            yield Change(Code.ATTENTION, "fused attention", Effect.ROUNDING, calls)
        # Training under float16 would need a GradScaler too.
        if self._program.half and (blocks := tuple(self._autocast(only_floats=False))):
            yield Change(Code.AUTOCAST, "autocast", Effect.ROUNDING, blocks)

    def _for_optimizers(self) -> Iterator[Change]:
        unfused = [call for call in self._adams if not {"fused", "foreach"} & {*call.keywords}]
        if edits := tuple(Arguments(c.site, c.callee, (("fused", "True"),)) for c in unfused):
            yield Change(Code.FUSED_OPTIMIZER, "fused optimizer", Effect.ROUNDING, edits)
        if self._adams and is_installed("bitsandbytes"):
            swaps: list[Edit] = []
            for call, name in self._adams.items():
                without = tuple(each for each in call.keywords if each in ("fused", "foreach"))
                new = f"bitsandbytes.optim.{name}8bit"
                swaps += imports(call.site.line, "bitsandbytes")
                swaps.append(Substitute(call.site, call.callee, new, without))
            yield Change(Code.OPTIMIZER_8BIT, "8-bit optimizer", Effect.RESULTS, tuple(swaps))

    def _autocast(self, *, only_floats: bool) -> Iterator[Edit]:
        context = f'torch.autocast("{self._device}", torch.{self._program.half})'
        for line, use in self._uses.items():
            if not use.lacks_autocast or (only_floats and not use.takes_floats):
                continue
            if use.block:
                yield from imports(use.block[0], "torch")
                yield Context(*use.block, context, until_backward=True)
            elif not use.is_trained:
                yield from _around(line, context)

    def _divide_batches(self, parts: int) -> Iterator[Edit]:
        for call, (size, _) in self._loaders.items():
            yield Arguments(call.site, call.callee, (("batch_size", f"{max(size // parts, 1)}"),))

    def _note_move(self, target: str, model: Any, *_: object, **__: object) -> None:
        weight = next(model.parameters(), None)
        if weight is None or weight.device.type in ("cpu", "meta"):
            return
        if move := written_call(target, target.rpartition(".")[2]):
            self._program.moves[id(model)] = move
            noted = _Model(move, str(weight.device), is_float32(model), checkpointing_line(model))
            self._models.setdefault(move.site.line, {})[type(model)] = noted

    def _note_loader(self, _: None, loader: Any, *args: object, **kwargs: object) -> None:
        if (loader.batch_size or 0) > 1 and (call := written_call(_LOADER, r"\w*Loader")):
            shuffles = type(loader.sampler).__name__ != "SequentialSampler"
            self._loaders.setdefault(call, (loader.batch_size, shuffles))

    def _note_attention(self, result: Any, *_: object, **__: object) -> None:
        import torch

        if torch.compiler.is_compiling() or result[1] is None or not (lines := hooks.user_lines()):
            return
        if _IGNORES_THE_SECOND_RESULT.search(linecache.getline(*lines[0][:2])):
            call = written_call(_ATTENTION, r"(?i)\w*(att|mha)\w*")
            self._attention |= {call: None} if call else {}

    def _note_optimizer(self, _: None, optimizer: Any, *args: object, **kwargs: object) -> None:
        kind = type(optimizer)
        if kind.__module__ in ("torch.optim.adam", "torch.optim.adamw"):
            call = written_call(f"{kind.__module__}:{kind.__name__}.__init__", kind.__name__)
            self._adams |= {call: kind.__name__} if call else {}

    def _watch_steps(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda *_: self._steps.update(hooks.user_lines()[:1]))

    def _note_use(self, model: Any, args: Any) -> None:
        import torch

        weights, lines = list(model.parameters()), hooks.user_lines()
        if not (weights and lines) or weights[0].device.type in ("cpu", "meta"):
            return
        self._device = weights[0].device.type
        self._since_backward.setdefault(lines[0], lines)
        if lines[0] not in self._uses:
            norms = (m for m in model.modules() if "BatchNorm" in type(m).__name__)
            self._program.has_batch_norm |= any(each.training for each in norms)
            self._uses[lines[0]] = _Use(
                torch.is_grad_enabled() and any(each.requires_grad for each in weights),
                is_float32(model) and not torch.is_autocast_enabled(self._device),
                any(torch.is_tensor(each) and each.is_floating_point() for each in args),
            )
        if not model.training and self._program.trains and not self._uses[lines[0]].is_trained:
            del self._since_backward[lines[0]]  # an evaluation, between two steps

    def _note_backward(self) -> None:
        self._program.trains = True
        ends, pending = hooks.user_lines(), self._since_backward
        self._since_backward, block = {}, None
        for line, stack in pending.items():
            use = self._uses[line]
            if not use.is_trained and ends and source.call_at(ends[0], "backward"):
                use.block = block = block or _block_between(stack, ends)
            use.is_trained = True


def _block_between(starts: list[Frame], ends: list[Frame]) -> tuple[Frame, int] | None:
    """In the innermost function that both stacks have."""
    for start in starts:
        for end in ends:
            if (start.filename, start.name) == (end.filename, end.name):
                lines = source.lines_before(start, end)
                return lines and (start._replace(line=lines[0]), lines[1])
    return None


def _around(line: Frame, context: str) -> Iterator[Edit]:
    if statement := source.statement_at(line):
        yield from imports(line, "torch")
        yield Context(line._replace(line=statement.lineno), statement.end_lineno or 0, context)


def _offload(model: _Model) -> Iterator[Edit]:
    yield from imports(model.move.site.line, "accelerate")
    yield Removal(model.move.site, model.move.text)
    yield from model.move.then(f'accelerate.cpu_offload($it, "{model.device}")')
