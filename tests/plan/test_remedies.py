"""The shortfall, and `--remedies` in plain PyTorch. Each promise is checked by hand."""

from importlib.util import find_spec

import pytest

import torchkeel
from by_hand import check_promises, plan_changes
from plans import line_of, plan
from torchkeel.adapters.remedies.changes import Change, Code, Effect, Part
from torchkeel.plan.remedies import chooser
from torchkeel.plan.result import Shortfall

GIB = 1 << 30
on_one_wheel = pytest.mark.skipif(find_spec("triton") is not None, reason="the same on both wheels")

TRAINING = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(2048, 8, batch_first=True)
            self.mlp = nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048))

        def forward(self, x):
            attended, _ = self.attention(x, x, x)
            return x + self.mlp(x + attended)

    def main():
        model = nn.Sequential(nn.Linear(4, 2048), *(Block() for _ in range(3))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(torch.zeros(800, 4096, 4), batch_size=8)
        for index, batch in enumerate(loader):
            output = model(batch.cuda())
            loss = output.square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    main()
"""
INFERENCE = """
    import torch
    from torch import nn

    model = nn.Sequential(*(nn.Sequential(nn.Linear(32768, 32768), nn.GELU()) for _ in range(5)))
    model.to("cuda")
    answer = model(torch.ones(8192, 32768, device="cuda"))
"""


def test_a_job_that_dies_is_told_all_that_it_needs(tmp_path):
    source = """
        import torch
        from torch import nn

        torch.empty(9 << 30, dtype=torch.uint8, device="cuda")  # an earlier, harmless peak
        torch.cuda.empty_cache()
        model = nn.Sequential()
        model.add_module("enlarger", nn.Upsample(scale_factor=8))
        large = model(torch.empty(1, 64, 1024, 1024, device="cuda"))
        print("only a trial gets here")
        later = large + 1
    """
    result = plan(tmp_path, source)
    [device] = result.json["devices"]
    assert (result.returncode, result.stdout, result.json["remedies"]) == (3, "", None)
    assert result.stderr.count("Traceback") == 1
    context = device["allowances"][0]["typical_bytes"]
    assert device["needed_bytes"] == 2 * 16 * GIB + context
    assert device["headroom_bytes"] == result.json["card"]["total_memory"] - device["needed_bytes"]
    assert result.json["cards_that_would_do"][:2] == ["a100-pcie-40gb", "a100-40gb"]
    assert result.json["shortfall"]["asked_by"]["class_name"] == "Upsample"
    [holder] = device["at_failure"]["holders"]
    assert (holder["site"]["line"], holder["bytes"]) == (line_of(tmp_path, "large ="), GIB // 4)
    assert "When the memory ran out" in result.text
    assert "--remedies" in result.text

    result = plan(tmp_path, source + "    raise ValueError\n")
    assert "it needs at least 32" in result.text
    assert result.json["cards_that_would_do"] is None


def test_fragmentation_is_named_and_cured(tmp_path):
    source = """
        import torch

        def take(gibibytes):
            return torch.empty(gibibytes << 30, dtype=torch.uint8, device="cuda")

        take(9)
        kept = take(1)
        large = take(10)
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda"))
    """
    result = plan(tmp_path, source, "--remedies")
    needs = check_promises(tmp_path, result)
    assert (result.returncode, list(needs)) == (3, ["expandable_segments"])
    assert needs["expandable_segments"] == pytest.approx(11 * GIB, rel=0.03)
    replayed = result.json["shortfall"]["expandable_bytes"]
    assert replayed == pytest.approx(needs["expandable_segments"], rel=0.01)


def test_weights_are_parameters_however_they_were_made(tmp_path):
    source = """
        import torch
        from torch import nn

        layer = nn.Linear(16384, 16384, bias=False, device="cuda", dtype=torch.float16)
        layer.weight.data = layer.weight.data.float()
        with torch.device("cuda"):
            model = nn.Sequential(*[nn.Linear(32768, 32768, bias=False) for _ in range(5)]).half()
    """
    result = plan(tmp_path, source)
    assert result.json["devices"][0]["at_failure"]["kinds"]["parameters"] == (1 + 3 * 4) * GIB
    assert result.json["shortfall"]["parts"]["parameters"] == (1 + 5 * 4 + 2) * GIB
    assert "smaller_batch" not in result.json["shortfall"]["promising"]


@on_one_wheel
def test_a_training_loop_gets_verified_fixes_in_a_few_plans(tmp_path):
    source = TRAINING.replace("(800,", "(24,")
    result = plan(tmp_path, source, "--remedies")
    remedies = result.json["remedies"]
    assert (result.returncode, remedies[0]["verdict"]) == (3, "fits")
    assert remedies[0]["step_seconds"] > 0
    assert remedies[0]["how"][-1] in result.stderr
    needs = check_promises(tmp_path, result)
    assert "attention" in remedies[0]["changes"]
    assert "smaller_batch" in needs
    assert len(needs) < 6


def test_the_other_changes_of_a_training_loop(tmp_path):
    source = TRAINING.replace("2048", "8192").replace("4096", "128").replace("size=8", "size=64")
    groups = ["fused_optimizer+checkpointing", "fused_optimizer+autocast", "half_weights"]
    groups = ["optimizer_8bit"] if find_spec("bitsandbytes") else groups
    result = plan_changes(tmp_path, source, groups, "--steps=2", device="l4")
    check_promises(tmp_path, result, "--steps=2", device="l4")
    assert result.offered.isdisjoint({"no_grad", "offload"})


@on_one_wheel
def test_the_changes_of_an_inference(tmp_path):
    result = plan_changes(tmp_path, INFERENCE, ["no_grad", "no_grad+offload+half_weights"])
    needs = check_promises(tmp_path, result)
    assert result.offered == {"no_grad", "autocast", "half_weights", "offload"}
    assert needs["no_grad"] == pytest.approx((20 + 1 + 3) * GIB, rel=0.03)
    assert needs["no_grad+offload+half_weights"] < 8 * GIB


@on_one_wheel
def test_a_programs_own_options_come_first_and_a_change_that_breaks_it_is_no_answer(tmp_path):
    source = """
        import argparse
        import torch

        parser = argparse.ArgumentParser()
        parser.add_argument("--batch-size", type=int)
        parser.add_argument("--seq-len", type=int, default=4096)
        options = parser.parse_args()
        assert options.batch_size == 16, "it must be 16"
        inputs = torch.ones(options.batch_size, options.seq_len, 65536, device="cuda")
        with torch.inference_mode():
            torch.nn.Linear(65536, 1, device="cuda")(inputs)
    """
    program = ("program.py", "--batch-size", "16")
    remedies = plan(tmp_path, source, "--remedies", program=program).json["remedies"]
    assert (remedies[0]["verdict"], remedies[0]["changes"]) == ("fits", ["shorter_input"])
    assert remedies[0]["how"] == ["Add to the command: --seq-len 3072"]
    assert remedies[0]["needed_bytes"] == pytest.approx(12 * GIB, rel=0.03)
    broken = remedies[-1]
    assert (broken["changes"], broken["verdict"]) == (["smaller_batch"], "failed")
    assert (broken["needed_bytes"], broken["reason"]) == (None, "AssertionError: it must be 16")


@on_one_wheel
def test_if_nothing_fits_the_nearest_is_named_with_a_card(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "table = torch.empty(15 << 30, dtype=torch.uint8, device='cuda')\n"
        "layer = torch.nn.Linear(1 << 16, 1 << 15).cuda()\n"
        "with torch.no_grad():\n"
        "    layer(torch.ones(1 << 16, device='cuda'))\n"
    )
    monkeypatch.chdir(tmp_path)
    made = torchkeel.make_plan("job.py", "t4", remedies=True)
    nearest = made.remedies[0]
    assert (nearest.verdict, Code.HALF_WEIGHTS in nearest.changes) == ("does_not_fit", True)
    assert nearest.needed_bytes == pytest.approx(19 * GIB, rel=0.03)
    assert nearest.cards_that_would_do[0].total_memory > 19 * GIB


def test_the_least_harmful_changes_that_may_be_enough_are_planned_first():
    parts = {Part.PARAMETERS: 40, Part.ACTIVATIONS: 40, Part.LOSS: 20, Part.FRAGMENTS: 0}
    recompute = Change(Code.CHECKPOINTING, "", Effect.NONE, ())
    chunks = Change(Code.CHUNKED_LOSS, "", Effect.ROUNDING, ())
    four_bits = Change(Code.QUANTIZE, "", Effect.RESULTS, ())
    fused = Change(Code.FUSED_OPTIMIZER, "", Effect.ROUNDING, ())

    def choice(room):
        shortfall = Shortfall(None, parts, room, (), frozenset(), None, None, False)
        return chooser.extend((), [four_bits, fused, chunks, recompute], shortfall, {()})

    assert choice(80) == (recompute,)
    assert choice(50) == (recompute, chunks)
    assert choice(1) == (recompute, chunks, four_bits)
