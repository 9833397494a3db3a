"""How many events a second `torchkeel replay` gets through, and how that scales.

    python benchmarks/replay.py [SNAPSHOT...] [--events 30000 300000 2000000]

The time covers rewinding, finding the tie-break and replaying; loading the file is left out.
Exits with 1 if a training trace is replayed at fewer than 200,000 events a second. "holes" is
there to show the growth in the worst case.
"""

import argparse
import gc
import random
import sys
import time
from pathlib import Path

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import History
from torchkeel.gpu_allocator.replay.session import replay
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_allocator.snapshots import segments_of
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.model import Snapshot
from torchkeel.snapshots.parsing import from_dict

TARGET = 200_000


def training(allocator, allocations, rng):
    """Steps that pile up activations among temporaries, then free them in reverse."""
    sizes = [int(2 ** rng.uniform(6, 26)) for _ in range(60)]
    for _ in range(600):
        allocator.malloc(rng.choice(sizes))
    for _ in range(max(allocations // 2000, 1)):
        activations = []
        for _ in range(1000):
            temporary = allocator.malloc(rng.choice(sizes))
            activations.append(allocator.malloc(rng.choice(sizes)))
            allocator.free(temporary)
        while activations:
            allocator.free(activations.pop())


def holes(allocator, allocations, rng):
    """The worst case for the free lists, which grow with the trace."""
    blocks = [allocator.malloc(512 * rng.randint(1, 8)) for _ in range(allocations)]
    rng.shuffle(blocks)
    for block in blocks:
        allocator.free(block)


def generate(workload, events, settings="", skip=0):
    allocator = CachingAllocator(Driver(1 << 40), Settings.parse(settings))
    allocator.record_history(History(clock=None))
    workload(allocator, events // 3, random.Random(0))
    return Snapshot(
        segments=from_dict(segments_of(allocator)).segments,
        traces=[allocator.trace().as_events(tuple)[skip:]],
        settings=allocator.settings.as_snapshot(),
    )


def measure(name, snapshot):
    """Print and return the best rate of three runs."""
    events = sum(map(len, snapshot.traces))
    gc.collect()
    gc.freeze()  # as the command does
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        devices = replay(snapshot).result.devices
        seconds.append(time.perf_counter() - start)
        matched = sum(device.recorded.matched for device in devices)
        total = sum(device.script.allocations for device in devices)
        del devices
    gc.unfreeze()
    rate = events / min(seconds)
    print(f"{name:<32}{events:>12,}{rate:>12,.0f}{matched / total:>10.1%}", flush=True)
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, nargs="+", default=[30_000, 300_000, 2_000_000])
    parser.add_argument("snapshots", nargs="*", type=Path)
    arguments = parser.parse_args()
    print(f"{'trace':<32}{'events':>12}{'events/s':>12}{'matched':>10}")
    cases = {
        "training": (training, "", 0),
        "training, from mid-run": (training, "", 2000),
        "training, expandable": (training, "expandable_segments:True", 0),
    }
    rates = [
        measure(name, generate(workload, events, settings, skip))
        for name, (workload, settings, skip) in cases.items()
        for events in arguments.events
    ]
    for events in arguments.events:
        measure("holes", generate(holes, events))
    for path in arguments.snapshots:
        measure(path.stem, load(path))
    return min(rates) < TARGET


if __name__ == "__main__":
    sys.exit(main())
