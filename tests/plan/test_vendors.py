"""Plans on AMD's and Intel's cards, and the cards that a plan compares and suggests."""

import json

import pytest

from plans import plan
from processes import torchkeel
from torchkeel.cli.search_options import parse_devices
from torchkeel.hardware.catalog import find_profile
from torchkeel.plan.suggestions import stand_ins
from torchkeel.snapshots.loading import load

GIB = 1 << 30

PADDED = """
import torch

device = torch.accelerator.current_accelerator()
layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True).to(device)
optimizer = torch.optim.SGD(layer.parameters())
kept = []
for step in range(100_000):
    batch = torch.randn(4, 2048, 512, device=device)
    padding = torch.zeros(4, 2048, dtype=torch.bool, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = layer(batch, src_key_padding_mask=padding).sum()
    loss.backward()
    optimizer.step()
    kept.append(torch.empty(1024, device=device))
"""


@pytest.mark.slow
def test_one_command_compares_the_vendors_over_a_whole_run(tmp_path):
    (tmp_path / "job.py").write_text(PADDED)
    cards = "h100,mi300x,arc-b580"
    result = torchkeel("plan", "--device", cards, "--json", "out.json", "job.py", cwd=tmp_path)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert result.returncode == 0, result.stderr
    nvidia, amd, intel = (row["plan"]["devices"][0] for row in rows)
    scores, kept = 4 * 8 * 2048 * 2048 * 4, 100_000 * 4096
    assert kept < nvidia["peak_allocated_bytes"] < kept + scores
    assert kept < amd["peak_allocated_bytes"] < kept + scores
    # The math kernel holds the weights, their gradient and that of the scores, in floats.
    assert intel["peak_allocated_bytes"] > kept + 3 * scores
    assert [bool(each["time"]) for each in (nvidia, amd, intel)] == [True, False, False]
    assert "not been fitted to AMD's cards" in " ".join(result.stderr.split())


def test_a_report_names_the_device_and_a_tensor_that_is_too_large(tmp_path):
    source = """
        import torch
        small = torch.empty(4094 << 20, dtype=torch.uint8, device="xpu")
        large = torch.empty(4 << 30, dtype=torch.uint8, device="xpu")
    """
    result = plan(tmp_path, source, "--record", "job.pickle", device="arc-a770")
    (reason,) = result.json["reasons"]
    assert reason["code"] == "out_of_memory"
    assert "program.py:3 " in reason["text"]
    assert "No single tensor" in reason["text"]
    assert "Level Zero context" in result.stderr
    assert "CUDA" not in result.stderr
    assert "arc-a770" not in (result.json["cards_that_would_do"] or ())
    assert load(tmp_path / "job.pickle").recording.device_type == "xpu"


def test_a_cuda_program_fails_on_intel_with_a_hint(tmp_path):
    result = plan(tmp_path, "import torch; torch.ones(1).cuda()", device="arc-a770")
    assert result.codes == ["failed"]
    assert "torch.accelerator" in result.json["reasons"][0]["text"]


def test_a_saved_price_serves_unless_one_is_given(tmp_path, monkeypatch):
    cards = tmp_path / "cards.toml"
    cards.write_text('format_version = 1\n[devices.t4]\nbased_on = "t4"\nprice_per_hour = 0.35')
    monkeypatch.setenv("TORCHKEEL_DEVICES", str(cards))
    assert plan(tmp_path, "pass").json["price_per_hour"] == 0.35
    assert plan(tmp_path, "pass", "--price", "t4=0").json["price_per_hour"] == 0


@pytest.mark.parametrize(
    ("planned", "job", "among", "left_out"),
    [
        ("l4", {}, "a10 rtx-4060 b200", "t4 mi300x arc-b580 rtx-4060-laptop a100-mig-3g-40gb"),
        ("rtx-3050-laptop", {}, "rtx-4060-laptop rtx-3060", "rtx-2060 jetson-orin"),
        ("h100", {"formats": ["float8_e4m3fn"]}, "l4 h200", "a100-80gb"),
        ("rtx-4090", {"card_count": 8}, "rtx-4090 l40s", "rtx-5090 rtx-a6000"),
        ("mi300x", {"formats": ["float8_e4m3fnuz"]}, "mi325x", "mi355x mi210 h200"),
        ("arc-b580", {}, "arc-pro-b60", "arc-a770"),
        ("arc-a770", {"largest_bytes": 4 * GIB}, "arc-b580", "arc-a770"),
    ],
)
def test_only_cards_that_can_run_the_job_are_suggested(planned, job, among, left_out):
    job = {"formats": [], "largest_bytes": GIB, "card_count": 1} | job
    names = {card.name for card in stand_ins(find_profile(planned), **job)}
    assert names >= set(among.split())
    assert names.isdisjoint(left_out.split())


def test_a_word_stands_for_a_group_of_cards():
    def names(text):
        return {card.name for card in parse_devices(text)}

    assert {"t4", "rtx-4090", "h100-pcie"} <= names("all")
    assert names("all").isdisjoint(names("laptop,MIG,amd,intel,embedded"))
    assert names("Data Center, mi300x") - names("all") == {"mi300x"}
