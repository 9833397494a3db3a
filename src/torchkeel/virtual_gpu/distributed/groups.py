"""Makes process groups that talk to nobody, and counts the communicators that NCCL would make."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from torchkeel.virtual_gpu.distributed import _torch
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.findings import Findings

# Only another thread of this process could set the key that a program waits for.
_STORE_TIMEOUT = datetime.timedelta(seconds=5)


class Groups:
    def __init__(
        self, findings: Findings, before_first: Callable[[], object], *, every_backend: bool
    ) -> None:
        self.joined_as: tuple[int, int] | None = None  # the rank and size of the default group
        self.most_communicators = 0
        self._findings = findings
        self._before_first: Callable[[], object] | None = before_first
        self._every_backend = every_backend
        self._connected: set[dist.ProcessGroup] = set()

    def install(self) -> None:
        _torch.intercept("init_process_group", self._initialise)
        _torch.intercept("split_group", self._split)
        _torch.intercept_new_groups(self._make)
        _torch.intercept_store_barriers(self._wait_at_store)
        if self._every_backend:
            _torch.replace_everywhere("TCPStore", _local_store_type(), "torch.distributed")

    def simulates(self, group: dist.ProcessGroup | None) -> bool:
        """None stands for the default group."""
        group = dist.group.WORLD if group is None else group
        return isinstance(group, dist.ProcessGroup) and _torch.is_fake(group)

    def connect(self, group: dist.ProcessGroup) -> None:
        """A group gets its communicator at its first use on the GPU, and keeps it to its end."""
        if group in self._connected or group.size() == 1:
            return
        live = _torch.live_groups()
        of_cards = f"{platform().device_type}:{platform().process_group}"
        if group in live and of_cards in dist.get_backend_config(group):
            self._connected = {group, *self._connected.intersection(live)}
            self.most_communicators = max(self.most_communicators, len(self._connected))

    def _is_ours(self, backend: str | None) -> bool:
        if self._every_backend or self.simulates(None):
            return True
        return platform().process_group in _torch.backends_by_device(backend).values()

    def _initialise(self, initialise: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if dist.is_initialized() or not self._is_ours(arguments["backend"]):
            return initialise(**arguments)
        rank, size = self._position(arguments, "rank"), self._position(arguments, "world_size")
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} in a world of size {size}")
        meeting = {"store": _local_store_type()(), "init_method": None}
        initialise(**arguments | meeting | {"rank": rank, "world_size": size})
        self.joined_as = rank, size
        return None

    def _position(self, arguments: dict[str, Any], name: str) -> int:
        """The rank or the world size, from where a rendezvous would take it."""
        if arguments[name] not in (-1, None):
            return int(arguments[name])
        query = dict(parse_qsl(urlparse(arguments["init_method"] or "").query))
        if given := query.get(name) or os.environ.get(name.upper()):
            return int(given)
        raise self._findings.refuse(
            "init_process_group", "it needs a launcher; add --world-size N to plan one rank of N"
        )

    def _make(self, make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if not self._is_ours(arguments["backend"]):
            return make(**arguments)
        if before_first := self._before_first:
            self._before_first = None
            before_first()
        group, store = _torch.make_fake_group(make, arguments)
        if arguments["device_id"] is not None and store is not None:  # which connects eagerly
            self.connect(group)
        return group, store

    def _split(self, split: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """A device mesh splits a group that is bound to a device, which the fake back end can't."""
        parent: Any = arguments["parent_pg"] or dist.group.WORLD
        if not self.simulates(parent) or not arguments["split_ranks"]:
            return split(**arguments)
        mine = next((ranks for ranks in arguments["split_ranks"] if parent.rank() in ranks), None)
        return mine and dist.new_group(
            [dist.get_global_rank(parent, rank) for rank in mine],
            backend=arguments.get("backend") or dist.get_backend(parent),
            group_desc=arguments["group_desc"],
        )

    def _wait_at_store(self, wait: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return None if self.simulates(None) else wait(**arguments)


def _local_store_type() -> type:
    class TCPStore(dist.HashStore):  # type: ignore[misc,name-defined]
        """A real one would wait for the other ranks, or look for them on the network."""

        def __init__(self, host_name: str = "", port: int = 0, *_: Any, **_options: Any) -> None:
            super().__init__()
            self.host, self.port = host_name, port
            self.set_timeout(_STORE_TIMEOUT)

    return TCPStore
