"""Small helpers for tests of the heap."""

from pathlib import Path

import torch

KiB, MiB, GiB = 2**10, 2**20, 2**30


def tensor(size):
    """A tensor of `size` bytes, all of them touched."""
    return torch.ones(size, dtype=torch.uint8)


def status_bytes(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * KiB
