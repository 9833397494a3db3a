"""How much memory this process may have, and on whose word."""

import re
from pathlib import Path
from typing import NamedTuple

from torchkeel.hardware.cgroups import Cgroup, as_number, enclosing_cgroups, read_lines

_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}


class MemoryTotal(NamedTuple):
    bytes: int
    cgroup: Cgroup | None  # the one that sets the limit; None for the host itself

    @property
    def source(self) -> str:
        if self.cgroup is None:
            return "the host's memory"
        return f"the limit of cgroup {self.cgroup.directory}"


def memory_totals(root: Path = Path("/")) -> list[MemoryTotal]:
    """The host's memory, then each enclosing cgroup's limit that is lower than that."""
    host = read_counter(root / "proc/meminfo", "MemTotal:") * 1024 or _portable_host_bytes()
    limits = (MemoryTotal(_limit(group), group) for group in enclosing_cgroups("memory", root))
    # v1 spells "no limit" as a huge number, which this comparison drops too.
    return [MemoryTotal(host, None), *(limit for limit in limits if 0 < limit.bytes < host)]


def total_memory(root: Path = Path("/")) -> MemoryTotal:
    return min(memory_totals(root), key=lambda total: total.bytes)


def huge_page_mode(root: Path = Path("/")) -> str:
    """The kernel's transparent huge page mode: always, madvise, never, or unavailable."""
    text = " ".join(read_lines(root / "sys/kernel/mm/transparent_hugepage/enabled"))
    chosen = re.search(r"\[(\w+)\]", text)
    return chosen[1] if chosen else "unavailable"


def read_counter(path: Path, key: str) -> int:
    """The number after `key` in a file such as meminfo or memory.stat; 0 if there is none."""
    for line in read_lines(path):
        match line.split():
            case [name, value, *_] if name == key:
                return as_number(value)
    return 0


def _limit(group: Cgroup) -> int:
    own = "".join(read_lines(group.directory / _LIMIT_FILES[group.version])).strip()
    limits = [as_number(own)]
    if group.version == 1:  # v1 also reveals the limits of ancestors that a namespace hides
        limits.append(read_counter(group.directory / "memory.stat", "hierarchical_memory_limit"))
    return min(filter(None, limits), default=0)


def _portable_host_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)
