"""The memo must change nothing but speed. Watching the events switches it off."""

import gc
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchkeel import ops
from torchkeel.timing.work import Task

MIB = 1 << 20


def blank(*size, **options):
    return torch.randn(*size or (1024, 1024), device="cuda", **options)


def train(model, batch, optimizer, dtype=torch.bfloat16):
    optimizer = optimizer(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
    losses = []
    for _ in range(3):
        with torch.autocast("cuda", dtype):
            loss = checkpoint(model, batch(), use_reentrant=False).float().square().mean()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def transformer():
    layers = (nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda") for _ in range(2))
    return train(nn.Sequential(*layers), lambda: blank(4, 512, 512), torch.optim.AdamW)


def convolutions():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    return train(model, lambda: blank(16, 8, 64, 64), torch.optim.Adam, torch.float16)


def streams_and_settings():
    side, x = torch.cuda.Stream(), blank()
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        with torch.cuda.stream(side):
            y = x @ x
        torch.cuda.current_stream().wait_stream(side)
        y.record_stream(torch.cuda.current_stream())
        x = x @ y
        torch._C._cuda_clearCublasWorkspaces()


def values():
    seen = []
    for number in (1, 2, 1):
        small, large = torch.arange(4, device="cuda") * number, blank().fill_(number)
        large[0].copy_(large[1])
        chosen = blank()[blank() > 0].view(-1, 1024) * 2
        seen += [small.tolist(), large[5, 5].item(), (large > 1).all().item(), chosen.shape]
    return seen


def effects(gpu, program):
    """All that a program does to the card, without addresses and stream numbers."""
    gc.collect(0)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    gpu.clock.forget()
    gpu.findings.guesses.clear()
    before = gpu.activity
    torch.cuda.memory._record_memory_history(clear_history=True)
    answer = program()
    [trace] = torch.cuda.memory._snapshot()["device_traces"]
    torch.cuda.memory._record_memory_history(None)
    # Autocast drops its cached weights in the order of a hash table, so runs of frees are sorted.
    events = [(e["action"], e["size"], bool(e["stream"]), str(e["frames"][:1])) for e in trace]
    entries = gpu.clock.record().entries
    return {
        "answer": answer,
        "trace": [sorted(run) for _, run in itertools.groupby(events, lambda e: "free_" in e[0])],
        "calls": [(bool(each.stream), each[2:4]) for each in entries if isinstance(each, Task)],
        "activity": gpu.activity.since(before),
        "guesses": [(guess.description, guess.count) for guess in gpu.guesses],
    }


@pytest.mark.parametrize("program", [transformer, convolutions, streams_and_settings, values])
def test_a_program_does_the_same_with_and_without_the_memo(gpu, program):
    with gpu.events.watching(lambda event: None):
        program()  # whose first imports leave garbage
        expected = effects(gpu, program)
    assert expected["trace"]
    assert effects(gpu, program) == expected
    assert effects(gpu, program) == expected  # now all from the memo


def test_a_repeated_call_runs_no_python_of_ours():
    layer, x, ours = nn.Linear(1024, 1024, device="cuda"), blank(), []

    def note(frame, event, _argument):
        if event == "call" and frame.f_globals["__name__"].startswith("torchkeel."):
            ours.append(frame.f_code.co_name)

    for turn in range(3):
        sys.setprofile(note if turn == 2 else None)
        layer(x).softmax(-1).half().mul_(2)
    sys.setprofile(None)
    assert ours == []


def test_errors_are_raised_even_after_a_like_call_has_passed():
    x, other = blank(), blank()
    x[1:].add_(other[:-1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="single memory location"):
            x[1:].add_(x[:-1])


def test_a_programs_own_rule_is_asked_at_every_call(peak):
    x, sizes = blank(), [3 * MIB, 5 * MIB]
    assert [peak(torch.sinh, x) for _ in range(2)] == [4 * MIB] * 2
    handle = ops.registry.find("aten::sinh.out").scratch.register(lambda *_, **__: sizes.pop())
    try:
        assert [peak(torch.sinh, x) for _ in range(2)] == [9 * MIB, 7 * MIB]
    finally:
        handle.destroy()
    assert peak(torch.sinh, x) == 4 * MIB


def test_running_out_in_a_repeated_call_leaves_nothing_behind(gpu, in_use):
    x, held = blank(4 << 30), []
    before = in_use()
    with pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        for _ in range(5):  # of 16 GiB each, on a card of 80
            held.append(x.cos())
    assert len(held) >= 2  # so the call that failed was a repeated one
    held.clear()
    assert in_use() == before
    assert gpu.overflows[-1].line.filename == __file__
