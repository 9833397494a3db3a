"""What collectives deliver to one rank among twins, and what they take and hold on the GPU."""

import pytest
import torch
import torch.distributed as dist

from torchkeel import UnsupportedError
from torchkeel.virtual_gpu.events import Collective, Record, StreamWait

MIB = 1 << 20


def numbers(*values, device="cuda"):
    return torch.tensor(values, device=device)


def blank(mib):
    return torch.randn(mib * MIB // 4, device="cuda")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_results_are_those_of_twins_and_are_marked_as_invented(join, gpu, device):
    join(rank=1, world_size=4, backend="cuda:nccl,cpu:gloo")

    def after(collective, size, *args, **kwargs):
        output = torch.full((size,), 3, device=device)
        collective(output, *args, **kwargs)
        assert gpu.holds_invented_values(output), collective
        return output.tolist()

    pair, eight = numbers(5, 7, device=device), torch.arange(8, device=device)
    for name, result in {"SUM": 12, "PRODUCT": 81, "MAX": 3, "AVG": 3, "BXOR": 0}.items():
        assert after(dist.all_reduce, 1, getattr(dist.ReduceOp, name)) == [result]
    assert after(dist.reduce, 1, dst=1) == [12]
    assert after(dist.broadcast, 1, src=0) == [3]
    assert after(dist.all_gather_into_tensor, 8, pair) == [5, 7] * 4
    assert after(lambda out: dist.all_gather(list(out.chunk(4)), pair), 8) == [5, 7] * 4
    assert after(lambda out: dist.gather(pair, list(out.chunk(4)), dst=1), 8) == [5, 7] * 4
    assert after(dist.reduce_scatter_tensor, 2, eight) == [8, 12]
    assert after(dist.reduce_scatter, 2, list(eight.chunk(4))) == [8, 12]
    assert after(dist.all_to_all_single, 8, eight) == [2, 3] * 4
    assert after(dist.all_to_all_single, 12, eight, [3] * 4, [1, 3, 4, 0]) == [1, 2, 3] * 4
    assert after(lambda out: dist.all_to_all([*out.chunk(4)], [*eight.chunk(4)]), 8) == [2, 3] * 4
    after(dist.recv, 2, src=0)
    after(dist.scatter, 2, src=0)
    assert not gpu.holds_invented_values(pair)
    assert not gpu.holds_invented_values(eight)
    assert {guess.line.filename for guess in gpu.guesses} == {__file__}


def test_a_sender_and_a_lone_rank_invent_nothing(join, gpu):
    join(rank=1, world_size=4)
    mine, share, alone = numbers(5, 7), numbers(0), dist.new_group([1])
    dist.broadcast(mine, src=1)
    dist.reduce(mine, dst=0)
    dist.all_reduce(mine, group=alone)
    dist.scatter(share, list(torch.arange(4, device="cuda").chunk(4)), src=1)
    for request in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine, 2)]):
        request.wait()
    dist.barrier(device_ids=[0])
    assert (mine.tolist(), share.item(), gpu.guesses) == ([5, 7], 1, [])


def test_shapes_that_nccl_would_refuse_are_refused(join):
    join(world_size=4)
    with pytest.raises(ValueError, match="world_size times"):
        dist.all_gather_into_tensor(blank(8), blank(1))
    with pytest.raises(ValueError, match="each of 4 ranks"):
        dist.all_gather([blank(1)], blank(1))
    with pytest.raises(RuntimeError, match="don't split"):
        dist.all_to_all_single(numbers(1, 2, 3), numbers(1, 2, 3))
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))


def test_only_lists_are_copied(join, peak):
    join(world_size=4)
    part, whole = blank(2), blank(8)
    assert peak(dist.all_gather_into_tensor, whole, part) == 0
    assert peak(dist.reduce_scatter_tensor, part, whole) == 0
    assert peak(dist.all_gather, list(whole.chunk(4)), part) == 8 * MIB
    assert peak(dist.reduce_scatter, part, list(whole.chunk(4))) == 8 * MIB


