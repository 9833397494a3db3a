"""Runs a test's body as every rank of a gloo group on loopback.

The ranks are forked from a server that has imported PyTorch, so each costs a few milliseconds.
"""

import datetime
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch._dynamo", "torchkeel.symmetric_memory"])
_bodies = {}
_folder = None
# Shorter than the group's timeout, so an error that only the timeout brought fails the test.
_PATIENCE = 120


def on_ranks(*sizes, exits=None):
    """Makes a test of `body(rank, size)`. `exits` gives the exit codes that aren't to be 0."""

    def decorate(body):
        key = (f"symmetric.{Path(body.__code__.co_filename).stem}", body.__name__)
        _bodies[key] = body

        @pytest.mark.parametrize("size", sizes)
        def test(size):
            _run(key, size, exits or {})

        return test

    return decorate


def join_group(rank, size, store):
    path = str(_folder / store)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(path, -1),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=2 * _PATIENCE),
    )


def announce(event):
    """Orders what ranks do, without any help from their group."""
    (_folder / event).touch()


def wait_for(*events):
    while _folder.exists() and not all((_folder / event).exists() for event in events):
        time.sleep(0.01)


def shared_files():
    """How many descriptors and mappings of symmetric memory this process has."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    lines = links + Path("/proc/self/maps").read_text().splitlines()
    return sum("memfd:torchkeel" in line for line in lines)


def _run(key, size, exits):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _context.Process(target=_rank, args=(key, r, size, folder, exits)) for r in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _PATIENCE
        while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
            if any(folder.glob("*.failure")):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.01)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        failures = "\n".join(path.read_text() for path in sorted(folder.glob("*.failure")))
    assert not failures, failures
    assert codes == [exits.get(rank, 0) for rank in range(size)]


def _rank(key, rank, size, folder, exits):
    global _folder
    _folder = folder
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_CACHE_DIR=str(folder))
    torch.set_num_threads(1)
    try:
        importlib.import_module(key[0])
        join_group(rank, size, "store")
        _bodies[key](rank, size)
        # So that no rank learns of a failure only because the others have exited.
        announce(f"done{rank}")
        wait_for(*(f"done{other}" for other in range(size) if other not in exits))
    except BaseException:
        (folder / f"{rank}.failure").write_text(f"Rank {rank}: {traceback.format_exc()}")
