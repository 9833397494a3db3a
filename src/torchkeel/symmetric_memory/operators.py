"""The all-reduce as PyTorch operators, and as a function like `torch.distributed.all_reduce`."""

import warnings
from typing import Any

import torch
import torch.distributed as dist

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.ops import Effect, registry
from torchkeel.symmetric_memory import _torch, reduction
from torchkeel.symmetric_memory.peers import Group, resolve
from torchkeel.symmetric_memory.tensors import describe

# If the group were called `group_name`, Inductor would allocate the input itself, and on CUDA.
_library = torch.library.Library("torchkeel", "FRAGMENT")
_library.define("all_reduce(Tensor input, str reduce_op, str group) -> Tensor")
_library.define("all_reduce_(Tensor(a!) input, str reduce_op, str group) -> Tensor(a!)")
_FUNCTIONAL = registry.find("torchkeel::all_reduce")
_IN_PLACE = registry.find("torchkeel::all_reduce_")


def all_reduce(tensor: torch.Tensor, op: Any = "sum", group: Group = None) -> torch.Tensor:
    """Reduce a CPU tensor over the group, in place, and return it. Autograd doesn't record it.

    `op` is a `torch.distributed.ReduceOp` or its name: sum, avg, product, min or max.
    """
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("all_reduce does nothing on a rank that isn't in the group", stacklevel=2)
        return tensor
    if not tensor.is_cpu:
        raise UsageError(
            f"this all_reduce is for the CPU; on {tensor.device}, use torch.distributed.all_reduce"
        )
    torch.ops.torchkeel.all_reduce_.default(
        tensor.detach() if tensor.requires_grad else tensor,
        op if isinstance(op, str) else _name_of(op),
        group if isinstance(group, str) else resolve(group).group_name,
    )
    return tensor


def _name_of(op: Any) -> str:
    kind = getattr(op, "op", op)  # ReduceOp(ReduceOp.SUM) wraps one
    if not isinstance(kind, dist.ReduceOp.RedOpType):
        raise TypeError(f"expected a ReduceOp or its name, not {type(op).__name__}")
    return kind.name.lower()


def into_new(input: torch.Tensor, reduce_op: str, group: str) -> torch.Tensor:
    return reduction.all_reduce(_FUNCTIONAL, input, reduce_op, group, None)


def into(input: torch.Tensor, reduce_op: str, group: str, out: torch.Tensor) -> torch.Tensor:
    if out is not input and (out.shape, out.dtype) != (input.shape, input.dtype):
        raise UsageError(f"the result is {describe(input)}, and doesn't go in {describe(out)}")
    reduction.all_reduce(_IN_PLACE, input, reduce_op, group, out)
    torch.autograd.graph.increment_version(out)
    return out


def _in_place(input: torch.Tensor, reduce_op: str, group: str) -> torch.Tensor:
    return into(input, reduce_op, group, input)


def _traced_in_place(input: torch.Tensor, reduce_op: str, group: str) -> torch.Tensor:
    """What a compiler sees. PyTorch keeps the order of effects only if they mutate nothing."""
    return input.copy_(torch.ops.torchkeel.all_reduce.default(input, reduce_op, group))


def _fake(input: torch.Tensor, reduce_op: str, group: str) -> torch.Tensor:
    return input.new_empty(input.shape)


def _remember_call(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, ctx.reduce_op, ctx.group = inputs


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    if ctx.reduce_op not in ("sum", "avg"):
        raise UnsupportedError(f"all_reduce({ctx.reduce_op}) has no gradient; detach its input")
    return torch.ops.torchkeel.all_reduce.default(gradient, ctx.reduce_op, ctx.group), None, None


_library.impl("all_reduce", into_new, "CPU")
_library.impl("all_reduce_", _in_place, "CPU")
_library.impl("all_reduce_", _traced_in_place, "CompositeImplicitAutograd")
torch.library.register_autograd(
    _FUNCTIONAL.qualname, _backward, setup_context=_remember_call, lib=_library
)
_FUNCTIONAL.fake_impl.register(_fake)
_FUNCTIONAL.effect.register(Effect.ORDERED)
_torch.keep_order_under_inductor(torch.ops.torchkeel.all_reduce.default)
_FUNCTIONAL.symm_mem_args.register(["input"])
_IN_PLACE.symm_mem_args.register(["input"])
