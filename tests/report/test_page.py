"""The HTML report, in Chromium, with the network off."""

import pytest
from playwright.sync_api import expect

from mock_snapshot import FORWARD, MIB, RECORDED, TORCH, Gpu, stack
from pages import PHONE, focused, tab_through
from torchkeel.analysis.devices import analyse
from torchkeel.base.sizes import format_size
from torchkeel.report.html import write_html
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.model import Recording, Snapshot
from torchkeel.snapshots.parsing import from_dict


def trained(**options):
    return Gpu().build_model().train(4, **options).snapshot()


def fragmented():
    gpu = Gpu(total=100)
    gpu.free(gpu.allocate(60))
    gpu.allocate(12, FORWARD)
    gpu.allocate(50)
    return gpu.snapshot()


def on_three_streams():
    gpu = Gpu()
    for number, size in enumerate((12, 14, 16)):
        gpu.allocate(size, stack(number + 1), stream=0x55D0C8A3B200 + 16 * number)
    return gpu.snapshot()


def event(page):
    return int(page.inner_text("#moment-text").rpartition("event ")[2].replace(",", ""))


def column(page, number):
    return page.locator(f"#holders tbody td:nth-child({number})").all_inner_texts()


def pixels(page, canvas, colour):
    """How many of a canvas's pixels have one of the page's colours."""
    count = """(canvas, name) => {
        const hex = getComputedStyle(canvas).getPropertyValue(`--${name}`).slice(1);
        const colour = parseInt(hex, 16);
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const isColour = (i) => (data[i] << 16 | data[i + 1] << 8 | data[i + 2]) === colour;
        return data.filter((_, i) => i % 4 === 0 && isColour(i)).length;
    }"""
    return page.locator(canvas).evaluate(count, colour)


def test_the_answer_comes_first(show):
    page = show(trained(leak=0.5))
    expect(page.locator("#peak-size")).to_have_text("150 MiB")
    expect(page.locator("#peak-when")).to_contain_text("in backward of step 4")
    expect(page.locator("#peak-kinds")).to_contain_text("activations40.0 MiB27%")
    expect(page.locator("#peak-lines button").first).to_have_text("train.py:3 main56.0 MiB37%")
    expect(page.locator("#findings article").first).to_contain_text("train.py:9 in main holds 512")


def test_the_timeline_is_drawn_and_zooms(show):
    snapshot = trained()
    snapshot.recording = Recording("cuda", limit_bytes=300 * MIB)
    page, whole = show(snapshot), f"0-{len(snapshot.traces[0])}"
    timeline = page.locator("#timeline")
    assert pixels(page, "#timeline", "activations") > 5000
    assert pixels(page, "#timeline", "problem") > 100  # the limit
    expect(timeline).to_have_attribute("data-view", whole)

    timeline.scroll_into_view_if_needed()
    left, right = ({"x": x, "y": 100} for x in (400, 700))
    timeline.drag_to(timeline, source_position=left, target_position=right)
    first, last = map(int, timeline.get_attribute("data-view").split("-"))
    assert (last - first) / len(snapshot.traces[0]) == pytest.approx(300 / 1126, abs=0.02)
    page.click("#zoom-reset")
    expect(timeline).to_have_attribute("data-view", whole)
    page.click("#zoom-in")
    expect(timeline).not_to_have_attribute("data-view", whole)
    page.click("#timeline-axis >> text=Time")
    timeline.hover()
    expect(page.locator("#tooltip")).to_contain_text("parameters26.0 MiB")


def test_a_peak_of_one_event_survives_in_a_long_timeline(show):
    gpu = Gpu()
    for number in range(3000):
        gpu.free(gpu.allocate(500 if number == 1234 else 12, FORWARD), FORWARD)
    page = show(gpu.snapshot())
    page.click("#moment-choice >> text=End")
    assert pixels(page, "#timeline", "temporaries") > 200


@pytest.mark.parametrize(
    "make",
    [
        trained,
        lambda: load(RECORDED),
        lambda: Gpu(settings="expandable_segments:True").build_model().train(2).snapshot(),
    ],
    ids=["segments", "cpu", "expandable"],
)
def test_any_moment_can_be_shown_and_agrees_with_the_analysis(show, make):
    snapshot = make()
    page, [device] = show(snapshot), analyse(snapshot)
    for x in (300, 1000):
        page.click("#timeline", position={"x": x, "y": 100})
        page.keyboard.press("ArrowLeft")
        text = page.inner_text("#moment-text")
        moment = device.moment_at(event(page))
        sizes = map(format_size, (moment.allocated_bytes, moment.reserved_bytes))
        assert text.startswith("{} allocated of {} reserved".format(*sizes))
        assert column(page, 5) == [format_size(holder.bytes) for holder in moment.holders]
        for state, size in zip(("cached", "fragmented"), moment.spare, strict=False):
            shown = page.locator(f"[data-state={state}]").all_inner_texts()
            assert shown == [format_size(size)] * bool(size)


