"""A progress bar on standard error, for a person at a terminal. It leaves no trace."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from torchkeel.base.text import printable
from torchkeel.snapshots import loading
from torchkeel.snapshots.model import Snapshot


def load_with_progress(path: str) -> Snapshot:
    with progress_bar(f"Reading {os.path.basename(path)}") as advance:
        return loading.load(path, advance)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[loading.Progress]:
    """Yield a function of the work done and the total. Until it is called, the bar only pulses."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        *(label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        disable=not (sys.stderr and console.is_interactive),
    ) as progress:
        task = progress.add_task(printable(description), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)
