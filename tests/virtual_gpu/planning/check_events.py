import pytest
import torch

from torchkeel.base.errors import UnsupportedError
from torchkeel.ops.entries import traits_of
from torchkeel.virtual_gpu import events


def describe(event):
    if isinstance(event, events.Copy):
        return event.direction + " pinned" * event.pinned
    if isinstance(event, events.OperatorCall):
        return event.call.operator.family
    return getattr(event, "waits_for", type(event).__name__)


@pytest.fixture
def log(gpu):
    """Calls a function, and returns what the card ran, with the streams."""

    def run(function):
        gpu.events.flush()
        seen = []

        def note(event):
            seen.append((describe(event), event.stream))

        with gpu.events.watching(note, as_run=True):
            function()
            gpu.events.flush()
        return seen

    return run


def names(seen):
    return [name for name, _ in seen]


def test_operators_copies_and_waits_are_events_and_views_are_not(log):
    x, pinned = torch.ones(4, 4, device="cuda"), torch.ones(4).pin_memory()
    assert names(log(lambda: (x.T @ x).relu().sum().item())) == ["mm", "clamp_min", "sum", "stream"]
    assert names(log(x.cpu)) == ["to_host", "stream"]
    assert names(log(lambda: pinned.cuda(non_blocking=True))) == ["to_device pinned"]
    assert names(log(x.clone)) == ["within_device"]
    assert names(log(torch.cuda.synchronize)) == names(log(torch.accelerator.synchronize))


def test_autograd_orders_streams_from_native_code(log):
    x, side = torch.ones(4, device="cuda", requires_grad=True), torch.cuda.Stream()
    with torch.cuda.stream(side):
        y = x.sin()
    seen = log(y.sum().backward)
    assert seen.index(("Record", 0)) < seen.index(("StreamWait", side.stream_id))
    assert seen.index(("StreamWait", side.stream_id)) < seen.index(("cos", side.stream_id))


def test_a_foreach_call_is_one_event_unless_its_tensors_differ(log, gpu):
    small, large = torch.ones(4, device="cuda"), torch.ones(1 << 20, device="cuda")
    assert names(log(lambda: torch._foreach_mul_([large, small], [2, 3]))) == ["_foreach_mul_"]
    assert names(log(lambda: torch._foreach_mul([small.half(), small], 2)))[1:] == ["mul", "mul"]
    norms = torch._foreach_norm([large, small])
    assert [gpu.holds_invented_values(norm) for norm in norms] == [True, False]
    assert norms[1].item() == 6


def test_what_a_launch_may_write_is_unknown_after_each_replay(log, gpu):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
        gpu.events.emit(events.KernelLaunch(0, "kernel", [y], [x]))
    assert not gpu.holds_invented_values(x)
    assert names(log(graph.replay)) == ["GraphReplay", "add", "KernelLaunch"]
    assert gpu.holds_invented_values(x)
    assert y.tolist() == [2] * 4
    graph.replay()
    assert gpu.holds_invented_values(y)


@pytest.mark.parametrize("error", [TypeError, RuntimeError])
def test_a_fault_in_our_own_cpu_kernel_is_not_taken_for_an_unknown_value(error, monkeypatch):
    def broken(*_args):
        raise error("our mistake")

    monkeypatch.setattr(traits_of("aten::native_dropout"), "cpu_kernel", broken)
    with pytest.raises(UnsupportedError, match="our mistake"):
        torch.dropout(torch.ones(4, device="cuda"), 0.5, True)
