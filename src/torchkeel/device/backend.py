"""What the memory API needs of a device, and the choice of who provides it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from torchkeel.base.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

    from torchkeel.cpu.observers import Observer

Device: TypeAlias = "torch.device | str | int | None"


class PeakScope(Protocol):
    def peaks(self) -> tuple[int, int]:
        """The most bytes allocated, and reserved, since the scope was opened."""

    def close(self) -> None: ...


class Backend(Protocol):
    """One device. The public functions document what each of these must do."""

    @property
    def name(self) -> str: ...
    def statistics(self) -> dict[str, Any]: ...
    def reset_peaks(self) -> None: ...
    def reset_accumulated(self) -> None: ...
    def open_peak_scope(self) -> PeakScope: ...
    def empty_cache(self) -> None: ...
    def own_summary(self, abbreviated: bool) -> str | None: ...

    def free_and_total(self) -> tuple[int, int]: ...
    def fraction(self) -> float: ...
    def set_fraction(self, fraction: float) -> None: ...
    def limit(self) -> int | None: ...
    def set_limit(self, limit: int | str | None, setter: str) -> None: ...
    def save_limit(self) -> Callable[[], None]:
        """Returns the function that restores the limit as it is now."""

    def attach_observer(self, observer: Observer) -> Callable[[], object]: ...

    def record_history(self, enabled: str | bool | None, options: dict[str, Any]) -> None: ...
    def snapshot(self, options: dict[str, Any]) -> dict[str, Any]: ...
    def segments(self, mempool_id: tuple[int, int] | None) -> list[dict[str, Any]]: ...


def backend_for(device: Device) -> Backend:
    from torchkeel.device.accelerator import AcceleratorBackend
    from torchkeel.device.cpu import CpuBackend

    resolved = resolve(device)
    return CpuBackend() if resolved.type == "cpu" else AcceleratorBackend(resolved)


def resolve(device: Device) -> torch.device:
    """None and a bare index mean the current accelerator if there is one, and else the CPU."""
    import torch

    if device is None or isinstance(device, int):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kind = accelerator.type if accelerator else "cpu"
        device = kind if device is None else torch.device(kind, device)
    resolved = torch.device(device)
    if resolved.type not in ("cpu", "cuda", "xpu"):
        raise UnsupportedError(f"torchkeel serves cpu, cuda and xpu, not {resolved.type}")
    if resolved.type == "cpu" and resolved.index:
        raise ValueError(f"there is no device {resolved}: all cores and sockets are one CPU")
    return resolved
