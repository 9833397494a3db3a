"""Collects one process's evidence for the verdict."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from torchkeel.adapters import hub_uploads
from torchkeel.adapters.servers import meeting
from torchkeel.adapters.versions import imported_versions
from torchkeel.base.errors import is_refused_by_card
from torchkeel.base.ranks import own_rank
from torchkeel.plan.evidence import CardEvidence, Evidence, Setup
from torchkeel.plan.inside.batches import NextBatch
from torchkeel.plan.inside.host_memory import HostMemory
from torchkeel.plan.inside.setup import Weights
from torchkeel.plan.inside.steps import Steps
from torchkeel.plan.ranks import planned_rank
from torchkeel.snapshots.model import ModuleName
from torchkeel.virtual_gpu import Overflow, VirtualGpu
from torchkeel.virtual_gpu.state import outside

if TYPE_CHECKING:
    from torchkeel.virtual_gpu.distributed.groups import Groups

# Analysing this many takes the supervisor about 1 GiB of RAM. The counters go on without them.
MAX_EVENTS = 3_000_000


class Collector:
    def __init__(self, gpu: VirtualGpu, on_step: Callable[[int], object]) -> None:
        self.steps = Steps(self._note_step)
        self.overflows_in_a_row = 0
        self.has_caught_an_overflow = False
        self.groups: Groups | None = None  # set once torch is imported
        self._gpu, self._on_step = gpu, on_step
        self._rank = planned_rank()
        self._step_ends: list[list[int]] = [[] for _ in range(gpu.device_count)]
        self._steps_at_overflow = 0
        self._next_batch, self._host_memory = NextBatch(), HostMemory()
        self._weights, self._setup = Weights(), Setup()
        self._weights_since: float | None = None
        self._early_snapshot: dict[str, Any] | None = None
        self._early_modules: list[dict[ModuleName, tuple[int, ...]]] = []
        gpu.on_overflow(self._note_overflow)

    @property
    def has_used_the_gpu(self) -> bool:
        return any(map(self._gpu.peak_reserved, range(self._gpu.device_count)))

    @property
    def steps_since_overflow(self) -> int:
        return self.steps.count - self._steps_at_overflow

    def install(self, on_first_weights: Callable[[], object]) -> None:
        from torch.nn.modules.module import register_module_parameter_registration_hook

        from torchkeel.virtual_gpu.state.modules import ModuleTracker

        def note_parameter(module: object, *_: object) -> None:
            self._weights.note_module(module)
            if self._weights_since is None:
                self._weights_since = time.time()
                on_first_weights()

        self.steps.install()
        self._gpu.memory.modules = ModuleTracker()
        register_module_parameter_registration_hook(note_parameter)

    def poll(self) -> None:
        """Call this many times a second. It samples the host's memory, and bounds the history."""
        self._host_memory.sample()
        memory = self._gpu.memory
        if sum(memory.trace_lengths()) > MAX_EVENTS:
            with memory.settled():
                self._early_modules = self._events_by_module()
                self._early_snapshot = memory.snapshot(packed=True)
                memory.stop_recording()

    def figures(self) -> Evidence:
        gpu = self._gpu
        if self._weights_since is None and (first_use := gpu.memory.first_event_time):
            self._weights_since = first_use
        rank, world_size = self._position()
        return Evidence(
            pid=os.getpid(),
            program=os.path.basename(sys.argv[0]) if sys.argv else "",
            rank=rank,
            world_size=world_size,
            cards=[
                CardEvidence(device, gpu.peak_allocated(device), gpu.peak_reserved(device))
                for device in self._devices_to_judge()
            ],
            steps=self.steps.count,
            weights_since=self._weights_since,
            host_has_invented_values=gpu.host_has_invented_values,
            until=time.time(),
        )

    def everything(self, *, failed: bool) -> Evidence:
        gpu = self._gpu
        with gpu.memory.settled():  # other threads may still be at work
            evidence = self.figures()
            modules = self._early_modules or (self._events_by_module() if evidence.cards else [])
            snapshot = self._early_snapshot or gpu.memory.snapshot(packed=True)
        for card in evidence.cards:
            card.snapshot = _only(card.device, snapshot)
            card.modules = modules[card.device]
            card.step_ends = self._step_ends[card.device]
            card.overflows = [each for each in gpu.overflows if each.shortage.device == card.device]
        self._note_settings_without_effect()
        evidence.is_final = True
        evidence.calls = gpu.clock.record() if gpu.clock and evidence.cards else None
        evidence.host_bytes = self._host_memory.peak() if evidence.cards else 0
        evidence.foreign_cards = self._foreign_cards(evidence.rank or 0) if self._rank else {}
        evidence.history_is_cut = self._early_snapshot is not None
        evidence.has_optimizer = self.steps.has_optimizer
        evidence.idle_optimizers = self.steps.idle_lines()
        evidence.guesses, evidence.unsupported = gpu.guesses, gpu.unsupported
        evidence.notes, evidence.compiled_at = list(gpu.findings.notes.values()), gpu.compiled_at
        evidence.setup = self._setup
        evidence.steps_since_overflow = self.steps_since_overflow
        evidence.batch_after_overflow = self._next_batch.shape
        if (error := getattr(sys, "last_value", None)) or failed:
            evidence.died_of = "out_of_memory" if _is_out_of_memory(error) else "another_error"
            if not gpu.findings.guessed_sizes:  # or the call may be smaller in a real run
                evidence.refusal = next(map(str, filter(is_refused_by_card, _causes(error))), None)
            lacked = _what_was_lacking(str(error))
            evidence.lacked = None if self._rank and lacked != "device_type" else lacked
        evidence.cudnn_call_bytes = gpu.cudnn_call_bytes
        evidence.formats = frozenset(gpu.findings.formats)
        evidence.nccl_groups = self.groups.most_communicators if self.groups else 0
        evidence.server = meeting.server
        if meeting.server and evidence.world_size == 1:  # an engine always makes a process group
            evidence.rank = evidence.world_size = None
        evidence.outside_bytes = max(outside.held.values(), default=0)
        evidence.withheld = list(hub_uploads.withheld)
        evidence.versions = imported_versions()
        return evidence

    def _note_settings_without_effect(self) -> None:
        """At the end, since the program may set a memory fraction at any time."""
        allocators = self._gpu.memory.allocators
        has_limit = any(each.limit or each.settings.memory_fraction < 1 for each in allocators)
        for name, text in allocators[0].settings.without_effect(has_limit=has_limit).items():
            self._gpu.findings.note(name, text)

    def _position(self) -> tuple[int | None, int | None]:
        """The rank and the world size. What the program told its process group counts most."""
        if self.groups and self.groups.joined_as:
            return self.groups.joined_as
        return (self._rank.number, self._rank.world_size) if self._rank else (own_rank(), None)

    def _devices_to_judge(self) -> list[int]:
        """Every card that was used. A rank has one card, which is its busiest."""
        gpu = self._gpu
        full = [overflow.shortage.device for overflow in gpu.overflows]
        used = [each for each in range(gpu.device_count) if gpu.peak_reserved(each) or each in full]
        if self._rank and used:
            return full[-1:] or [max(used, key=gpu.peak_reserved)]
        return used

    def _foreign_cards(self, rank: int) -> dict[int, int]:
        gpu = self._gpu
        used = {card: peak for card in range(gpu.device_count) if (peak := gpu.peak_reserved(card))}
        # A program that has hidden all cards but its own knows that one as number 0.
        masks = (os.environ.get(name, "") for name in gpu.profile.platform.visible_devices)
        sees_one = any(re.fullmatch(r"[^,]+", mask) for mask in masks)
        own = rank % gpu.device_count
        used.pop(0 if sees_one and own not in used else own, None)
        return used

    def _events_by_module(self) -> list[dict[ModuleName, tuple[int, ...]]]:
        modules, devices = self._gpu.memory.modules, range(self._gpu.device_count)
        return [modules.events_by_module(device) if modules else {} for device in devices]

    def _note_step(self, count: int, is_complete: bool) -> None:
        if self._early_snapshot is None:
            for ends, length in zip(self._step_ends, self._gpu.memory.trace_lengths(), strict=True):
                ends[count - 1 :] = [length]
        if self._gpu.clock:
            self._gpu.clock.end_step(count)
        if count == 1 and not self._gpu.overflows:  # for a job that only just fits
            self._setup = self._weights.describe(self.steps.optimizer_classes())
        if is_complete:
            self._on_step(count)

    def _note_overflow(self, overflow: Overflow) -> None:
        if self.steps_since_overflow:
            self.overflows_in_a_row = 0
        self.overflows_in_a_row += 1
        self._steps_at_overflow = self.steps.count
        self._setup = self._weights.describe(self.steps.optimizer_classes())
        if overflow.raised:
            self.has_caught_an_overflow = True  # or else there will be no further step
            self.steps.forget_idle_optimizers()
            self._next_batch.watch()


def _only(device: int, snapshot: dict[str, Any]) -> dict[str, Any]:
    traces = enumerate(snapshot["device_traces"][: device + 1])
    return snapshot | {
        "segments": [each for each in snapshot["segments"] if each["device"] == device],
        "device_traces": [trace if index == device else [] for index, trace in traces],
    }


def _what_was_lacking(error: str) -> Literal["launcher", "cards", "device_type"] | None:
    if error in ("'LOCAL_RANK'", "'RANK'", "'WORLD_SIZE'"):
        return "launcher"
    if re.match(r"Torch not compiled with \w+ enabled", error):
        return "device_type"
    return "cards" if "invalid device ordinal" in error else None


def _is_out_of_memory(error: BaseException | None) -> bool:
    return any(type(each).__name__ == "OutOfMemoryError" for each in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
