"""Counts what the card does, which tells a training loop from an evaluation."""

from typing import NamedTuple

from torchkeel.virtual_gpu import VirtualGpu


class Counts(NamedTuple):
    kernels: int = 0
    backward_kernels: int = 0
    bytes_to_host: int = 0

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Activity:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    @property
    def counts(self) -> Counts:
        return Counts(*self._gpu.activity[:3])
