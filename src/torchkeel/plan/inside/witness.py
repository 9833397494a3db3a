"""Gathers one process's evidence for the verdict."""

import os
import sys
import time
from collections.abc import Callable

from torchkeel.base.ranks import own_rank
from torchkeel.plan.inside import distributed
from torchkeel.plan.inside.steps import Steps
from torchkeel.plan.messages import Evidence
from torchkeel.virtual import Overflow, VirtualGpu

# About 1 GiB of RAM, in each of this process and the supervisor. The counters go on without it.
MAX_EVENTS = 1_000_000


class Witness:
    def __init__(self, gpu: VirtualGpu, on_step: Callable[[int], object]) -> None:
        self.steps = Steps(self._note_step)
        self.withheld: set[str] = set()
        self.overflows_in_a_row = 0
        self._gpu, self._on_step = gpu, on_step
        self._step_ends: list[int] = []
        self._steps_at_overflow = self._nccl_groups = 0
        self._weights_since: float | None = None
        self._early_snapshot: dict[str, object] | None = None
        gpu.on_overflow(self._note_overflow)

    def install(self, on_first_weights: Callable[[], object]) -> None:
        from torch.nn.modules.module import register_module_parameter_registration_hook

        def note_parameter(*_: object) -> None:
            if self._weights_since is None:
                self._weights_since = time.time()
                on_first_weights()

        self.steps.install()
        distributed.install(self._gpu, self._note_nccl_group)
        register_module_parameter_registration_hook(note_parameter)

    def limit_history(self) -> None:
        memory = self._gpu.memory
        if any(len(history.events) > MAX_EVENTS for history in memory.histories):
            with memory.settled():
                self._early_snapshot = self._gpu.snapshot()
                memory.stop_recording()

    def figures(self) -> Evidence:
        gpu = self._gpu
        if self._weights_since is None and (events := self._first_events()):
            self._weights_since = min(events) / 1e6
        return Evidence(
            pid=os.getpid(),
            program=os.path.basename(sys.argv[0]) if sys.argv else "",
            rank=own_rank(),
            peak_allocated=gpu.peak_allocated(),
            peak_reserved=gpu.peak_reserved(),
            steps=self.steps.count,
            weights_since=self._weights_since,
            host_has_invented_values=gpu.host_has_invented_values,
            until=time.time(),
        )

    def everything(self, *, failed: bool) -> Evidence:
        gpu = self._gpu
        with gpu.memory.settled():  # other threads may still be at work
            evidence = self.figures()
            if evidence.peak_reserved or gpu.overflows:
                evidence.snapshot = self._early_snapshot or gpu.snapshot()
        evidence.is_final, evidence.step_ends = True, self._step_ends
        evidence.history_is_cut = self._early_snapshot is not None
        evidence.has_optimizer = self.steps.has_optimizer
        evidence.idle_optimizers = self.steps.idle_lines()
        evidence.guesses, evidence.unsupported = gpu.guesses, gpu.unsupported
        evidence.overflows, evidence.compiled_at = gpu.overflows, gpu.compiled_at
        evidence.steps_since_overflow = self.steps.count - self._steps_at_overflow
        if (error := getattr(sys, "last_value", None)) or failed:
            evidence.died_of = "out_of_memory" if _is_out_of_memory(error) else "another_error"
        evidence.cudnn_call_bytes, evidence.nccl_groups = gpu.cudnn_call_bytes, self._nccl_groups
        evidence.withheld = list(self.withheld)
        return evidence

    def _first_events(self) -> list[int]:
        return [each.events[0]["time_us"] for each in self._gpu.memory.histories if each.events]

    def _note_step(self, count: int) -> None:
        with self._gpu.memory.settled():
            self._step_ends += [len(history.events) for history in self._gpu.memory.histories]
        self._on_step(count)

    def _note_nccl_group(self) -> None:
        self._nccl_groups += 1

    def _note_overflow(self, overflow: Overflow) -> None:
        if self.steps.count > self._steps_at_overflow:
            self.overflows_in_a_row = 0
        self.overflows_in_a_row += 1
        self._steps_at_overflow = self.steps.count
        if overflow.raised:
            self.steps.forgive_idle()


def _is_out_of_memory(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if type(error).__name__ == "OutOfMemoryError":
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
