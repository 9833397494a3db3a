"""The handle through which a plan or a test watches the virtual GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchkeel.base.errors import UsageError
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_core import native
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.snapshots.model import Frame
from torchkeel.snapshots.statistics import flatten
from torchkeel.timing.card import Card, missing_rates
from torchkeel.virtual_gpu.events import EventStream
from torchkeel.virtual_gpu.state.activity import Activity
from torchkeel.virtual_gpu.state.findings import Findings, Guess, Overflow, Unsupported
from torchkeel.virtual_gpu.state.memory import Memory

if TYPE_CHECKING:
    import torch

    from torchkeel.virtual_gpu.clock.clock import Clock
    from torchkeel.virtual_gpu.state.values import Values


class VirtualGpu:
    """What `activate` returns. It answers before, during and after the program's run."""

    def __init__(self, compute_values: bool, memory: Memory, findings: Findings) -> None:
        self.has_shown_its_card = False  # if so, the program may have acted on it
        self.compute_values = compute_values
        self.memory = memory
        self.findings = findings
        self.events = EventStream()
        self.values: Values | None = None  # set once torch is imported
        self.clock: Clock | None = None

    @property
    def profile(self) -> DeviceProfile:
        self.has_shown_its_card = True
        return self.memory.profile

    def reconfigure(
        self,
        profile: DeviceProfile,
        *,
        conf: str | None = None,
        context_bytes: int = 0,
        keep_going: bool = False,
    ) -> None:
        """Make a plan's card another, as `activate` would. Nothing may have been allocated yet."""
        if any(map(self.peak_reserved, range(self.device_count))):
            raise UsageError("a virtual GPU that has been used can't become another card")
        if profile.platform is not self.memory.profile.platform:
            raise UsageError("a virtual GPU can't become another vendor's card")
        settings = None if conf is None else Settings.parse(conf)
        self.memory.configure(profile, settings, context_bytes, keep_going)
        native.forget_memo()
        self.start_clock()

    def start_clock(self) -> None:
        """For a plan. It has one once torch is imported, if its card can be timed."""
        self.clock, profile = None, self.memory.profile
        self.events.set_stage("clock")
        if self.values and profile.platform.is_timed and not missing_rates(profile):
            from torchkeel.virtual_gpu.clock.clock import Clock

            self.clock = Clock(Card(profile), self.events, self.device_count)
            self.events.set_stage("clock", self.clock.on_issue, self.clock.on_run)

    @property
    def activity(self) -> Activity:
        return Activity(*native.activity())

    def allocated(self, device: int = 0) -> int:
        with self.memory.settled():
            return self.memory.allocators[device].allocated.current

    def live_blocks(self, device: int = 0) -> int:
        with self.memory.settled():
            return self.memory.allocators[device].native.live_blocks

    def allocator_state(self) -> int:
        """A hash of the segments and their free blocks, which repeats when the layout does."""
        with self.memory.settled():
            return hash(tuple(each.native.layout_hash() for each in self.memory.allocators))

    @property
    def device_count(self) -> int:
        return len(self.memory.allocators)

    def memory_stats(self, device: int = 0) -> dict[str, int]:
        """What `torch.cuda.memory_stats` returns, so the program can reset its peaks."""
        with self.memory.settled():
            return flatten(self.memory.allocators[device].stats())

    def peak_allocated(self, device: int = 0) -> int:
        """The most bytes ever allocated, whatever the program has reset."""
        return self.memory.peaks(device)[0]

    def peak_reserved(self, device: int = 0) -> int:
        """The most bytes ever reserved, whatever the program has reset."""
        return self.memory.peaks(device)[1]

    def snapshot(self) -> dict[str, Any]:
        """A snapshot in PyTorch's format. With `record`, its traces cover the whole run."""
        return self.memory.snapshot()

    @property
    def guesses(self) -> list[Guess]:
        return list(self.findings.guesses.values())

    @property
    def unsupported(self) -> list[Unsupported]:
        return list(self.findings.unsupported.values())

    @property
    def overflows(self) -> list[Overflow]:
        return list(self.findings.overflows)

    @property
    def compiled_at(self) -> list[Frame]:
        """The lines at which `torch.compile` was asked for, and ran eagerly instead."""
        return list(self.findings.compiled_at)

    @property
    def cudnn_call_bytes(self) -> int:
        """The largest cuDNN convolution or RNN call, by its tensors. Workspaces are uncounted."""
        return self.findings.cudnn_call_bytes

    def on_overflow(self, observer: Callable[[Overflow], object]) -> None:
        """Call `observer` at each overflow, on its thread, while its tensors are still alive."""
        self.findings.overflow_observers.append(observer)

    def holds_invented_values(self, data: torch.Tensor | torch.UntypedStorage) -> bool:
        """Whether a tensor or storage, on the GPU or the host, holds values that we made up."""
        return self.values is not None and self.values.holds_invented(data)

    @property
    def host_has_invented_values(self) -> bool:
        """Whether any invented value has reached the host, where NumPy could have copied it."""
        return self.values is not None and self.values.reached_host
