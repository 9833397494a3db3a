"""The kernels of the `c10d` operators, through which every collective of every group passes.

Memory follows torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp. A collective works in place, except
that one on a list of equal tensors goes through a stacked copy. Its handle holds its results for as
long as it lives. An asynchronous one also holds its inputs, until `wait`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchkeel.virtual_gpu import _torch as _dispatch
from torchkeel.virtual_gpu.distributed import _torch
from torchkeel.virtual_gpu.distributed.communicators import Communicators
from torchkeel.virtual_gpu.distributed.groups import Groups
from torchkeel.virtual_gpu.distributed.twins import Exchange
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels.registration import guarded, library_for
from torchkeel.virtual_gpu.seam import is_on_card, platform
from torchkeel.virtual_gpu.tensors import tensors_in

Tensor = torch.Tensor
Arguments = dict[str, Any]


def install(gpu: VirtualGpu, groups: Groups) -> None:
    library, communicators = library_for("c10d"), Communicators(gpu)
    for name in _RULES:
        for key in ("CPU",) if name == "monitored_barrier_" else ("CPU", platform().dispatch_key):
            kernel = _kernel(name, key, gpu, groups, communicators)
            library.impl(name, guarded(kernel), key, with_keyset=True, allow_override=True)
    communicators.install()


def _kernel(
    name: str, key: str, gpu: VirtualGpu, groups: Groups, communicators: Communicators
) -> Callable[..., Any]:
    # Its kernel for any device only finds the group's back end, and a wheel may lack the card's.
    has_own = _dispatch.has_kernel(f"c10d::{name}", key)
    real = torch.library.get_kernel(f"c10d::{name}", key if has_own else "CPU")
    schema = _dispatch.schema_of(_dispatch.find_overload(f"c10d::{name}"))
    defaults = {each.name: each.default_value for each in schema.arguments}

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = defaults | dict(zip(defaults, args, strict=False))
        group = _torch.unbox_group(arguments["process_group"])
        if not groups.simulates(group):
            return real.call_boxed(keys, *args)
        assert gpu.values
        _torch.backend_of(group, key.lower())  # a group on NCCL alone refuses host tensors
        if key != "CPU":
            groups.connect(group)
        elif group.size() > 1 and _receives(name, arguments, group.rank()):
            # What a program reads from the GPU is noted when it does. On the host, we can't tell.
            gpu.findings.guess("value", "values from other ranks, taken to equal this rank's")
        exchange, end = Exchange(group.rank(), group.size()), None
        with _dispatch.without_dispatch_modes(), torch.no_grad():
            results = _RULES[name](exchange, arguments)
            if key != "CPU":
                end = communicators.run(name, group, exchange, arguments)
            else:
                exchange.delivery(gpu.values)(exchange.reads, exchange.writes)
        inputs = tensors_in(args) if arguments.get("async_op") else ()
        work = communicators.work(tensors_in(results), inputs, end)
        return (None, work, (args[0], work))[len(schema.returns)]

    return kernel


def _receives(name: str, arguments: Arguments, rank: int) -> bool:
    if name in ("broadcast_", "scatter_"):
        return bool(arguments["root_rank"] != rank)
    if name in ("reduce_", "gather_"):
        return bool(arguments["root_rank"] == rank)
    return name not in ("send", "barrier", "monitored_barrier_")


def _stacked(tensors: list[Tensor]) -> Tensor | None:
    """Tensors of different sizes are sent one by one instead, with no copy."""
    first = tensors[0]
    if is_on_card(first) and all(each.shape == first.shape for each in tensors):
        return first.new_empty((len(tensors), *first.shape))
    return None


def _check_split(whole: Tensor, part: Tensor, ranks: Exchange, names: tuple[str, str]) -> None:
    if whole.dtype != part.dtype:
        raise TypeError(f"{names[0]} tensor must have the same type as {names[1]} tensor")
    if whole.numel() != part.numel() * ranks.size:
        raise ValueError(
            f"{names[0]} tensor size must be equal to world_size times {names[1]} tensor size"
        )


def _check_list(tensors: list[Tensor], ranks: Exchange) -> list[Tensor]:
    if len(tensors) != ranks.size:
        raise ValueError(f"expected one tensor for each of {ranks.size} ranks, not {len(tensors)}")
    return tensors


def _all_reduce(ranks: Exchange, call: Arguments) -> Any:
    if call.get("root_rank", ranks.rank) == ranks.rank:
        for tensor in call["tensors"]:
            ranks.reduce(tensor, tensor, _torch.reduction_name(call["reduce_op"]))
    return call["tensors"]


def _broadcast(ranks: Exchange, call: Arguments) -> Any:
    if call["root_rank"] != ranks.rank:
        for tensor in call["tensors"]:
            ranks.keep(tensor)
    return call["tensors"]


def _gather(ranks: Exchange, call: Arguments) -> Any:
    for outputs, source in zip(call["output_tensors"], call["input_tensors"], strict=False):
        if outputs:  # only at the root
            for output in _check_list(outputs, ranks):
                ranks.copy(output, source)
    return call["output_tensors"]


def _all_gather(ranks: Exchange, call: Arguments) -> Any:
    outputs = _gather(ranks, call)
    stacked = _stacked(outputs[0])
    if stacked is None:
        return outputs
    ranks.copy(stacked, call["input_tensors"][0])
    return stacked


def _all_gather_lists(ranks: Exchange, call: Arguments) -> Any:
    for outputs in call["output_lists"]:
        for output, source in zip(outputs, call["input_list"], strict=True):
            ranks.copy(output, source)
    return call["output_lists"]


def _pairs(call: Arguments) -> list[tuple[Tensor, Tensor]]:
    """The outputs and inputs of a collective on whole tensors, coalesced or not."""
    if "outputs" in call:
        return list(zip(call["outputs"], call["inputs"], strict=True))
    return [(call["output_tensor"], call["input_tensor"])]


def _all_gather_into_tensor(ranks: Exchange, call: Arguments) -> Any:
    for output, source in _pairs(call):
        _check_split(output, source, ranks, ("output", "input"))
        ranks.copy(output, source)
    return [output for output, _ in _pairs(call)]


def _reduce_scatter_tensor(ranks: Exchange, call: Arguments) -> Any:
    for output, source in _pairs(call):
        _check_split(source, output, ranks, ("input", "output"))
        ranks.reduce(output, ranks.share_of(source), _torch.reduction_name(call["reduce_op"]))
    return [output for output, _ in _pairs(call)]


def _reduce_scatter(ranks: Exchange, call: Arguments) -> Any:
    for output, sources in zip(call["output_tensors"], call["input_tensors"], strict=True):
        stacked = _stacked(_check_list(sources, ranks))
        ranks.reduce(output, sources[ranks.rank], _torch.reduction_name(call["reduce_op"]))
        if stacked is not None:
            sources[:] = [stacked]  # which is then the input that is held
    return call["output_tensors"]


def _scatter(ranks: Exchange, call: Arguments) -> Any:
    [output] = call["output_tensors"]
    if call["root_rank"] == ranks.rank:
        output.data.copy_(_check_list(call["input_tensors"][0], ranks)[ranks.rank])
    else:
        ranks.receive(output)
    return output


def _all_to_all(ranks: Exchange, call: Arguments) -> Any:
    for output in _check_list(call["output_tensors"], ranks):
        ranks.copy(output, _check_list(call["input_tensors"], ranks)[ranks.rank])
    return call["output_tensors"]


def _all_to_all_single(ranks: Exchange, call: Arguments) -> Any:
    for side in ("input", "output"):
        rows, splits = len(call[side]), call[f"{side}_split_sizes"]
        if (len(splits), sum(splits)) != (ranks.size, rows) if splits else rows % ranks.size:
            raise RuntimeError(f"the {side}'s {rows} rows don't split among {ranks.size} ranks")
    ranks.copy(call["output"], ranks.share_of(call["input"], call["input_split_sizes"]))
    return call["output"]


def _receive(ranks: Exchange, call: Arguments) -> Any:
    for tensor in call["tensors"]:
        ranks.receive(tensor)
    return call["tensors"]


_RULES: dict[str, Callable[[Exchange, Arguments], Any]] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), _all_reduce),
    "broadcast_": _broadcast,
    "gather_": _gather,
    "allgather_": _all_gather,
    "allgather_coalesced_": _all_gather_lists,
    "_allgather_base_": _all_gather_into_tensor,
    "allgather_into_tensor_coalesced_": _all_gather_into_tensor,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_tensor,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_tensor,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "send": lambda ranks, call: call["tensors"],
    **dict.fromkeys(("recv_", "recv_any_source_"), _receive),
    **dict.fromkeys(("barrier", "monitored_barrier_"), lambda ranks, call: []),
}
