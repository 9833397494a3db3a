"""An operator's entry in the registry decides which of its arguments are staged."""

import pytest
import torch
import torch.distributed as dist

import torchkeel
from symmetric.ranks import on_ranks
from torchkeel import ops
from torchkeel import symmetric_memory as symm
from torchkeel.symmetric_memory import links


@on_ranks(2)
def test_the_all_reduce_is_staged_by_its_registration(rank, size):
    entry = ops.registry.find("torchkeel::all_reduce")
    assert (entry.effect.effect, entry.symm_mem_args.get()) == (ops.Effect.ORDERED, ("input",))
    assert torch.ops.torchkeel.all_reduce(torch.ones(1), "sum", "0").item() == 2

    entry.symm_mem_args.register(["input"]).destroy()
    with pytest.raises(torchkeel.UsageError, match="isn't in symmetric memory"):
        torch.ops.torchkeel.all_reduce(torch.ones(1), "sum", "0")
    assert torch.ops.torchkeel.all_reduce(symm.empty(1).fill_(1), "sum", "0").item() == 2


@on_ranks(3)
def test_a_users_operator(rank, size):
    seen = []

    @torch.library.custom_op("test::shift", mutates_args=["target"])
    @symm.staged("test::shift")
    def shift(
        source: torch.Tensor, target: torch.Tensor, gain: torch.Tensor, group: str = "0"
    ) -> None:
        seen[:] = [source.data_ptr(), symm.is_symm_mem_tensor(gain)]
        sources, targets = symm.rendezvous(source, group), symm.rendezvous(target, group)
        theirs = sources.get_buffer((rank - 1) % size, source.shape, source.dtype)
        targets.get_buffer((rank + 1) % size, target.shape, target.dtype).add_(theirs * gain)
        if not gain:
            raise ValueError("no gain")

    gain = torch.tensor(10)
    with pytest.raises(torchkeel.UsageError, match="isn't in symmetric memory"):
        shift(torch.ones(2), torch.ones(2), gain, dist.new_group().group_name)

    ops.registry.find(shift).symm_mem_args.register(["source", "target"])
    for length in (3, 5000, 0, 7):  # the workspaces grow, and are then reused
        source, target = torch.full((length,), float(rank)), torch.ones(length, 2)
        shift(source, target=target[:, 0], gain=gain)
        assert target.tolist() == [[1 + 10 * ((rank - 2) % size), 1]] * length
        assert not seen[1]

    source = symm.empty(7).fill_(1)
    shift(source, torch.ones(7), gain)
    assert seen[0] == source.data_ptr()

    with pytest.raises(
        symm.MismatchError, match=r"rank 2 called test::shift\(source=float32\[9000"
    ):
        shift(torch.ones(9000 if rank == 2 else 7), torch.ones(7), gain)
    with pytest.raises(Exception, match="no gain") as caught:
        shift(source, torch.ones(7), gain * rank)
    assert caught.type is (symm.GroupError if rank else ValueError)


@on_ranks(2)
def test_a_kernel_that_returns_its_argument(rank, size):
    library = torch.library.Library("test", "FRAGMENT")
    library.define("double_(Tensor(a!) x, str group_name) -> Tensor(a!)")
    library.define("lonely(Tensor x) -> Tensor")
    ops.registry.find("test::double_").symm_mem_args.register(["x"])
    double_ = symm.staged(torch.ops.test.double_)(lambda x, group_name: x.mul_(2))
    tensor = torch.ones(1)
    assert double_(tensor, "0") is tensor
    assert tensor.item() == 2

    links.host_identity = lambda: f"host-{rank}"
    apart = dist.new_group().group_name
    assert symm.staged("test::double_")(lambda x, group_name: x.data_ptr())(tensor, apart) == (
        tensor.data_ptr()
    )
    with pytest.raises(torchkeel.UsageError, match="needs an argument `str group`"):
        symm.staged("test::lonely")(torch.clone)(tensor)
