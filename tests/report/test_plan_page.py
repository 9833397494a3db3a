"""A plan's page says what the terminal says."""

import os

import pytest
from playwright.sync_api import expect

from pages import PHONE, tab_through
from plans import plan
from processes import TORCHKEEL, execute, torchkeel
from torchkeel.hardware.catalog import find_profile
from torchkeel.plan.evidence import CardEvidence, Evidence, Outcome, Stop
from torchkeel.plan.verdict import judge
from torchkeel.plan.views.page import write_plan_page
from torchkeel.plan.views.timing import duration, money
from torchkeel.serving.result import Load, Server, Spread

GIB = 1 << 30
TRAINING = """
    import sys, torch
    model = torch.nn.Linear(4096, 4096).cuda()
    rows = int(sys.argv[1]) or sys.exit()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        model(torch.ones(rows, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
TOO_DEEP = """
    import argparse, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int)
    parser.add_argument("--batch-size", type=int, default=8)
    options = parser.parse_args()
    layers = [torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for ids in torch.utils.data.DataLoader(torch.ones(64, 1, 1), batch_size=options.batch_size):
        model(ids.cuda().repeat(1, options.rows, 1024)).sum().backward()
        optimizer.step()
"""


def figures(part):
    names, values = (part.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def planned(tmp_path, source, *options, rows=8):
    (folder := tmp_path / "job").mkdir()
    options = "--html", tmp_path / "report.html", *options
    return plan(folder, source, *options, program=("program.py", rows))


@pytest.mark.parametrize(
    ("verdict", "source", "options", "rows"),
    [
        ("fits", TRAINING, ["--total-steps=9000000", "--price=t4=0.5"], 8),
        ("does_not_fit", TRAINING, ["--keep-going"], 700_000),
        ("cannot_tell", TRAINING, ["--steps=1"], 8),
        ("cannot_tell", TRAINING, [], 0),
        ("failed", "import torch; torch.ones(9).cuda(); 1 / 0", [], 8),
        ("cannot_tell", "print('<b>no torch</b>')", [], 8),
    ],
    ids=["fits", "too large", "one step", "never ran", "crash", "no GPU use"],
)
def test_it_opens_with_the_terminals_verdict(tmp_path, show, verdict, source, options, rows):
    result, page = planned(tmp_path, source, *options, rows=rows), show()
    assert result.json["verdict"] == verdict, result.stderr
    assert page.inner_text("#verdict h1") in result.text
    for reason in result.json["reasons"]:
        part = "#verdict li" if reason["code"] == "never_ran" else "#verdict"
        assert reason["text"].replace("`", "") in page.inner_text(part)
    assert "prediction" in page.inner_text("#verdict > :last-child")
    assert page.locator("#verdict").bounding_box()["y"] < 100
    text = page.inner_text("body")
    assert ("Predicted time" in text) == any(each["time"] for each in result.json["devices"])
    assert ("Headroom" in text) == (verdict == "fits")
    assert "fragment" not in page.inner_text("#findings") or verdict == "fits"
    if verdict == "fits":
        shown, seconds = figures(page.locator("#verdict")), result.json["job"]["seconds"]
        assert shown["The whole job, 9,000,000 steps"].endswith(duration(seconds))
        assert shown["Its cost, at 0.50 an hour"].endswith(money(seconds / 7200))
    tab_through(page)


def test_running_out_early_has_one_cause_one_capacity_and_its_remedies(tmp_path, show):
    # The input and 16 outputs, of 2 GiB each, against a T4's 14.6.
    result, page = planned(tmp_path, TOO_DEEP, "--remedies", rows=65_536), show()
    expect(page.locator("#verdict h1")).to_contain_text("GiB too much")
    expect(page.locator("#peak-title")).to_have_text("When it ran out")
    expect(page.locator("#failure, #findings").filter(visible=True)).to_have_count(0)
    assert "Limit" not in figures(page.locator("#answer"))
    remedies = page.locator("#verdict + .card")
    expect(remedies.locator("[data-title=Change]")).to_have_count(len(result.json["remedies"]))
    expect(remedies.locator(".best [data-title=Fits]")).to_have_text("yes")
    for line in result.json["remedies"][0]["how"]:
        assert line in " ".join(remedies.inner_text().split())
    page.set_viewport_size(PHONE)
    tab_through(page)


def searched(tmp_path, *options):
    (folder := tmp_path / "job").mkdir()
    (folder / "my program.py").write_text(TRAINING.replace("\n    ", "\n"))
    *options, rows = options
    return torchkeel("plan", "--html=../report.html", *options, "my program.py", rows, cwd=folder)


def test_a_search_has_its_table_and_curve(tmp_path, show):
    result, page = searched(tmp_path, "--device=t4", "--largest=n", "{n}0000"), show()
    assert page.inner_text("#verdict h1") in result.stderr
    largest = page.inner_text("#verdict h1").split()[-1].rstrip(".")
    expect(page.locator("#verdict .copyable code")).to_contain_text(f" {largest}0000")
    assert page.locator("figure svg circle").count() >= 2
    tab_through(page)


@pytest.mark.slow
def test_a_search_shows_its_winner_with_a_command_that_runs(tmp_path, show):
    options = "--device=t4", "--price=t4=0.35", "--vary=rows=8,900000,0,many", "{rows}"
    result, page = searched(tmp_path, *options), show()
    verdicts = page.locator("[data-title=Verdict]").all_inner_texts()
    assert verdicts == ["fits", "doesn't fit", "can't tell", "failed"]
    winner = page.locator("#verdict + .card")
    expect(winner.locator("h2")).to_have_text("The best: t4, rows=8")
    assert figures(winner)["Price an hour"] == "0.35"

    page.set_viewport_size(PHONE)
    page.click("summary")
    assert tab_through(page).count("Copy") == 5
    cost = page.locator(".best [data-title=Cost]").bounding_box()
    assert cost["x"] + cost["width"] < PHONE["width"]

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    winner.locator("button").click()
    expect(winner.locator("button")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert f" {command}\n" in result.stderr
    path = os.pathsep.join([os.path.dirname(TORCHKEEL), os.environ["PATH"]])
    again = execute("sh", "-c", command, cwd=tmp_path / "job", env={"PATH": path})
    assert again.returncode == 0, again.stderr
    assert f"Fits on t4, with {figures(winner)['Headroom']} to spare" in again.stderr


def test_a_server_shows_its_times_and_how_it_divides_the_card(tmp_path, show):
    load = Load(300, 0, 5, 5, 1000, Spread(0.3, 0.2, 1.5), Spread(0.02, 0.01, 0.09), 40, 0, False)
    cache = {"kv_cache_bytes": 5 * GIB, "kv_cache_tokens": 45_056, "max_concurrency": 5.5}
    server = Server("vllm", 8192, 256, True, 15 * GIB, spare_bytes=GIB, load=load, **cache)
    evidence = Evidence(1, "vllm", 0, True, 1, [CardEvidence(0, 20 * GIB, 20 * GIB)], server=server)
    served = judge(Outcome(Stop("served"), None, [evidence]), find_profile("l4"), 0.9)
    write_plan_page(served, str(tmp_path / "report.html"))
    page = show()
    shown = figures(page.locator("#verdict"))
    assert (shown["First token"], shown["Cost of 1M tokens"]) == ("200 ms", "0.25")
    weights, *_, kv_cache = (each.bounding_box() for each in page.locator(".card-bar i").all())
    assert weights["width"] == pytest.approx(3 * kv_cache["width"], rel=0.01)
    page.set_viewport_size(PHONE)
    tab_through(page)
