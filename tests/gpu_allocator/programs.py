"""Random programs for an allocator, and a way to run them on the model."""

import random

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import History
from torchkeel.gpu_allocator.out_of_memory import OutOfMemory
from torchkeel.gpu_allocator.settings import MIB, Settings
from torchkeel.gpu_allocator.snapshots import snapshot
from torchkeel.snapshots.parsing import from_dict

STREAMS = (0, 0x1000, 0x2000)  # PyTorch takes a stream from elsewhere to be an aligned pointer

SETTINGS = (
    "",
    "expandable_segments:True",
    "expandable_segments:True,large_segment_size_mb:12,per_process_memory_fraction:0.9",
    "expandable_segments:True,max_split_size_mb:40",
    "max_split_size_mb:32",
    "max_split_size_mb:20,max_non_split_rounding_mb:64",
    "large_segment_size_mb:32",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[2:8,16:2,>:16]",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.8",
)


class FallingDriver(Driver):
    """Addresses fall, as mmap's do, so the two tie-breaks differ."""

    def place(self, size, expandable):
        self._next_address -= size
        return self._next_address


def malloc(name, mebibytes, stream=0):
    return "malloc", name, int(mebibytes * MIB), stream


# Two 40 MiB segments, each pinned by one small block, then a request that neither can hold.
# It runs out of 100 MiB, unless segments are expandable and their free pages can be given back.
FRAGMENTING = [
    *(malloc(name, 40) for name in (0, 1)),
    ("free", 0),
    malloc(2, 2),
    ("free", 1),
    malloc(3, 39),
    ("free", 3),
    malloc(4, 38),
    malloc(5, 2),
    ("free", 4),
    malloc(6, 50),
]


def random_size(rng):
    edge = rng.choice([512, MIB, 2 * MIB, 10 * MIB, 20 * MIB, 32 * MIB]) + rng.choice([-1, 0, 1])
    return rng.choice([edge, int(2 ** rng.uniform(0, 27)), rng.randint(MIB, 48 * MIB)])


def random_program(seed, length=400, extras=()):
    """Commands as tuples. `extras` are some of "streams", "flushes", "pools" and "switches"."""
    rng = random.Random(seed)
    sizes = [
        random_size(rng) for _ in range(24)
    ]  # few, as in a real model, so that ties are common
    streams = STREAMS if "streams" in extras else STREAMS[:1]
    program, live, pool, inside = [], [], 0, False
    for name in range(length):
        dice = rng.random()
        if dice < 0.48 or not live:
            live.append(name)
            program.append(("malloc", name, rng.choice(sizes), rng.choice(streams)))
        elif dice < 0.86:
            program.append(("free", live.pop(rng.randrange(len(live)))))
        elif dice < 0.91 and "streams" in extras:
            program.append(("record_stream", rng.choice(live), streams[-1]))
        elif dice < 0.94 and "streams" in extras:
            program.append(("synchronize", rng.choice(streams)))
        elif 0.94 < dice < 0.955 and "flushes" in extras:
            program.append(("empty_cache",))
        elif 0.955 < dice < 0.985 and "pools" in extras:
            if inside:
                program += [("end", pool), *[("release", pool)] * rng.choice([1, 2])]
            else:
                pool += 1
                program += [("acquire", pool, 0, 0), ("begin", pool)]
            inside = not inside
        elif dice > 0.985 and "switches" in extras:
            switches = [("reset_peaks",), ("reset_accumulated",), ("expandable", rng.randint(0, 1))]
            program.append(rng.choice([*switches, ("percent", rng.choice([61, 87, 100]))]))
    return program


class Machine:
    """Runs commands on the model, which records its history."""

    def __init__(self, total, settings="", **options):
        self.allocator = CachingAllocator(FallingDriver(total), Settings.parse(settings), **options)
        self.allocator.native.streams_lag = True
        self.allocator.record_history(History(clock=iter(range(10**9)).__next__))
        self.blocks = {}

    def run(self, program):
        for command in program:
            self.execute(*command)
        return self

    def snapshot(self, skip=0):
        """The snapshot so far, without the events of its first `skip` allocations."""
        data = snapshot(self.allocator)
        trace = data["device_traces"][0]
        starts = [0, *(n + 1 for n, event in enumerate(trace) if event["action"] == "alloc")]
        data["device_traces"][0] = trace[starts[skip] :]
        return from_dict(data)

    def execute(self, command, a=0, b=0, c=0):
        """Returns the error, if the command ran out of memory."""
        allocator = self.allocator
        frames = [{"filename": "train.py", "line": a, "name": command}]
        match command:
            case "malloc":
                try:
                    self.blocks[a] = allocator.malloc(b, c, frames)
                except OutOfMemory as error:
                    return error
            case "free" if a in self.blocks:
                allocator.free(self.blocks.pop(a), frames)
            case "record_stream" if a in self.blocks:
                allocator.native.record_stream(self.blocks[a].address, b)
            case "synchronize":
                allocator.native.synchronize(a)
            case "empty_cache":
                allocator.empty_cache(frames)
            case "percent":
                allocator.set_memory_fraction(a / 100)
            case "acquire":
                allocator.pools.acquire((0, a), use_on_oom=bool(b), no_split=bool(c))
            case "begin" | "end" | "release":
                getattr(allocator.pools, command)((0, a))
            case "reset_peaks" | "reset_accumulated":
                getattr(allocator.native, command)()
            case "expandable":
                allocator.configure(allocator.settings.updated(f"expandable_segments:{bool(a)}"))
        return None
