"""`run` with torchrun, over gloo on loopback."""

import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from memory import MiB
from processes import torchkeel
from torchkeel.snapshots.loading import load

OUTPUTS = ["--json", "out.json", "--record", "out.pickle", "--html", "out.html"]
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return [*TORCHRUN, "--master-port", probe.getsockname()[1]]


def column(path, key):
    return [device[key] for device in json.loads(Path(path).read_text())["devices"]]


def page_labels(path):
    data = re.search(r'type="application/json">(.*?)</script>', Path(path).read_text())[1]
    return [device["label"] for device in json.loads(data)["devices"]]


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_nodes_that_share_a_folder(torchrun):
    Path("out.json").write_text("from yesterday")

    def agent(node, ranks):
        layout = ["--nnodes", 2, "--node-rank", node, "--nproc-per-node", ranks]
        budget = ["--max-memory", "1GiB", "--divide-among-ranks"]
        script = Path(__file__).parents[1] / "fixtures" / "train_ranks.py"
        return torchkeel("run", *budget, *OUTPUTS, *torchrun, *layout, script, env=LOOPBACK)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(agent, [0, 1], [1, 2])
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr

    snapshots = ["out.pickle", "out.rank1.pickle", "out.rank2.pickle"]
    reports = ["out.json", "out.html", "out.node1.json", "out.node1.html"]
    assert set(os.listdir()) == {*snapshots, *reports}
    assert [load(name).recording.rank for name in snapshots] == [0, 1, 2]
    assert column("out.json", "limit_bytes") == [1024 * MiB]
    assert column("out.node1.json", "limit_bytes") == [512 * MiB] * 2
    assert column("out.node1.json", "node") == [1, 1]
    assert [peak // MiB for peak in column("out.node1.json", "peak_allocated_bytes")] == [32, 48]
    assert page_labels("out.node1.html") == ["rank 1, cpu", "rank 2, cpu"]
    assert "torchkeel: rank 2: peak allocated 48." in second.stderr
    assert "torchkeel: sum of 2 ranks: allocated 8" in second.stderr


def test_a_rank_runs_out_of_memory_and_after_the_restart_is_killed(torchrun):
    Path("job.py").write_text("""if True:
        import os, signal, time, torch
        attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
        kept = torch.empty(2**21)
        if rank == 0:
            open(f"ready{attempt}", "w").close()
            time.sleep(200)
        while not os.path.exists(f"ready{attempt}"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL) if attempt else torch.empty(2**24)
    """)
    budget = ["--max-memory", "100MiB", "--divide-among-ranks"]
    layout = ["--nproc-per-node", 2, "--max-restarts", 1]
    result = torchkeel("run", *budget, *OUTPUTS, *torchrun, *layout, "job.py", env=LOOPBACK)
    assert result.returncode == 1
    assert "MiB is allowed (1/2 of the local ranks' 100 MiB: set by" in result.stderr
    assert re.search(r"rank 1: +no result \(killed", result.stderr)
    assert re.search(r"rank 1, attempt 0: .* 1 out-of-memory error\n", result.stderr)

    assert column("out.json", "rank") == [0, 0, 1]
    assert column("out.json", "attempt") == [1, 0, 0]
    assert column("out.json", "num_ooms") == [0, 0, 1]
    (lost,) = json.loads(Path("out.json").read_text())["lost_ranks"]
    assert (lost["rank"], lost["attempt"]) == (1, 1)
    assert "oom" in [event.action for event in load("out.rank1.attempt0.pickle").traces[0]]
    assert (
        load("out.pickle").recording.rank == load("out.rank0.attempt0.pickle").recording.rank == 0
    )
    assert page_labels("out.html")[1:] == ["rank 0, cpu, attempt 0", "rank 1, cpu, attempt 0"]


def test_a_collective_just_before_the_exit_does_not_abort():
    """Without `run` this aborts: gloo's worker is kept waiting for the GIL until Python ends."""
    program = """if True:
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        sys.setswitchinterval(100)
        dist.all_reduce(torch.ones(10), async_op=True)
        sum(range(3_000_000))
    """
    result = torchkeel("run", "--quiet", "-c", program, env=LOOPBACK)
    assert result.returncode == 0, result.stderr
