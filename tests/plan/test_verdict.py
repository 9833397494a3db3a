"""The verdict's rules, on evidence made to order."""

import io
import json

import pytest

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import History
from torchkeel.gpu_allocator.out_of_memory import Shortage
from torchkeel.gpu_allocator.snapshots import snapshot
from torchkeel.hardware.catalog import device_profiles, find_profile
from torchkeel.plan.allowances import context_allowance
from torchkeel.plan.evidence import CardEvidence, Evidence, Outcome, Stop
from torchkeel.plan.verdict import judge
from torchkeel.plan.views.as_json import plan_json
from torchkeel.plan.views.terminal import show_plan
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu import Guess, Overflow, Unsupported
from torchkeel.virtual_gpu.state.findings import Note

GIB = 1 << 30
CARD = find_profile("l4")
TOTAL = CARD.total_memory
LINE = Frame("train.py", 7, "main")
SIZE_GUESS = Guess("size", "nonzero at its upper bound", LINE, LINE, 1)


def evidence(peak=GIB, peak_reserved=None, snapshot=None, overflows=(), **fields):
    usual = {"pid": 1, "program": "train.py", "rank": None, "is_final": True}
    training = {"steps": 5, "has_optimizer": True}
    card = CardEvidence(0, peak, peak_reserved or peak, snapshot, [], overflows=list(overflows))
    return Evidence(**usual | training | {"cards": [card] if peak else []} | fields)


def overflow(*, raised=True, guessed=False):
    shortage = Shortage("cuda", 0, 30 * GIB, 30 * GIB, TOTAL, GIB, None, GIB, GIB, 0, False)
    return Overflow(shortage.message(), shortage, LINE, guessed, raised)


def unsupported(*, raised):
    return Unsupported("mylib::op", "it has no fake implementation", LINE, raised, 1)


def planned(*seen, by="steps", status=None):
    """The JSON, with the terminal's text as "text"."""
    change = {"action": "delete", "path": "/data/old.pt"} if by == "file" else {}
    stop = Stop(by if status is None else "exit", **change)
    plan = judge(Outcome(stop, status, list(seen)), CARD)
    result = plan_json(plan)
    show_plan(plan, text := io.StringIO(), verbose=True)
    codes = [reason["code"] for reason in result["reasons"]]
    extra = {"text": " ".join(text.getvalue().split()), "summary": (result["verdict"], *codes)}
    return json.loads(json.dumps(result)) | extra


def test_headroom_is_what_the_reserve_and_the_allowances_leave():
    result = planned(evidence(peak_reserved=2 * GIB, cudnn_call_bytes=GIB))
    [device] = result["devices"]
    assert result["summary"] == ("fits",)
    assert [each["name"] for each in device["allowances"]] == ["context", "cudnn"]
    assert device["headroom_bytes"] == TOTAL - 3 * GIB - context_allowance(CARD).typical
    assert "The verdict covers only those steps." in result["text"]