def test_the_flame_graph_folds_pytorch_away_and_zooms(show):
    page = show(trained())
    flame = page.locator("#flame")
    box = flame.get_by_label("model.py:7 forward, 40.0 MiB")
    width = flame.bounding_box()["width"]
    assert box.bounding_box()["width"] == pytest.approx(width * 40 / 148, abs=2)
    expect(flame).not_to_contain_text("_call_impl")
    page.click("text=With PyTorch")
    expect(flame).to_contain_text("_call_impl")
    box.click()
    assert box.bounding_box()["width"] == pytest.approx(width, abs=2)


def test_the_table_sorts_filters_and_opens(show):
    page = show(trained())
    assert column(page, 5) == ["56.0 MiB", "40.0 MiB", "26.0 MiB", "26.0 MiB"]
    page.click("th >> text=Held")
    assert column(page, 5) == ["26.0 MiB", "26.0 MiB", "40.0 MiB", "56.0 MiB"]
    page.click("th >> text=Line")
    places = [cell.split() for cell in column(page, 1)]
    assert places == [["model.py:7", "forward"], *([f"train.py:{n}", "main"] for n in (1, 3, 4))]
    page.click("#table-rows >> text=Blocks")
    page.fill("#filter", "Parameters")
    assert sorted(column(page, 6)) == ["12.0 MiB", "14.0 MiB"]
    page.click("#holders tbody tr")
    expect(page.locator(".stack li")).to_have_text(
        ["train.py:1 in main", f"{TORCH}/nn/modules/linear.py:106 in __init__"]
    )
    page.click("text=Follow this line")
    expect(page.locator("#timeline-legend")).to_contain_text("train.py:1 main")


def test_the_map_shows_why_memory_ran_out(show):
    page = show(fragmented())
    expect(page.locator(".problem h3")).to_contain_text("Out of memory: fragmentation")
    expect(page.locator(".problem code")).to_have_text("torchkeel replay --tune")
    page.click(".problem >> text=Inspect")
    expect(page.locator("#segments")).to_be_focused()
    expect(page.locator("#segments")).to_be_in_viewport(ratio=0.99)
    expect(page.locator("[data-state=fragmented]")).to_have_text("48.0 MiB")
    size = page.locator("#segments").bounding_box()
    painted = pixels(page, "#segments", "activations") / (size["width"] * size["height"])
    assert painted == pytest.approx(12 / 60 * 22 / 28, abs=0.01)  # rows fill 22 pixels of 28
    page.hover("#segments", position={"x": 20, "y": 10})
    expect(page.locator("#tooltip")).to_contain_text("model.py:7 forward")
    expect(page.locator("#tooltip")).to_contain_text("on the default stream, in a segment")
    for key, piece in (("End", "blocks48.0 MiB80%"), ("ArrowLeft", "activations12.0 MiB20%")):
        page.keyboard.press(key)
        expect(page.locator("#tooltip")).to_contain_text(piece)


def test_a_rank_can_be_chosen_and_the_fullest_comes_first(show):
    ranks = [trained(leak=leak) for leak in (0, 20, 0.5)]
    for rank, snapshot in enumerate(ranks):
        snapshot.recording = Recording("cuda", rank=rank)
    page = show(*ranks)
    expect(page.locator("#peak-size")).to_have_text("228 MiB")
    page.select_option("#device", label="rank 0, cuda:0")
    expect(page.locator("#peak-size")).to_have_text("148 MiB")
    page.click("#devices >> text=rank 2")
    expect(page.locator("#peak-size")).to_have_text("150 MiB")


def test_a_peak_that_has_left_the_trace(show):
    snapshot = load(RECORDED)
    [whole] = analyse(snapshot)
    del snapshot.traces[0][:-30]
    page = show(snapshot)
    assert column(page, 5) == [format_size(holder.bytes) for holder in whole.peak.holders]
    expect(page.locator("#moment-text")).to_contain_text("before the oldest event")
    page.click("#moment-choice >> text=End")
    expect(page.locator("#moment-text")).to_contain_text(format_size(whole.end.allocated_bytes))


def test_snapshots_with_little_in_them(show):
    page = show(from_dict(Gpu().build_model().data()["segments"]))
    expect(page.locator("#peak-size")).to_have_text("26.0 MiB")
    expect(page.locator("#timeline")).to_be_hidden()
    expect(show(Snapshot()).locator("#peak-lines")).to_have_text("Nothing was allocated.")


