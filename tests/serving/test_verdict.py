"""A server's verdict and its words, from the evidence that an engine would leave."""

import dataclasses
import io

import pytest

from torchkeel.hardware.catalog import find_profile
from torchkeel.plan.evidence import CardEvidence, Evidence, Outcome, Stop
from torchkeel.plan.search.result import Row, Search
from torchkeel.plan.verdict import judge
from torchkeel.plan.views import as_json, page, terminal
from torchkeel.serving.result import Load, Server, Spread

GIB = 1 << 30
LOAD = Load(300, 0, 5, 5, 1000, Spread(0.3, 0.2, 1.5), Spread(0.02, 0.01, 0.09), 40, 0, False)


def judged(card="l4", price=None, **figures):
    server = Server("vllm", 8192, 256, weights_bytes=15 * GIB, doubt_bytes=GIB // 4, **figures)
    evidence = Evidence(1, "vllm", 0, True, 2, [CardEvidence(0, 20 * GIB, 20 * GIB)], server=server)
    ending = (Stop("served"), None) if server.has_started else (Stop("exit"), 1)
    return judge(Outcome(*ending, [evidence]), find_profile(card), price)


def started(spare=4 * GIB, **more):
    cache = {"kv_cache_bytes": 5 * GIB, "kv_cache_tokens": 45_056, "max_concurrency": 5.5}
    return judged(has_started=True, spare_bytes=spare, **cache, **more)


def shown(show, result):
    show(result, file := io.StringIO())
    return " ".join(file.getvalue().split())


def test_a_server_that_starts_tells_its_cache_its_times_and_its_cost(tmp_path):
    plan = started(price=0.9, load=LOAD)
    page.write_plan_page(plan, str(tmp_path / "plan.html"))
    for text in (shown(terminal.show_plan, plan), (tmp_path / "plan.html").read_text()):
        assert "starts on 2 x l4, with room for 5 requests of 8,192 tokens at once." in text
        assert "45,056 tokens" in text
        assert "99% within 1.5 s" in text
    result = as_json.plan_json(plan)
    assert (result["verdict"], result["cards_that_would_do"]) == ("fits", None)
    # Two cards cost 1.80 an hour, in which they make 3.6 million tokens.
    assert result["server"]["load"]["cost_per_million_tokens"] == pytest.approx(0.5)
    assert result["server"]["load"]["first_token_seconds"]["p99"] == 1.5


def test_a_refusal_for_memory_does_not_fit_and_any_other_failure_has_no_verdict():
    plan = judged(refusal="Too long.", longest_length=4096, spare_bytes=-GIB)
    assert [(each.verdict, each.code) for each in plan.reasons] == [
        ("does_not_fit", "server_refused")
    ]
    assert "Too long. The longest length with which it would start is about 4,096." in shown(
        terminal.show_plan, plan
    )
    assert judged().verdict == "failed"


def test_within_the_error_of_the_allowances_it_cannot_tell():
    assert started(spare=GIB // 8).verdict == "cannot_tell"
    assert judged(refusal="Too long.", spare_bytes=-GIB // 8).verdict == "cannot_tell"


def test_a_search_ranks_only_the_servers_that_keep_up():
    behind = dataclasses.replace(LOAD, is_overloaded=True, served_per_second=2)
    quick = dataclasses.replace(LOAD, between_tokens_seconds=Spread(0.01, 0.01, 0.01))
    plans = [
        started(card="l4", price=0.1, load=behind),
        started(card="l40s", price=1, load=LOAD),
        started(card="h100", price=3, load=quick),
    ]
    assert "The queue grows without end: 5 requests arrive each second, and it serves 2." in shown(
        terminal.show_plan, plans[0]
    )
    search = Search(tuple(Row({}, plan, (), "") for plan in plans), None)
    result = as_json.search_json(search)
    assert (result["cheapest"], result["fastest"]) == (1, 2)
    assert "The cheapest of them is l40s." in shown(terminal.show_search, search)