@pytest.mark.parametrize(
    ("seen", "ending", "summary"),
    [
        (evidence(TOTAL - GIB // 2), {}, ("cannot_tell", "margin")),
        (evidence(TOTAL - 2 * GIB), {}, ("fits",)),
        (evidence(TOTAL - 2 * GIB, cudnn_call_bytes=GIB), {}, ("cannot_tell", "margin")),
        (evidence(TOTAL - 2 * GIB, nccl_groups=1), {}, ("cannot_tell", "margin")),
        (evidence(0), {}, ("cannot_tell", "gpu_unused")),
        (evidence(0), {"status": 1}, ("failed", "failed")),
        (evidence(idle_optimizers=[LINE]), {}, ("cannot_tell", "optimizer_never_stepped")),
        (evidence(idle_optimizers=[LINE]), {"status": 1}, ("failed", "failed")),
        (evidence(steps=0, has_optimizer=False), {"by": "file"}, ("cannot_tell", "too_early")),
        (evidence(steps=0, has_optimizer=False), {"status": 0}, ("fits",)),
        (evidence(steps=2), {"by": "file"}, ("fits",)),
        (evidence(steps=1), {"by": "file"}, ("cannot_tell", "one_step")),
        (evidence(steps=1), {"by": "signal"}, ("cannot_tell", "one_step")),
        (evidence(steps=1), {}, ("cannot_tell", "one_step")),
        (evidence(steps=1), {"status": 0}, ("fits",)),
        (
            evidence(overflows=[overflow()], steps_since_overflow=1),
            {"by": "checkpoint"},
            ("cannot_tell", "one_step"),
        ),
        (evidence(is_final=False), {"status": 0}, ("cannot_tell", "lost")),
        (evidence(is_final=False), {"status": -11}, ("failed", "failed")),
        (evidence(died_of="another_error"), {"status": 0}, ("failed", "failed")),
        (evidence(guesses=[SIZE_GUESS]), {}, ("fits",)),
    ],
)
def test_doubts_and_failures(seen, ending, summary):
    assert planned(seen, **ending)["summary"] == summary


@pytest.mark.parametrize(
    ("raised", "status", "summary"),
    [
        (True, 1, ("cannot_tell", "unsupported")),
        (True, 0, ("cannot_tell", "unsupported")),
        (False, 0, ("cannot_tell", "unsupported")),
        (False, 1, ("failed", "failed", "unsupported")),
    ],
)
def test_an_unsupported_call_is_named_even_if_the_program_swallows_it(raised, status, summary):
    result = planned(evidence(unsupported=[unsupported(raised=raised)]), status=status)
    assert result["summary"] == summary
    assert "mylib::op, at train.py:7" in result["text"]


@pytest.mark.parametrize(
    ("fields", "status", "summary"),
    [
        ({"died_of": "out_of_memory"}, 1, ("does_not_fit", "out_of_memory")),
        ({"died_of": "out_of_memory"}, 0, ("does_not_fit", "out_of_memory")),
        ({}, 0, ("does_not_fit", "out_of_memory")),
        ({"steps_since_overflow": 2}, 0, ("fits",)),
        ({"steps_since_overflow": 2, "died_of": "another_error"}, 1, ("failed", "failed")),
    ],
)
def test_running_out_of_memory_counts_unless_the_program_recovers(fields, status, summary):
    result = planned(evidence(overflows=[overflow()], **fields), status=status)
    assert result["summary"] == summary
    assert result["cards_that_would_do"] is None


def test_an_overflow_that_rests_on_a_guessed_size_proves_nothing():
    seen = evidence(overflows=[overflow(guessed=True)], guesses=[SIZE_GUESS])
    assert planned(seen, status=1)["summary"] == ("cannot_tell", "guessed_size")


def test_an_overflow_proves_nothing_where_the_real_run_may_need_less():
    seen = evidence(overflows=[overflow()], notes=[Note("eager", "It ran eagerly.", LINE, True)])
    assert planned(seen, status=1)["summary"] == ("cannot_tell", "overestimate")


@pytest.mark.parametrize(
    ("seen", "ending"),
    [
        (evidence(), {"status": 1}),
        (evidence(steps=1), {"by": "file"}),
        (evidence(is_final=False), {"status": 0}),
        (evidence(idle_optimizers=[LINE]), {}),
        (evidence(unsupported=[unsupported(raised=True)]), {"status": 1}),
        (evidence(overflows=[overflow()]), {"status": 1}),
    ],
)
def test_a_plan_that_did_not_finish_shows_no_headroom(seen, ending):
    result = planned(seen, **ending)
    assert result["devices"][0]["headroom_bytes"] is result["cards_that_would_do"] is None
    assert "Headroom" not in result["text"]


def test_each_card_of_a_process_has_its_own_verdict():
    cards = [CardEvidence(0, GIB, GIB), CardEvidence(1, 30 * GIB, 30 * GIB)]
    cards[1].overflows.append(overflow(raised=False))
    result = planned(evidence(cards=cards))
    verdicts = [(device["device"], device["verdict"]) for device in result["devices"]]
    assert verdicts == [(1, "does_not_fit"), (0, "fits")]
    assert "Doesn't fit on 2 x l4" in result["text"]
    assert "On cuda:1, train.py:7" in result["text"]


def test_going_on_past_the_card_names_the_cards_that_have_room():
    seen = evidence(30 * GIB, overflows=[overflow(raised=False)], steps_since_overflow=5)
    result = planned(seen)
    cards = [find_profile(name) for name in result["cards_that_would_do"]]
    assert result["summary"] == ("does_not_fit", "out_of_memory")
    assert cards == sorted(cards, key=lambda card: card.total_memory)
    assert all(card.total_memory > 31 * GIB for card in cards)
    assert find_profile("a100-40gb") in cards
    assert find_profile("v100-32gb") not in cards  # it has the memory, but not bfloat16
    assert "it needs about 30.2 GiB" in result["text"]


def test_a_card_that_is_full_of_cache_is_not_a_close_call():
    allocator = CachingAllocator(Driver(TOTAL))
    allocator.record_history(History())
    first = 10 * GIB
    allocator.free(allocator.malloc(first))
    allocator.malloc(TOTAL - first - GIB // 2)
    seen = evidence(
        allocator.allocated.peak,
        peak_reserved=allocator.reserved.peak,
        snapshot=snapshot(allocator),
    )
    assert seen.cards[0].peak_reserved > TOTAL - GIB
    assert planned(seen)["summary"] == ("fits",)


@pytest.mark.parametrize(
    ("second", "summary"),
    [
        ({"weights_since": 5, "until": 15}, ("cannot_tell", "shared_card")),
        ({"weights_since": 11, "until": 15}, ("fits",)),
        ({"weights_since": 5, "until": 15, "rank": 1}, ("fits",)),
    ],
)
def test_processes_share_the_card_unless_they_take_turns_or_are_ranks(second, summary):
    first = evidence(15 * GIB, weights_since=1, until=10)
    result = planned(first, evidence(15 * GIB, pid=2, **second))
    assert (result["summary"], len(result["devices"])) == (summary, 2)


def test_users_text_stays_text():
    line = Frame("[red]a\x1b[2J.py", 1, "\udcff")
    text = planned(evidence(guesses=[Guess("value", "x", line, line, 1)], compiled_at=[line]))[
        "text"
    ]
    assert text.count(r"[red]a\x1b[2J.py:1 in \udcff") == 2
    assert "\x1b" not in text


@pytest.mark.parametrize("card", [card for card in device_profiles() if card.backend == "cuda"])
def test_each_cards_context_is_a_range(card):
    _, low, typical, high = context_allowance(card)
    assert 0 < low < typical < high < card.total_memory // 3
