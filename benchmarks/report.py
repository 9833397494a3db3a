"""Times `torchkeel report` on a long trace, and the page that it writes.

The trace has the shape of a GPU's: each allocation and free has a list of its own, of 64 frames, as
PyTorch writes when it records C++ stacks.
The target for two million events is 30 s and 2 GiB.

    python benchmarks/report.py [--events N] [--keep FOLDER]
"""

import argparse
import itertools
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
LAYERS = 48
TORCH = "/venv/lib/python3.12/site-packages/torch"
NATIVE = [{"filename": "??", "line": 0, "name": f"at::native::op{n}()"} for n in range(60)]


class Trace:
    """A toy allocator, with one free list for each size, that records what it does."""

    def __init__(self):
        self.events, self.segments, self.free_lists, self.stacks = [], {}, {}, {}
        self.top = 0x7F00_0000_0000

    def allocate(self, size, *where):
        if not self.free_lists.setdefault(size, []):
            self.segments[self.top] = size
            self.free_lists[size].append(self.top)
            self._record("segment_alloc", self.top, size, where)
            self.top += size
        address = self.free_lists[size].pop()
        self._record("alloc", address, size, where)
        return address, size

    def free(self, block, *where):
        self.free_lists[block[1]].append(block[0])
        self._record("free_requested", *block, where)
        self._record("free_completed", *block, where)
        self.events[-1]["frames"] = self.events[-2]["frames"]

    def snapshot(self):
        free = set(itertools.chain.from_iterable(self.free_lists.values()))
        segments = []
        for address, size in self.segments.items():
            state = "inactive" if address in free else "active_allocated"
            blocks = [{"address": address, "size": size, "requested_size": size, "state": state}]
            segments.append({"device": 0, "address": address, "total_size": size, "blocks": blocks})
        return {"segments": segments, "device_traces": [self.events]}

    def _record(self, action, address, size, where):
        if where not in self.stacks:
            python = [dict(zip(("filename", "line", "name"), f, strict=True)) for f in where]
            self.stacks[where] = NATIVE[: 64 - len(python)] + python
        self.events.append(
            {
                "action": action,
                "addr": address,
                "size": size,
                "stream": 0,
                "time_us": 1_760_000_000_000_000 + 37 * len(self.events),
                "compile_context": b"N/A".decode(),  # PyTorch makes a new string for each event
                "user_metadata": "",
                "frames": list(self.stacks[where]),
            }
        )


def train_step(trace):
    forward = (f"{TORCH}/nn/modules/module.py", 1750, "_call_impl"), ("train.py", 31, "train")
    backward = (f"{TORCH}/autograd/__init__.py", 350, "backward"), ("train.py", 33, "train")
    update = (f"{TORCH}/optim/adam.py", 240, "step"), ("train.py", 34, "train")
    saved, gradients = [], []
    for layer, line in itertools.product(range(LAYERS), range(40)):
        where = ("model.py", 10 + line, "forward"), ("model.py", 90 + layer % 4, "forward")
        saved.append(trace.allocate((2 + line % 7 * 2) * MIB, *where, *forward))
        trace.free(trace.allocate(16 * MIB, *where, *forward), *where, *forward)
    trace.allocate(2 * MIB, ("train.py", 32, "train"))  # a leak
    while saved:
        trace.free(saved.pop(), *backward)
        if len(saved) % 8 == 0:
            gradients.append(trace.allocate(18 * MIB, *backward))
    for _ in gradients:
        trace.free(trace.allocate(18 * MIB, *update), *update)
    for gradient in gradients:
        trace.free(gradient, ("train.py", 35, "train"))


def write_snapshot(path, events):
    trace = Trace()
    while len(trace.events) < events:
        train_step(trace)
    with open(path, "wb") as file:
        pickle.dump(trace.snapshot(), file, 4)
    print(f"snapshot: {len(trace.events):,} events, {path.stat().st_size / MIB:.0f} MiB")


def time_report(snapshot, page):
    command = [sys.executable, "-m", "torchkeel", "report", snapshot, "--html", page]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--json", os.devnull], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("the report failed")
    print(f"report:   {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB of memory at most")


def time_page(path):
    from playwright.sync_api import sync_playwright

    painted = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def timed(action):
            start = time.perf_counter()
            action()
            page.wait_for_selector("body[data-ready]")
            page.evaluate(painted)
            return f"{(time.perf_counter() - start) * 1000:.0f} ms"

        opens = timed(lambda: page.goto(path.as_uri()))
        zooms = timed(lambda: page.click("#zoom-in"))
        picks = timed(lambda: page.click("#timeline"))
    size = f"{path.stat().st_size / MIB:.1f} MiB"
    print(f"page:     {size}; opens in {opens}, zooms in {zooms}, shows a moment in {picks}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--keep", type=Path, help="keep the snapshot and the page in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        snapshot, page = folder / f"{arguments.events}.pickle", folder / "report.html"
        if not snapshot.exists():
            # In a process of its own, or the report would inherit its peak memory.
            writer = multiprocessing.Process(
                target=write_snapshot, args=(snapshot, arguments.events)
            )
            writer.start()
            writer.join()
        time_report(snapshot, page)
        time_page(page)


if __name__ == "__main__":
    main()
