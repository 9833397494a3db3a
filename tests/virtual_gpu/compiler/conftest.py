from dataclasses import replace

import pytest


@pytest.fixture
def launches(gpu):
    """The kernel launches that run during a check. They hold shapes in place of tensors."""
    from torchkeel.virtual_gpu.events import KernelLaunch

    seen = []

    def note(event):
        if isinstance(event, KernelLaunch):
            reads, writes = ([each.shape for each in side] for side in (event.reads, event.writes))
            seen.append(replace(event, reads=reads, writes=writes))

    with gpu.events.watching(note, as_run=True):
        yield seen
