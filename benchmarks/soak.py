"""A long run like a server's: ragged shapes, short-lived threads, forks and out-of-memory errors.

It fails if RSS keeps rising, a result is wrong, or the counters don't balance at the end.
"""

import argparse
import gc
import os
import random
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import nn

import torchkeel
from torchkeel.cpu.native import native

MiB = 2**20
LIMIT = 512 * MiB
INTERVALS = 20
TOLERATED_RISE = 1.03  # of RSS, from the first half of the run to the second


class Server:
    def __init__(self) -> None:
        layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
        self.text = nn.TransformerEncoder(layer, 2).eval()
        self.vision = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2))
        # Tensors that outlive their request, and pin the memory around them.
        self.sessions: deque[tuple[torch.Tensor, int]] = deque(maxlen=400)

    @torch.inference_mode()
    def serve(self, seed: int) -> str:
        draw = random.Random(seed)
        try:
            kind = draw.choices(["text", "image", "greedy"], [100, 100, 1])[0]
            if kind == "text":
                self.text(torch.randn(draw.randint(1, 4), draw.randint(1, 200), 256))
            elif kind == "image":
                self.vision(torch.randn(draw.randint(1, 4), 3, *draw.choices(range(16, 256), k=2)))
            else:
                parts = range(draw.randint(1, 20))
                [torch.ones(draw.randint(MiB, 64 * MiB), dtype=torch.uint8) for _ in parts]
            mark = draw.randrange(256)
            size = int(2 ** draw.uniform(2, 21.5))
            self.sessions.append((torch.full((size,), mark, dtype=torch.uint8), mark))
        except torch.OutOfMemoryError:
            return "out of memory"
        return kind

    def sessions_are_intact(self) -> bool:
        return all(data.min() == mark == data.max() for data, mark in self.sessions)

    def serve_in_a_child(self, seed: int) -> None:
        if (child := os.fork()) == 0:
            status = 1
            try:
                torch.set_num_threads(1)  # OpenMP's workers didn't survive the fork
                # No random numbers or kernels: another thread may have held their locks.
                torch.ones(random.Random(seed).randint(1, 8 * MiB), dtype=torch.uint8)
                native.check_invariants()
                status = 0 if self.sessions_are_intact() else 1
            except torch.OutOfMemoryError:
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1] != 0:
            sys.exit("A forked child failed.")


def serve_for(server: Server, seconds: float, served: Counter[str]) -> int:
    """Returns the most RSS that it saw."""
    deadline, most = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        with ThreadPoolExecutor(random.randint(1, 6)) as threads:
            requests = [threads.submit(server.serve, random.getrandbits(32)) for _ in range(24)]
            if random.random() < 0.2:  # while the other threads are at work
                server.serve_in_a_child(random.getrandbits(32))
                served["fork"] += 1
        served.update(request.result() for request in requests)
        most = max(most, psutil.Process().memory_info().rss)
    return most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes

    random.seed(0)
    torchkeel.set_memory_limit(LIMIT, "cpu")
    server, served, peaks = Server(), Counter[str](), []
    before = torch.cpu.memory_allocated()
    print(
        "| minute | most RSS, MiB | outside the heap | mappings | requests |",
        "|---:" * 5 + "|",
        sep="\n",
    )
    for interval in range(1, INTERVALS + 1):
        peaks.append(serve_for(server, minutes * 60 / INTERVALS, served))
        mappings = Path("/proc/self/maps").read_text().count("\n")
        outside = psutil.Process().memory_info().rss - native.resident_bytes()
        figures = peaks[-1] // MiB, outside // MiB, mappings, served.total()
        print(f"| {interval * minutes / INTERVALS:g} |", *(f"{n} |" for n in figures), flush=True)
        if not server.sessions_are_intact():
            sys.exit("A tensor changed.")
        native.check_invariants()

    server.sessions.clear()
    gc.collect()
    torch.cpu.empty_cache()
    count = torch.cpu.memory_stats_as_nested_dict()["allocation"]["all"]
    leaked = torch.cpu.memory_allocated() - before
    rise = max(peaks[INTERVALS // 2 :]) / max(peaks[: INTERVALS // 2])
    print(f"\n{dict(served)}; {count['allocated']:,} tensors; {leaked} bytes leaked")
    print(f"Peak reserved: {torch.cpu.max_memory_reserved() / MiB:.1f} of {LIMIT // MiB} MiB")
    print(f"Most RSS in the second half: {rise:.3f}x that in the first")
    print(f"RSS after empty_cache(): {psutil.Process().memory_info().rss // MiB} MiB")
    if leaked or rise > TOLERATED_RISE:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