def test_a_handle_holds_its_input_until_wait_and_its_output_until_it_dies(join, in_use):
    join(world_size=4)
    before = in_use()
    handle = dist.reduce_scatter_tensor(blank(2), blank(8), async_op=True)
    assert in_use() - before == 10 * MIB
    handle.wait()
    assert in_use() - before == 2 * MIB
    assert handle.is_completed()
    assert handle.get_future().wait()[0].nbytes == 2 * MIB
    del handle
    assert in_use() == before


def test_objects(join, gpu):
    join(rank=1, world_size=3)
    everyone, gathered, sent, share = [None] * 3, [None] * 3, ["mine"], [None]
    dist.all_gather_object(everyone, {"n": 1})
    dist.gather_object("x", gathered, dst=1)
    dist.broadcast_object_list(sent, src=0)
    dist.scatter_object_list(share, ["a", "b", "c"], src=1)
    assert (everyone, gathered, sent, share) == ([{"n": 1}] * 3, ["x"] * 3, ["mine"], ["b"])
    assert everyone[0] is not everyone[2]
    assert len(gpu.guesses) == 3
    with pytest.raises(UnsupportedError, match="only rank 0 knows"):
        dist.scatter_object_list(share, None, src=0)
    with pytest.raises(UnsupportedError, match="only the sender"):
        dist.recv_object_list(share, src=0)


def test_groups_answer_to_their_names_and_only_those_used_on_the_gpu_count(join, groups):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    join(rank=5, world_size=8, pg_options=options, init_method="tcp://127.0.0.1:1")
    pair, _ = dist.new_subgroups(2)
    gloo, unused = dist.new_group(backend="gloo"), dist.new_group()
    assert dist.new_group([0, 1]) == dist.GroupMember.NON_GROUP_MEMBER
    assert [dist.get_backend(each) for each in (None, gloo, unused)] == ["nccl", "gloo", "nccl"]
    assert (pair.name(), pair.rank(), groups.joined_as) == ("nccl", 1, (5, 8))
    assert dist.is_nccl_available()
    assert torch.cuda.nccl.version() > (2, 10)
    dist.monitored_barrier(gloo)
    for group in (None, pair, pair, gloo):
        dist.all_reduce(numbers(1), group=group)
    assert groups.most_communicators == 2


def test_a_group_on_gloo_alone_stays_real(join, groups, gpu):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(total := torch.ones(2))
    assert not groups.simulates(None)
    assert total.tolist() == [1, 1]


def test_collectives_are_events_on_the_streams_that_nccl_would_use(join, gpu):
    join(rank=1, world_size=4)
    pair, part = dist.new_group([1, 3]), blank(1)
    whole, seen = blank(4), []
    gpu.events.flush()
    with gpu.events.watching(seen.append):
        dist.all_gather_into_tensor(whole, part)
        dist.all_reduce(part, group=pair, async_op=True).wait()
        torch.ops._c10d_functional.wait_tensor(
            torch.ops._c10d_functional.all_reduce(part, "sum", pair.group_name)
        )
        gpu.events.flush()
    gather, *rest = [event for event in seen if isinstance(event, Collective | Record | StreamWait)]
    assert (gather.name, gather.nbytes, gather.ranks) == ("allgather_base", 4 * MIB, (0, 1, 2, 3))
    assert (gather.stream, gather.is_async) == (0, False)
    for ready, start, reduce, end, wait in (rest[:5], rest[5:]):
        assert (reduce.name, reduce.nbytes, reduce.ranks) == ("allreduce", MIB, (1, 3))
        assert reduce.is_async
        assert ready.stream == wait.stream == 0 != start.stream == reduce.stream == end.stream
        assert (start.marker, wait.marker) == (ready.marker, end.marker)


def test_a_cuda_graph_repeats_a_collective_at_each_replay(join):
    join(rank=0, world_size=4)
    total, graph = numbers(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(total, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert total.item() == 3 * 4 * 4
