"""Plans of one rank of many, started in each of the ways that people start such jobs."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plans import contents, line_of, plan
from torchkeel.analysis.devices import analyse
from torchkeel.plan.ranks import choose_rank
from torchkeel.snapshots.loading import load

WEIGHTS = 4096 * 4096 * 4


@pytest.mark.slow
def test_torchrun_in_a_shell_starts_one_rank_which_waits_for_no_other(tmp_path):
    source = """
        import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        local = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local)
        dist.init_process_group("cuda:nccl,cpu:gloo", device_id=local)
        dist.TCPStore(os.environ["MASTER_ADDR"], 0, 8, True).set("ready", "1")
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        sampler = torch.utils.data.DistributedSampler(range(16), shuffle=False)
        print(sys.argv[1], local, torch.cuda.device_count(), os.environ["GROUP_RANK"], *sampler)
        linear = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
        model = torch.nn.parallel.DistributedDataParallel(linear, device_ids=[local])
        dcp.save({name: linear.weight[:1024].clone() for name in "abcdefgh"}, checkpoint_id="step0")
        written = os.stat("step0/__0_0.distcp")
        assert written.st_blocks * 512 < written.st_size / 2
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            model(torch.randn(8, 4096, device="cuda")).sum().backward()
            optimizer.step()
        """
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2:4 --nproc-per-node 4"
    result = plan(
        tmp_path,
        source,
        *("--rank", "6", "--record", "plan.pickle", "--html", "plan.html"),
        program=["--", "sh", "-c", f"{torchrun} program.py '${{local_rank}}'"],
        env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "TORCH_DIST_INIT_BARRIER": "1"},
    )
    assert (result.returncode, result.stdout) == (0, "2 2 4 1 6 14\n"), result.stderr
    [device] = result.json["devices"]
    assert (result.json["rank"], result.json["world_size"], device["device"]) == (6, 8, 2)
    assert [each["name"] for each in device["allowances"]] == ["context", "nccl"]
    assert device["nccl_groups"] == 1
    kinds = device["peak"]["kinds"]
    assert (kinds["parameters"], kinds["optimizer_state"]) == (WEIGHTS, 2 * WEIGHTS)
    assert line_of(tmp_path, "DistributedDataParallel") in [
        guess["site"]["line"] for guess in result.json["guesses"]
    ]
    assert "Fits on t4 as rank 6 of 8" in result.text
    assert set(contents(tmp_path)) == {"plan.pickle", "plan.html"}

    assert "rank 6 of 8" in (tmp_path / "plan.html").read_text()
    [recorded] = analyse(load(tmp_path / "plan.pickle"))
    assert recorded.limit_bytes - recorded.peak_reserved_bytes == device["headroom_bytes"]


def test_a_spawned_rank_that_strays_onto_the_first_card_is_told_so(tmp_path):
    source = """
        import torch, torch.distributed as dist
        def work(index, size):
            print(index, size)
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=index, world_size=size)
            dist.all_reduce(torch.empty(1 << 25, device=index))
            torch.ones(1).cuda()
        if __name__ == "__main__":
            size = torch.cuda.device_count()
            torch.multiprocessing.start_processes(work, [size], size, start_method="fork")
        """
    result = plan(tmp_path, source, "--world-size", "4", "--rank", "3")
    assert (result.returncode, result.stdout, result.codes) == (4, "3 4\n", ["foreign_card"])
    assert result.json["devices"][0]["peak_allocated_bytes"] == 128 << 20
    assert "2.00 MiB on cuda:0" in result.text


def test_a_script_that_needs_a_launcher_is_told_the_option(tmp_path):
    result = plan(tmp_path, "import os; os.environ['LOCAL_RANK']")
    assert (result.returncode, result.json["world_size"]) == (1, None)
    assert "add --world-size N" in result.text


@given(st.integers(1, 4096), st.integers(0), st.none() | st.integers(1, 100))
def test_the_nodes_are_alike_and_add_up_to_the_world(size, number, per_node):
    environment = choose_rank(number % size, size, per_node).environment()
    names = "GROUP_WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"
    nodes, node, cards, card = (int(environment[name]) for name in names)
    assert (nodes * cards, node * cards + card) == (size, number % size)
    assert card < cards <= (per_node or 8)
