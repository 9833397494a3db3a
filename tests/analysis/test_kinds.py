import textwrap

import pytest

from mock_snapshot import (
    BACKWARD_CALL,
    BACKWARD_THREAD,
    FORWARD,
    OPTIMIZER,
    RECORDED,
    Gpu,
    from_real_gpu,
    mebibytes,
    stack,
)
from processes import torchkeel
from torchkeel.analysis.devices import analyse
from torchkeel.analysis.origins import Kind, Phase
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.parsing import from_dict

AT_THE_PEAK = {
    "parameters": 26,
    "gradients": 26,
    "optimizer_state": 26,
    "activations": 40,
    "temporaries": 30,
}


@pytest.mark.parametrize(
    "backward",
    [BACKWARD_THREAD, [], BACKWARD_CALL[1:]],
    ids=["a GPU with C++ stacks", "a GPU with Python stacks", "the CPU"],
)
def test_a_training_step(backward):
    peak = Gpu().build_model().train(3, backward).analysis().peak
    assert mebibytes(peak.kinds) == AT_THE_PEAK
    assert peak.holders[0].site.line == 3  # the call of backward()


def test_frees_that_repeat_their_allocations_stack_tell_nothing():
    data, born = Gpu().build_model().train(3).data(), {}
    for event in data["device_traces"][0]:
        if event["action"] == "alloc":
            born[event["addr"]] = event["frames"]
        elif event["action"].startswith("free"):
            event["frames"] = born[event["addr"]]
    [device] = analyse(from_dict(data))
    assert mebibytes(device.peak.kinds) == AT_THE_PEAK


def test_parameters_and_state_from_before_the_trace_are_known_by_their_gradients():
    gpu = Gpu().build_model(frames=[])
    gpu.state = [gpu.allocate(size) for size in (12, 14)]
    gpu.allocate(50)
    gpu.start_recording()
    assert mebibytes(gpu.train(2).analysis().peak.kinds) == {**AT_THE_PEAK, "unknown": 50}


def test_scratch_is_still_scratch_when_the_trace_stops_in_backward():
    gpu = Gpu().build_model().train(2)
    gpu.allocate(40, FORWARD)
    for size in (12, 14, 30):
        gpu.allocate(size, BACKWARD_THREAD)
    assert mebibytes(gpu.analysis().end.kinds) == AT_THE_PEAK


def test_a_parameter_that_the_optimizer_replaces_is_still_one():
    gpu = Gpu().build_model().train()
    for _ in range(2):
        old, gpu.parameters[0] = gpu.parameters[0], gpu.allocate(12, OPTIMIZER)
        gpu.free(old, OPTIMIZER)
    assert mebibytes(gpu.analysis().end.kinds) == {"parameters": 26, "optimizer_state": 26}


def test_only_a_modules_constructor_makes_parameters():
    gpu = Gpu()
    gpu.allocate(50, stack("model.py:2:__init__", 1))  # a dataset, above the model in its file
    gpu.allocate(12, stack("model.py:4:__init__", 2))
    gpu.allocate(14, stack("model.py:5:__init__", 2))
    gpu.free(gpu.allocate(16, FORWARD), FORWARD)
    assert mebibytes(gpu.analysis().end.kinds) == {"parameters": 26, "unknown": 50}


def test_without_stacks_nothing_is_guessed():
    data = Gpu().build_model().train(3).data()
    for event in data["device_traces"][0]:
        del event["frames"]
    [device] = analyse(from_dict(data))
    assert mebibytes(device.peak.kinds) == {"unknown": sum(AT_THE_PEAK.values())}


def after_last_backward(device):
    return device.moment_at(device.phases.ends_of(Phase.BACKWARD)[-1]).kinds


def test_a_recording_of_the_cpu():
    trained, frozen = 4 * (2 * 256 * 1024 + 1024 + 256), 4 * 256 * 256
    [device] = analyse(load(RECORDED))
    kinds = after_last_backward(device)
    assert kinds[Kind.PARAMETERS] == trained + frozen
    assert kinds[Kind.GRADIENTS] == trained
    assert kinds[Kind.OPTIMIZER_STATE] == 2 * trained + 4 * 64  # and a counter for each tensor


@pytest.mark.parametrize("name", ["lm-train", "lm-train-autocast"])
def test_a_real_gpu_whose_optimizer_is_written_by_hand(name):
    [device] = analyse(from_real_gpu(name))
    [inference] = analyse(from_real_gpu("lm-forward"))
    model, kinds = inference.end.kinds[Kind.PARAMETERS], after_last_backward(device)
    found = [kinds[Kind.PARAMETERS], kinds[Kind.GRADIENTS], kinds[Kind.OPTIMIZER_STATE] / 2]
    assert found == pytest.approx([model] * 3, rel=0.03)  # blocks are padded differently


def test_this_pytorchs_stacks_still_say_what_we_read_in_them(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        model = nn.TransformerEncoderLayer(64, 4, 256).to(torch.float64)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for step in range(3):
            batch = torch.randn(32, 16, 64, dtype=torch.float64)
            checkpoint(model, batch, use_reentrant=False).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(sum(parameter.nbytes for parameter in model.parameters()))
    """)
    )
    result = torchkeel("run", "--record", "out.pickle", "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    size = int(result.stdout)
    [device] = analyse(load(tmp_path / "out.pickle"))
    kinds = after_last_backward(device)
    assert (kinds[Kind.PARAMETERS], kinds[Kind.GRADIENTS]) == (size, size)
    assert kinds[Kind.OPTIMIZER_STATE] == 2 * size + 12 * 64
    assert (len(device.step_ends), device.growth.leaks) == (3, [])
    # The peak is in backward, among the activations that checkpointing computes again.
    assert device.peak.phase is Phase.BACKWARD
    assert max(device.peak.kinds, key=device.peak.kinds.get) is Kind.ACTIVATIONS


def test_gradients_under_a_fused_optimizer_when_frees_have_no_stacks():
    gpu = Gpu().build_model()
    for _ in range(3):
        saved = gpu.allocate(40, FORWARD)
        gradients = [gpu.allocate(size, BACKWARD_THREAD) for size in (12, 14)]
        for block in (gpu.allocate(30, BACKWARD_THREAD), saved, *gradients):
            gpu.free(block)
    assert mebibytes(gpu.analysis().peak.kinds) == {
        "parameters": 26,
        "activations": 40,
        "gradients": 26,
        "temporaries": 30,
    }