def test_names_stay_text(show):
    name = (
        "</script></noscript></title><script>document.body.id='run'</script><img src=x>$data\udc80"
    )
    gpu = Gpu()
    for _ in range(4):
        gpu.allocate(12, stack(f"<b>.py:1:{name}"))
    snapshot = gpu.snapshot()
    snapshot.source, snapshot.recording = "<img src=x>", Recording("cuda", device_name=name)
    page = show(snapshot, snapshot)
    page.click("#holders tbody tr")
    for part in ("#peak-lines", "#findings", "#flame", ".stack", "#devices"):
        expect(page.locator(part)).to_contain_text(name.replace("\udc80", "\\udc80"))
    assert page.locator("img, #run").count() == 0
    assert page.title() == "<img src=x>: memory report"


def test_the_answer_shows_without_scripts(browser, tmp_path):
    write_html([trained()], tmp_path / "report.html")
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert "40.0 MiB  model.py:7 in forward" in page.locator("pre").text_content()


def test_a_failure_among_many_long_names_is_on_a_phones_first_screen(show):
    failed = Gpu(total=100).build_model()
    failed.allocate(90, FORWARD)
    ranks = [failed.snapshot() if rank == 11 else trained() for rank in range(16)]
    for rank, snapshot in enumerate(ranks):
        snapshot.source = f"/runs/{'a-long-name-' * 8}rank{rank}.pickle"
    page = show(*ranks)
    page.set_viewport_size(PHONE)
    for text in ("Out of memory:", "rank11.pickle", "train.py:1"):
        found = page.locator("#failure").get_by_text(text).first
        expect(found).to_be_in_viewport(ratio=0.99 if "train" not in text else 0.1)


@pytest.mark.parametrize("words", ["gradients", "train.py:3 in main", "train.py:3 (main)"])
def test_the_filter_finds_a_lesser_kind_and_a_pasted_line(show, words):
    page = show(trained())
    page.fill("#filter", words)
    assert [cell.split()[0] for cell in column(page, 1)] == ["train.py:3"]


def test_the_leaks_line_is_a_link_that_shows_it_alone(show):
    page = show(trained(leak=0.01))
    page.locator("#findings button.code").first.click()
    expect(page.locator("#timeline-legend")).to_contain_text("train.py:9")
    assert pixels(page, "#timeline", "line-0") > 20_000


def test_zoom_filter_and_focus_survive_a_change_of_view(show):
    page = show(trained(), trained())
    page.click("#zoom-in")
    page.fill("#filter", "parameters")
    page.get_by_role("button", name="Blocks").first.press("Enter")
    assert page.evaluate("document.activeElement.textContent") == "Blocks"
    page.select_option("#device", index=1)
    page.wait_for_selector("body[data-ready='1']")
    expect(page.locator("#zoom-reset")).to_be_enabled()
    assert page.input_value("#filter") == "parameters"


def test_another_snapshot_brings_its_own_peak_and_title(show):
    short, long = Gpu().build_model().train(2).snapshot(), trained(leak=9)
    short.source, long.source = "/runs/short.pickle", "/runs/long.pickle"
    page = show(short, long)
    assert page.title() == "long.pickle: memory report"
    page.dblclick("#zoom-in")
    page.select_option("#device", index=0)
    page.wait_for_selector("body[data-ready='0']")
    assert page.title() == "short.pickle: memory report"
    expect(page.locator("#timeline")).to_have_attribute("data-view", f"0-{len(short.traces[0])}")


@pytest.mark.parametrize(
    "make",
    [
        lambda: [trained(leak=0.5), fragmented(), on_three_streams()],
        lambda: [on_three_streams()],
        lambda: [from_dict(Gpu().build_model().data()["segments"])],
        lambda: [Snapshot()],
    ],
    ids=["a failure among devices", "streams", "no trace", "empty"],
)
def test_tab_reaches_every_control_and_shows_it(show, make):
    assert "filter" in tab_through(show(*make()))


