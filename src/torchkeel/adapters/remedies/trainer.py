"""The Trainer of transformers, and those of TRL: their arguments."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torchkeel.adapters.remedies import hooks
from torchkeel.adapters.remedies.changes import STATE, Change, Code, Effect, Part, shorter_input
from torchkeel.adapters.remedies.edits import Arguments, Edit, Flags, Ranks, Site
from torchkeel.adapters.remedies.program import Batch, Program, is_float32, is_installed
from torchkeel.adapters.remedies.source import written_call
from torchkeel.virtual_gpu.state.stacks import current_stack

_ARGUMENTS = "transformers.training_args:TrainingArguments.__post_init__"
_TRAINER = "transformers.trainer:Trainer"


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._sites: dict[int, Site | None] = {}  # None for arguments that the command gives
        self._args: Any = None
        self._longest = 0
        self._can_checkpoint = self._is_float32 = self._is_of_trl = False
        self._optimizer_is_given = self._evaluates = False
        hooks.after(_ARGUMENTS, self._note_arguments)
        hooks.after(f"{_TRAINER}.__init__", self._note_trainer)
        hooks.after(f"{_TRAINER}._prepare_inputs", self._note_batch)

    def offers(self) -> Iterator[Change]:
        program, args = self._program, self._args
        if args is None:
            return
        self._offer_batches()
        if self._evaluates and not args.eval_accumulation_steps:
            edits, leaves = self._set(eval_accumulation_steps=1), {Part.GATHERED: 0.0}
            yield Change(Code.OFFLOAD, "predictions on the host", Effect.NONE, edits, leaves)
        if not program.trains:
            return
        name = "activation" if hasattr(args, "activation_checkpointing") else "gradient"
        if self._can_checkpoint and not getattr(args, f"{name}_checkpointing"):
            yield program.checkpointing(*self._set(**{f"{name}_checkpointing": True}))
        if self._is_float32 and not (args.bf16 or args.fp16):
            edits = self._set(**{"bf16" if program.has_bfloat16 else "fp16": True})
            yield Change(Code.AUTOCAST, "autocast", Effect.ROUNDING, edits)
        yield from self._for_the_optimizer()
        yield from self._for_the_loss()
        yield from self._for_trl()
        yield from self._shards()

    def _offer_batches(self) -> None:
        args, program = self._args, self._program
        names = ["per_device_train_batch_size"] * program.trains
        names += ["per_device_eval_batch_size"] * (self._evaluates or not program.trains)
        sizes = {name: getattr(args, name) for name in names}
        if sizes[names[0]] == 1:  # only the evaluation's can shrink
            program.accumulate, sizes = lambda _: (), {names[-1]: sizes[names[-1]]}
        else:
            steps = args.gradient_accumulation_steps
            program.accumulate = lambda n: self._set(gradient_accumulation_steps=steps * n)
        program.batch = Batch(
            next(iter(sizes.values())),
            lambda n: self._set(**{name: max(size // n, 1) for name, size in sizes.items()}),
        )

    def _for_the_optimizer(self) -> Iterator[Change]:
        name = "" if self._optimizer_is_given else self._args.optim.value
        if name == "adamw_torch":
            edits = self._set(optim="adamw_torch_fused")
            yield Change(Code.FUSED_OPTIMIZER, "fused optimizer", Effect.ROUNDING, edits)
        if name.startswith("adamw_torch") and is_installed("bitsandbytes"):
            edits = self._set(optim="adamw_bnb_8bit")
            yield Change(Code.OPTIMIZER_8BIT, "8-bit optimizer", Effect.RESULTS, edits)

    def _for_the_loss(self) -> Iterator[Change]:
        """TRL's trainers compute their own losses, in chunks."""
        if not (self._is_of_trl or self._args.use_liger_kernel) and is_installed("liger_kernel"):
            edits = self._set(use_liger_kernel=True)
            yield Change(Code.CHUNKED_LOSS, "Liger's fused loss", Effect.ROUNDING, edits)

    def _for_trl(self) -> Iterator[Change]:
        args = self._args
        if getattr(args, "activation_offloading", None) is False:
            edits, leaves = self._set(activation_offloading=True), {Part.ACTIVATIONS: 0.2}
            yield Change(Code.OFFLOAD, "activations on the host", Effect.NONE, edits, leaves)
        if self._is_of_trl and hasattr(args, "max_length") and self._longest >= 64:
            for share in (0.75, 0.5, 0.25):
                length = int(self._longest * share)
                yield shorter_input(f"length {length}", share, *self._set(max_length=length))

    def _shards(self) -> Iterator[Change]:
        args = self._args
        if args.fsdp or args.deepspeed or args.world_size > 1:
            return
        takes_a_switch = int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5
        fsdp = self._set(fsdp=True if takes_a_switch else "full_shard auto_wrap")
        for cards in (2, 4, 8):
            edits, leaves = (*fsdp, Ranks(cards)), dict.fromkeys(STATE, 1 / cards)
            yield Change(Code.SHARD, f"FSDP on {cards} cards", Effect.RESULTS, edits, leaves)

    def _set(self, **values: object) -> tuple[Edit, ...]:
        if site := self._sites.get(id(self._args)):
            sources = tuple((name, repr(value)) for name, value in values.items())
            return (Arguments(site, type(self._args).__name__, sources),)
        return (Flags(tuple(word for k, v in values.items() for word in (f"--{k}", str(v)))),)

    def _note_arguments(self, _: None, args: object) -> None:
        self._sites.pop(id(args), None)  # that of an object which has gone
        if any(frame.name == "parse_args_into_dataclasses" for frame in current_stack()):
            self._sites[id(args)] = None
        elif call := written_call(_ARGUMENTS, type(args).__name__):
            self._sites[id(args)] = call.site

    def _note_trainer(self, _: None, trainer: Any, *args: object, **kwargs: object) -> None:
        if id(trainer.args) in self._sites:
            self._args, model = trainer.args, trainer.model
            self._can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
            self._is_float32, self._optimizer_is_given = is_float32(model), bool(trainer.optimizer)
            self._is_of_trl = any(c.__module__.startswith("trl.") for c in type(trainer).__mro__)

    def _note_batch(self, batch: Any, trainer: Any, *_: object) -> None:
        self._evaluates |= not trainer.model.training
        if isinstance(batch, Mapping) and hasattr(batch.get("input_ids"), "shape"):
            self._longest = max(self._longest, batch["input_ids"].shape[-1])
