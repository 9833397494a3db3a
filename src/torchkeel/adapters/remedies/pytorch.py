"""Plain PyTorch: the models, optimizers, loaders and loops that the user has written out."""

import functools
import itertools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkeel.adapters.remedies import hooks, source
from torchkeel.adapters.remedies.changes import Change, Code, Effect
from torchkeel.adapters.remedies.edits import (
    Accumulation,
    Arguments,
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
from torchkeel.virtual_gpu.state.stacks import current_lines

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

    stack: list[Frame]
    lacks_autocast: bool
    takes_floats: bool
    is_written_out: bool = False  # with no library between it and the model
    records_graph: bool = False
    backward: list[Frame] = field(default_factory=list)  # the stack of one that reached its result


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._models: dict[Frame, dict[type, _Model]] = {}
        self._uses: dict[Frame, _Use] = {}
        self._running: tuple[int, _Use] | None = None  # with the model's id
        self._backward: list[Frame] = []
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
        hooks.after_module(self._note_result)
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
            casts = [move.after_calling(cast) for move in wide]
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
        wasteful = [line for line, u in self._uses.items() if u.records_graph and not u.backward]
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
        context = f'torch.autocast("{platform().device_type}", torch.{self._program.half})'
        uses = [use for use in self._uses.values() if use.is_written_out and use.lacks_autocast]
        uses = [use for use in uses if use.takes_floats or not only_floats]
        trained = [use for use in uses if use.backward]
        # The blocks of a GAN's two backward passes would overlap.
        if len({use.backward[0] for use in trained}) == 1 and (block := _block_of(trained)):
            yield from imports(block[0], "torch")
            yield Context(*block, context, until_backward=True)
        for use in uses:
            yield from () if use.backward else _around(use.stack[0], context)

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

        weight, lines = next(model.parameters(), None), hooks.user_lines()
        if weight is None or weight.device.type != platform().device_type or not lines:
            return
        if lines[0] not in self._uses:
            norms = (each for each in model.modules() if "BatchNorm" in type(each).__name__)
            self._program.has_batch_norm |= any(each.training for each in norms)
            self._uses[lines[0]] = _Use(
                lines,
                is_float32(model) and not torch.is_autocast_enabled(weight.device.type),
                any(torch.is_tensor(each) and each.is_floating_point() for each in args),
            )
        if current_lines()[1] == lines[0] and not self._uses[lines[0]].backward:
            self._running = id(model), self._uses[lines[0]]

    def _note_result(self, module: Any, result: Any) -> None:
        from torch.utils._pytree import tree_leaves

        if self._running and self._running[0] == id(module):
            use, self._running = self._running[1], None
            use.is_written_out = True
            for node in filter(None, (getattr(t, "grad_fn", None) for t in tree_leaves(result))):
                use.records_graph = True
                node.register_prehook(lambda _: setattr(use, "backward", self._backward))

    def _note_backward(self) -> None:
        self._program.trains, self._backward = True, hooks.user_lines()


def _block_of(uses: list[_Use]) -> tuple[Frame, int] | None:
    """From the first of them up to backward, in the innermost function that leads to both."""
    first = uses[0]
    for start, end in itertools.product(first.stack, first.backward):
        if (start.filename, start.name) == (end.filename, end.name):
            lines = source.call_at(first.backward[0], "backward") and source.lines_before(
                start, end
            )
            return (start._replace(line=lines[0]), lines[1]) if lines else None
    return None


def _around(line: Frame, context: str) -> Iterator[Edit]:
    if statement := source.statement_at(line):
        yield from imports(line, "torch")
        yield Context(line._replace(line=statement.lineno), statement.end_lineno or 0, context)


def _offload(model: _Model) -> Iterator[Edit]:
    yield from imports(model.move.site.line, "accelerate")
    yield Removal(model.move.site, model.move.text)
    yield from model.move.then(f'accelerate.cpu_offload($it, "{model.device}")')