def test_a_row_answers_enter_and_space_and_leaves_other_keys_alone(show):
    page = show(trained())
    page.evaluate("addEventListener('keydown', (e) => e.defaultPrevented && taken.push(e.key))")
    page.evaluate("taken = []")
    page.click("#holders tbody tr")
    for key in ("ArrowDown", "Control+c", "PageUp", "Enter", "Space", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("taken") == ["Enter", " "]
    expect(page.locator(".stack button")).to_be_focused()
    page.keyboard.press("Enter")
    assert focused(page) == "timeline"


def test_the_timelines_keys_cross_a_long_trace_and_reach_every_event(show):
    snapshot = Gpu().build_model().train(100).snapshot()
    page, [device] = show(snapshot), analyse(snapshot)
    page.focus("#timeline")
    stride = (device.event_count + 1) // 100
    for key, tick in (
        ("Home", 0),
        ("ArrowRight", stride),
        ("Shift+ArrowLeft", stride - 1),
        ("Home", 0),
        ("PageDown", device.step_ends[0]),
        ("PageDown", device.step_ends[1]),
        ("PageUp", device.step_ends[0]),
        ("End", device.event_count),
    ):
        page.keyboard.press(key)
        assert event(page) == tick, key
    page.keyboard.press("+")
    expect(page.locator("#zoom-reset")).to_be_enabled()


def test_streams_can_be_told_apart_and_their_order_is_not_kept_for_lines(show):
    page = show(on_three_streams())
    page.click("#table-rows >> text=Blocks")
    page.click("th >> text=Stream")
    assert column(page, 4) == [f"stream 0x55d0c8a3b2{n}0" for n in range(3)]
    is_cut = "cells => cells.some(cell => cell.scrollWidth > cell.clientWidth)"
    assert not page.locator("#holders td").evaluate_all(is_cut)
    page.click("#table-rows >> text=Lines")
    assert column(page, 5) == ["16.0 MiB", "14.0 MiB", "12.0 MiB"]
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Held")
    page.click("text=By stream")
    areas = [pixels(page, "#segments", f"line-{stream}") for stream in range(3)]
    assert [42 * area / sum(areas) for area in areas] == pytest.approx([12, 14, 16], abs=0.2)


def test_the_filter_shows_only_the_bytes_that_match(show):
    gpu, library = Gpu(), f"{TORCH}/../transformers"
    gpu.build_model(stack(f"{TORCH}/nn/modules/linear.py:106:__init__", 2))
    for size, inner in ((40, "activations.py:6:gelu"), (20, "loss.py:9:cross_entropy")):
        gpu.allocate(size, stack(f"{library}/{inner}", f"{TORCH}/nn/modules/module.py:1:_call", 2))
    page = show(gpu.snapshot())
    for words, size in (("cross_entropy", 20), ("loss.py:9", 20), ("parameters", 26), ("", 86)):
        page.fill("#filter", words)
        assert column(page, 5) == [f"{size}.0 MiB"], words
    page.fill("#filter", "gelu")
    expect(page.locator("#matched")).to_have_text("40.0 MiB of 86.0 MiB match")


def test_a_long_name_is_copied_whole_and_keeps_its_size_beside_it_on_a_phone(show):
    gpu, name = Gpu(), "experiments/a_long_name_for_the_rank3_training_script.py"
    gpu.allocate(12, stack(f"{name}:7:main"))
    page = show(gpu.snapshot())
    page.set_viewport_size(PHONE)
    selected = "each => (getSelection().selectAllChildren(each), String(getSelection()))"
    for part in ("#peak-lines .code", "#holders .code"):
        assert page.locator(part).first.evaluate(selected) == f"{name}:7 main"
    line, held = (page.locator(f"[data-title={t}]").bounding_box() for t in ("Line", "Held"))
    assert line["y"] == held["y"]
    assert line["x"] + line["width"] <= held["x"] <= PHONE["width"] - held["width"]
    tab_through(page)


def test_growth_too_small_to_change_the_total_is_not_said_to_raise_it(show):
    card = show(trained(leak=0.001)).locator("#findings article", has_text="train.py:9")
    expect(card).to_contain_text("One line grows by 1.50 KiB each step")
    expect(card).to_contain_text("between steps stayed at about 78.0 MiB.")


def test_two_fingers_zoom_the_timeline(show):
    page = show(trained())
    page.locator("#timeline").scroll_into_view_if_needed()
    box, touches = page.locator("#timeline").bounding_box(), page.context.new_cdp_session(page)
    expect(page.locator("#zoom-reset")).to_be_disabled()
    for kind, reach in (("touchStart", 40), ("touchMove", 100), ("touchMove", 200)):
        fingers = [{"x": 650 + side * reach, "y": box["y"] + 80} for side in (-1, 1)]
        touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    expect(page.locator("#zoom-reset")).to_be_enabled()


def test_a_zoomed_flame_graph_has_a_way_back(show):
    page = show(trained())
    expect(page.locator("#flame-reset")).to_be_hidden()
    page.locator("#flame").get_by_text("forward").first.click()
    page.click("#flame-reset")
    expect(page.locator("#flame-reset")).to_be_hidden()
