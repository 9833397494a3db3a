"""The clock, as a planned program and its verdict see it."""

import json

import pytest

from measured_jobs import measure
from plans import plan

TIMED = """
        from measuring import *

        def seconds(function, kind=torch.cuda.Event, **options):
            start, end = (kind(enable_timing=True, **options) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            function()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        def halves(*shape):
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
"""
TRAINING = """
    import torch
    model = torch.nn.Sequential(*[torch.nn.Linear({0}, {0}) for _ in range(8)]).cuda().bfloat16()
    {1}
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.ones({2}, {0}, device="cuda", dtype=torch.bfloat16)
    for step in range(100):
        model(x).sum().backward()
        optimizer.step()
    """


def test_events_follow_the_data_sheet_the_host_streams_and_graphs(tmp_path):
    source = """
        big, tiny, side = halves(8192, 8192), halves(8), torch.cuda.Stream()
        single = big.float()
        pinned = torch.empty(8192, 8192, dtype=torch.bfloat16, pin_memory=True)

        def many():
            for _ in range(1000):
                tiny.add_(1)

        def overlapped():
            with torch.cuda.stream(side):
                big.copy_(pinned, non_blocking=True)
            big @ big
            torch.cuda.current_stream().wait_stream(side)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            many()
        report(
            product=seconds(lambda: big @ big),
            generic=seconds(lambda: big @ big, torch.Event, device="cuda"),
            single=seconds(lambda: single @ single),
            add=seconds(lambda: big + big),
            copy=seconds(lambda: big.copy_(pinned, non_blocking=True)),
            overlapped=seconds(overlapped),
            many=seconds(many),
            replay=seconds(graph.replay),
        )
        torch.backends.cuda.matmul.allow_tf32 = True
        report(tf32=seconds(lambda: single @ single))

        @torch.library.custom_op("mine::square", mutates_args=())
        def square(x: torch.Tensor) -> torch.Tensor:
            return x @ x

        from torchkeel import ops
        entry = ops.registry.find(square)
        entry.fake_impl.register(torch.empty_like)
        entry.cost.register(lambda x: [ops.product_cost(*x.shape, len(x), x.dtype)] * 2)
        report(custom=seconds(lambda: square(big)))
        """
    took = measure(tmp_path, TIMED + source, device="a100-80gb").figures
    flops, nbytes = 2 * 8192**3, 2 * 8192**2
    assert 0.6 < flops / 312e12 / took["product"] < 1
    assert 0.6 < flops / 156e12 / took["tf32"] < 1
    assert 0.7 < flops / 19.5e12 / took["single"] < 1
    assert 0.6 < 3 * nbytes / 2039e9 / took["add"] < 1
    assert 0.6 < nbytes / 32e9 / took["copy"] < 1
    assert took["generic"] == pytest.approx(took["product"])
    assert took["custom"] == pytest.approx(2 * took["product"], rel=0.02)
    assert took["overlapped"] == pytest.approx(max(took["copy"], took["product"]), rel=0.05)
    assert 2 * took["replay"] < took["many"] < 0.03


def test_a_step_has_a_time_a_split_a_cost_and_a_trace(tmp_path):
    options = ("--price", "h100=3.60", "--trace", "trace.json")
    result = plan(tmp_path, TRAINING.format(4096, "", 16384), *options, device="h100")
    [device] = result.json["devices"]
    time, seconds = device["time"], device["step_seconds"]
    assert time["low_seconds"] < seconds < time["high_seconds"]
    assert sum(time["split_seconds"].values()) == pytest.approx(seconds)
    assert time["split_seconds"]["products"] > 0.8 * seconds
    assert time["forward_flops"] == 8 * 2 * 16384 * 4096**2
    assert result.json["cost"] == pytest.approx(seconds / 1000)
    assert "Work on the CPU is not included" in result.text

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    steps = result.json["steps"]
    assert sum(event["name"] in ("mm", "addmm") for event in kernels) == steps * (3 * 8 - 1)
    assert sum(event["dur"] for event in kernels) == pytest.approx(steps * 1e6 * seconds, rel=0.05)


def test_a_job_that_waits_for_the_host_is_rough(tmp_path):
    result = plan(tmp_path, TRAINING.format(64, "", 64), device="h100")
    assert result.json["devices"][0]["time"]["rough_because"] == ["host_bound"]
    assert "This time is rough" in result.text


def test_communication_hides_behind_a_long_backward_pass(tmp_path):
    ddp = "torch.distributed.init_process_group('nccl'); model = torch.nn.parallel."
    ddp += "DistributedDataParallel(model)"

    def exposed(batch):
        source = TRAINING.format(4096, ddp, batch)
        result = plan(tmp_path, source, "--world-size", "8", device="a100-80gb")
        return result.json["devices"][0]["time"]["split_seconds"]["communication"]

    assert 0 < exposed(32768) < exposed(64) / 3


def test_a_profile_without_rates_is_told_what_to_add(tmp_path):
    profiles = tmp_path.with_name(f"{tmp_path.name}.toml")
    profiles.write_text(
        'format_version = 1\n[devices.mine]\narchitecture = "sm_80"\ntotal_memory = "8 GiB"\n'
    )
    source = TRAINING.format(64, "", 64)
    result = plan(tmp_path, source, device="mine", env={"TORCHKEEL_DEVICES": str(profiles)})
    assert (result.json["verdict"], result.json["devices"][0]["step_seconds"]) == ("fits", None)
    assert "profile: multi_processor_count, tflops, memory_gb_per_second" in result.text
