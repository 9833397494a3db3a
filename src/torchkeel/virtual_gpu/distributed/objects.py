"""Collectives of Python objects. Invented bytes wouldn't unpickle, so whole objects are copied."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchkeel.virtual_gpu.distributed import _torch
from torchkeel.virtual_gpu.distributed.groups import Groups
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.findings import Findings

Arguments = dict[str, Any]


def install(findings: Findings, groups: Groups) -> None:
    objects = _Objects(findings, groups)
    objects.serve("all_gather_object", objects.all_gather)
    objects.serve("gather_object", objects.gather)
    objects.serve("broadcast_object_list", objects.broadcast)
    objects.serve("scatter_object_list", objects.scatter)
    objects.serve("recv_object_list", objects.receive)


class _Objects:
    def __init__(self, findings: Findings, groups: Groups) -> None:
        self._findings, self._groups = findings, groups

    def serve(self, name: str, rule: Callable[[dist.ProcessGroup, Arguments], None]) -> None:
        def replacement(original: Callable[..., Any], call: Arguments) -> Any:
            group: Any = call["group"] or dist.group.WORLD
            if not self._groups.simulates(group):
                return original(**call)
            if _torch.object_device(group) == platform().device_type:
                self._groups.connect(group)
            return rule(group, call)

        _torch.intercept(name, replacement)

    def all_gather(self, group: dist.ProcessGroup, call: Arguments) -> None:
        call["object_list"][: group.size()] = self._copies(group, call["obj"], stacked=True)

    def gather(self, group: dist.ProcessGroup, call: Arguments) -> None:
        if _root(group, call, "dst") == group.rank():
            call["object_gather_list"][: group.size()] = self._copies(group, call["obj"])

    def broadcast(self, group: dist.ProcessGroup, call: Arguments) -> None:
        if (root := _root(group, call, "src")) != group.rank():
            sender = dist.get_global_rank(group, root)
            text = f"objects from rank {sender} never came; a plan with --rank {sender} has them"
            self._findings.guess("value", text)

    def scatter(self, group: dist.ProcessGroup, call: Arguments) -> None:
        if (root := _root(group, call, "src")) != group.rank():
            sender = dist.get_global_rank(group, root)
            if not call["scatter_object_input_list"]:
                reason = f"only rank {sender} knows what it sends; plan that one with --rank"
                raise self._findings.refuse("scatter_object_list", reason)
            self._findings.guess("value", f"an object from rank {sender}, taken from this rank's")
        mine = call["scatter_object_input_list"][group.rank()]
        call["scatter_object_output_list"][0] = pickle.loads(pickle.dumps(mine))

    def receive(self, group: dist.ProcessGroup, call: Arguments) -> None:
        raise self._findings.refuse("recv_object_list", "only the sender knows what it sends")

    def _copies(self, group: dist.ProcessGroup, value: object, stacked: bool = False) -> list[Any]:
        data, size = pickle.dumps(value), group.size()
        if _torch.object_device(group) == platform().device_type:
            # For a moment the GPU holds the input, the outputs, and NCCL's stacked copy of those.
            counts = (1, size, size * stacked)
            [
                torch.empty(n * len(data), dtype=torch.uint8, device=platform().device_type)
                for n in counts
            ]
        if size > 1:
            self._findings.guess("value", "objects from other ranks, taken to equal this rank's")
        return [pickle.loads(data) for _ in range(size)]


def _root(group: dist.ProcessGroup, call: Arguments, role: str) -> int:
    """The source or the destination, by its rank in the group."""
    in_group: int | None = call[f"group_{role}"]
    return dist.get_group_rank(group, call[role] or 0) if in_group is None else in_group
