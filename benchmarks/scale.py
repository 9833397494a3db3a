"""Whether costs stay level at scale, and what many tiny tensors and DataLoader workers take.

Each probe runs in a fresh process, on stock PyTorch and under `torchkeel run`.
"""

import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from contestants import RUN

REPEATS = 7  # of a timing, of which the best counts


def best_nanoseconds(work: Callable[[], object], count: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(REPEATS)) / count * 1e9


def among_live_tensors(live: int, smallest: int, largest: int) -> float:
    """Replaces tensors at random, so that no block is at hand and the heap is fragmented."""
    draw = random.Random(0)

    def storage() -> torch.UntypedStorage:
        return torch.UntypedStorage(draw.randint(smallest, largest))

    held = [storage() for _ in range(live)]

    def replace() -> None:
        for index in draw.choices(range(live), k=20_000):
            held[index] = storage()

    return best_nanoseconds(replace, 20_000)


def on_threads(count: int) -> float:
    x = torch.ones(16)

    def add() -> None:
        for _ in range(40_000 // count):
            x + x

    def work() -> None:
        threads = [threading.Thread(target=add) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return best_nanoseconds(work, 40_000)


def while_recording(events: int) -> float:
    if hasattr(torch.cpu, "record_memory_history"):
        torch.cpu.record_memory_history(max_entries=events)

    def work() -> None:
        for _ in range(events // 3):  # a free is two events
            torch.UntypedStorage(64)

    return best_nanoseconds(work, events // 3)


def tiny_tensors_mib() -> float:
    before = psutil.Process().memory_info().rss
    _held = [torch.ones(10) for _ in range(1_000_000)]
    return (psutil.Process().memory_info().rss - before) / 2**20


class Images(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> torch.Tensor:
        side = random.Random(index).randint(256, 512)
        decoded = torch.randint(256, (1, 3, side, side), dtype=torch.uint8)
        return torch.nn.functional.interpolate(decoded / 255, (224, 224), mode="bilinear")[0]


def data_loader_mib(images: bool) -> float:
    """The median PSS of four forked workers together, while their parent trains."""
    data: Any = Images() if images else torch.randn(1024, 2, 512)
    model = torch.nn.Conv2d(3, 32, 3, stride=2) if images else torch.nn.Linear(512, 512)
    samples = []
    for batch in DataLoader(data, 16, num_workers=4, multiprocessing_context="fork"):
        model(batch).sum().backward()
        samples.append(sum(worker.memory_full_info().pss for worker in psutil.Process().children()))
    return statistics.median_high(samples) / 2**20


PROBES: dict[str, Callable[[], float]] = {
    "ns a tensor, among 10,000 of up to 8 KiB": partial(among_live_tensors, 10_000, 1, 2**13),
    "ns a tensor, among 100,000": partial(among_live_tensors, 100_000, 1, 2**13),
    "ns a tensor, among 2,000 of 8 to 256 KiB": partial(among_live_tensors, 2000, 2**13, 2**18),
    "ns a tensor, among 20,000": partial(among_live_tensors, 20_000, 2**13, 2**18),
    "ns a tensor, among 200 of 1 to 8 MiB": partial(among_live_tensors, 200, 2**20, 2**23),
    "ns a tensor, among 2,000": partial(among_live_tensors, 2000, 2**20, 2**23),
    "ns an operation, on 8 threads": partial(on_threads, 8),
    "ns an operation, on 80": partial(on_threads, 80),
    "ns a tensor, recording 100,000 events": partial(while_recording, 100_000),
    "ns a tensor, recording 1,000,000": partial(while_recording, 1_000_000),
    "MiB for a million 10-element tensors": tiny_tensors_mib,
    "MiB of PSS in four DataLoader workers, on images": partial(data_loader_mib, True),
    "MiB of PSS in four workers, on small rows": partial(data_loader_mib, False),
}


def main() -> None:
    print("| | stock | torchkeel |\n|---|---:|---:|")
    for name in PROBES:
        commands = ([*start, __file__, name] for start in ((sys.executable,), RUN))
        figures = (float(subprocess.check_output(command)) for command in commands)
        print(f"| {name} |", *(f"{figure:,.0f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(PROBES[sys.argv[1]]())
    else:
        main()
