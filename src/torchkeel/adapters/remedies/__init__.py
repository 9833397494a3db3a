"""What each library lets a program change so that it needs less memory.

An adapter here has a class `Watcher(program)`. It is made in one trial, before the program runs or
just after its imports, and notes the calls that it could change. At the end its `offers()` yields
`Change`s, the mildest of each code first. It never applies one: a change is a list of `edits`, and
each edit both says what to write and does just that in a later trial.
"""

import importlib
from collections.abc import Callable

from torchkeel.adapters.remedies.changes import Change, Code
from torchkeel.adapters.remedies.program import Program
from torchkeel.virtual_gpu import VirtualGpu

# Where two have changes of one code, those of the later one are offered.
ADAPTERS = ("pytorch", "flags", "transformers", "trainer", "lightning", "diffusers")


def watch(gpu: VirtualGpu) -> Callable[[], list[Change]]:
    """The result gives the changes that suit what the program has done by then."""
    program = Program(gpu)
    watchers = [importlib.import_module(f"{__name__}.{name}").Watcher(program) for name in ADAPTERS]

    def offers() -> list[Change]:
        by_code: dict[Code, list[Change]] = {}
        if not any(map(gpu.peak_reserved, range(gpu.device_count))):  # a launcher, or a worker
            return []
        for watcher in watchers:
            own = list(watcher.offers())
            by_code |= {each.code: [c for c in own if c.code is each.code] for each in own}
        by_code.setdefault(Code.SMALLER_BATCH, list(program.smaller_batches()))
        return [change for changes in by_code.values() for change in changes]

    return offers
