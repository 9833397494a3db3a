"""Plans of real PyTorch programs. Each costs a fresh Python with torch, so each checks much."""

import sys
import textwrap
from importlib.util import find_spec

import pytest

from plans import contents, line_of, plan
from torchkeel.analysis.devices import analyse
from torchkeel.snapshots.loading import load

MIB = 1 << 20
WEIGHTS = 2048 * 2048 * 4

TRAINING = """
import torch
model = torch.nn.Linear(2048, 2048, bias=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())

def step(batch=64):
    optimizer.zero_grad()
    output = model(torch.randn(batch, 2048, device="cuda"))
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    return output, loss
"""


def training(rest):
    return TRAINING + textwrap.dedent(rest)


def test_a_loop_is_stopped_where_no_handler_can_run(tmp_path):
    source = training("""
        import atexit
        for _ in range(18):
            torch.zeros(2, device="cuda")
        atexit.register(print, "atexit")
        model = torch.compile(model)
        torch.cuda.memory._record_memory_history(None)
        loader = torch.utils.data.DataLoader(range(1000), num_workers=1, pin_memory=True)
        try:
            for number in loader:
                print(int(number), torch.cuda.max_memory_allocated())
                step()[1].item()
        except BaseException:
            print("except")
        finally:
            torch.save(model.state_dict(), "last.pt")
        """)
    result = plan(tmp_path, source, "--steps=5", "--record", "plan.pickle", "--html", "plan.html")
    printed = dict(line.split() for line in result.stdout.splitlines())
    [device] = result.json["devices"]
    assert (result.returncode, result.json["verdict"], result.json["steps"]) == (0, "fits", 5)
    assert list(printed) == ["0", "1", "2", "3", "4"]
    assert set(contents(tmp_path)) == {"plan.pickle", "plan.html"}

    assert device["peak_allocated_bytes"] == int(printed["4"])
    kinds = device["peak"]["kinds"]
    assert (kinds["parameters"], kinds["optimizer_state"]) == (WEIGHTS, 2 * WEIGHTS)
    assert device["peak"]["holders"][0]["site"]["line"] == line_of(tmp_path, "optimizer.step")
    [guess] = [guess for guess in result.json["guesses"] if guess["kind"] == "value"]
    assert (guess["site"]["line"], guess["count"]) == (line_of(tmp_path, ".item()"), 4)
    eager = f"program.py:{line_of(tmp_path, 'compile')} in <module> ran eagerly"
    assert (eager in result.text) == (find_spec("triton") is None)

    [recorded] = analyse(load(tmp_path / "plan.pickle"))
    assert len(recorded.step_ends) == 5
    assert recorded.peak_allocated_bytes == device["peak_allocated_bytes"]
    assert recorded.peak_reserved_bytes == device["peak_reserved_bytes"]


@pytest.mark.slow
def test_an_overflow_in_a_child_is_found_though_the_shell_hides_its_status(tmp_path):
    source = training("step(batch=1 << 20)")
    result = plan(
        tmp_path, source, program=["--", "sh", "-c", f"{sys.executable} program.py | cat"]
    )
    assert (result.returncode, result.codes) == (3, ["out_of_memory"])
    assert result.json["reasons"][0]["site"]["line"] == line_of(tmp_path, "output = ")
    assert "torch.OutOfMemoryError: CUDA out of memory" in result.stderr
    assert "The smallest cards with room are" in result.text


def test_keep_going_tells_the_need_under_the_settings_asked_for(tmp_path):
    source = training("""
        print(torch.cuda.memory_snapshot()[0]["is_expandable"])
        while True:
            step(batch=1 << 20)
        """)
    options = ["--keep-going", "--steps=2", "--conf", "expandable_segments:True"]
    result = plan(tmp_path, source, *options)
    assert (result.returncode, result.json["steps"], result.stdout) == (3, 2, "True\n")
    assert result.json["devices"][0]["peak_allocated_bytes"] > 32 << 30
    assert "h200" in result.json["cards_that_would_do"]
    assert "l4" not in result.json["cards_that_would_do"]


def test_a_program_that_halves_its_batch_recovers(tmp_path):
    source = training("""
        batch = 1 << 21
        while True:
            try:
                step(batch)
            except torch.OutOfMemoryError:
                batch //= 2
                optimizer = torch.optim.AdamW(model.parameters())
        """)
    result = plan(tmp_path, source)
    assert result.returncode == 0
    assert "with a batch of shape [262144, 2048], after recovering" in result.text


def test_a_program_that_skips_every_batch_does_not(tmp_path):
    source = training("""
        step()
        while True:
            try:
                step(batch=1 << 20)
            except torch.OutOfMemoryError:
                continue
        """)
    result = plan(tmp_path, source)
    assert (result.returncode, result.json["ended"]["by"]) == (3, "out_of_memory")


def test_a_leak_an_idle_optimizer_and_an_unsupported_call_are_each_named(tmp_path):
    source = training("""
        class Wrapped(torch.optim.AdamW):
            def step(self):
                print("step")
                super().step()

        optimizer = Wrapped(model.parameters())
        critic = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        try:
            torch.distributed.init_process_group("nccl")
        except Exception:
            pass
        outputs = [step() for _ in range(100)]
        """)
    result = plan(tmp_path, source, "--steps", 5)
    assert (result.returncode, result.stdout) == (4, "step\n" * 5)
    assert {reason["code"]: reason["site"]["line"] for reason in result.json["reasons"]} == {
        "growth": line_of(tmp_path, "output = "),
        "optimizer_never_stepped": line_of(tmp_path, "critic"),
        "unsupported": line_of(tmp_path, "nccl"),
    }


@pytest.mark.parametrize(("options", "code"), [((), "out_of_memory"), (("--steps", 5), "growth")])
def test_ever_longer_batches_run_out_of_memory_or_are_seen_to_grow(tmp_path, options, code):
    # The last batch and its output take 7.5 GiB each.
    result = plan(tmp_path, training("for n in range(1, 99): step(batch=n * 10_000)"), *options)
    assert result.codes == [code]


def test_forked_and_terminated_workers_report_and_a_crash_is_survived(tmp_path):
    result = plan(
        tmp_path,
        """
        import ctypes, multiprocessing, torch
        def work(mib):
            torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=work, args=[100])
        child.start()
        child.join()
        with fork.Pool(1) as pool:
            pool.map(work, [200])
        ctypes.string_at(0)
        """,
    )
    assert (result.returncode, result.json["ended"]["exit_status"]) == (1, -11)
    peaks = [device["peak_allocated_bytes"] for device in result.json["devices"]]
    assert peaks == [200 * MIB, 100 * MIB]


def test_a_long_run_outlasts_its_history_and_keeps_the_data_that_it_saves(tmp_path):
    result = plan(
        tmp_path,
        """
        import time, torch
        from torchkeel import virtual_gpu
        from torchkeel.plan.inside import collector
        collector.MAX_EVENTS = 10
        small = [torch.ones(1, device="cuda") for _ in range(20)]
        while sum(virtual_gpu.active().memory.trace_lengths()):
            time.sleep(0.01)
        torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        torch.save(torch.arange(10), "tokens.pt")
        torch.save(small, "small.pt")
        """,
        "--allow-writes=tokens.pt",
        "--allow-writes=small.pt",
    )
    [device] = result.json["devices"]
    assert (result.returncode, device["history"]) == (0, "partial")
    assert device["peak_allocated_bytes"] > 100 * MIB > device["peak"]["allocated_bytes"]
    assert set(contents(tmp_path)) == {"tokens.pt"}
