"""All that the terminal and the page say about a server. It is plain text."""

from collections.abc import Iterator

from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.views.timing import duration, money
from torchkeel.report.wording import count
from torchkeel.serving.result import Load, Server, Spread

Rows = list[tuple[str, str, str]]  # a label, a figure and a remark


def headline(plan: Plan, server: Server) -> str:
    cards = f"{plan.card_count} x {plan.card.name}" if plan.card_count > 1 else plan.card.name
    if plan.verdict is Verdict.DOES_NOT_FIT:
        return f"The server doesn't start on {cards}."
    if not plan.fits:
        return f"Can't tell whether the server starts on {cards}."
    if server.max_concurrency is None:
        return f"The server starts on {cards}."
    requests = count(min(int(server.max_concurrency), server.max_requests), "request")
    room = f"with room for {requests} of {server.max_length:,} tokens at once"
    but = ", but it can't keep up" * bool(server.load and server.load.is_overloaded)
    return f"The server starts on {cards}, {room}{but}."


def explanation(plan: Plan, server: Server) -> Iterator[str]:
    yield from (reason.text for reason in plan.reasons)
    if server.longest_length:
        yield f"The longest length with which it would start is about {server.longest_length:,}."
    elif server.weights_bytes is None and plan.devices[0].was_refused:
        yield "Its weights alone don't fit."
    if plan.verdict is Verdict.DOES_NOT_FIT and plan.offers and plan.remedies is None:
        yield "Add --remedies to plan the options that could let it start."
    if load := server.load:
        yield from _about_load(server, load)
    if plan.stop.reason == "served":
        yield "The plan ended when the server was ready. It opened no port."
    elif plan.stop.reason == "signal":
        yield "The plan was interrupted."
    if version := plan.versions.get(server.engine):
        yield f"The answer holds for {server.engine} {version}."


def _about_load(server: Server, load: Load) -> Iterator[str]:
    if load.is_overloaded and load.offered_per_second:
        yield (
            f"The queue grows without end: {_rate(load.offered_per_second)} requests arrive each "
            f"second, and it serves {_rate(load.served_per_second)}. So the time to the first "
            "token keeps rising."
        )
    if load.preemptions:
        yield f"The cache ran full, and {count(load.preemptions, 'request')} had to start again."
    if load.rejected:
        rejected = count(load.rejected, "request")
        yield f"It rejected {rejected} of more than {server.max_length:,} tokens."


def parts(server: Server) -> list[tuple[str, int | None, str]]:
    tokens = f"{server.kv_cache_tokens:,} tokens" if server.kv_cache_tokens else ""
    return [
        ("Weights", server.weights_bytes, ""),
        ("Activations at their peak", server.activation_bytes, ""),
        ("CUDA graphs", server.graph_bytes, "mostly the driver's share, which is an estimate"),
        ("Outside PyTorch", server.allowance_bytes, "an estimate, from the logs of H100s"),
        ("KV cache", server.kv_cache_bytes, tokens),
    ]


def tables(plan: Plan, server: Server) -> Iterator[tuple[str, Rows]]:
    if server.weights_bytes:
        rows = [(label, size(amount), remark) for label, amount, remark in parts(server) if amount]
        title = f"The server's memory{' on each card' * (plan.card_count > 1)}"
        yield title, [*rows, (plan.card.name, size(plan.card.total_memory), "")]
    if load := server.load:
        yield f"Predicted for {count(load.requests, 'request')}", _load_rows(plan, load)


def _load_rows(plan: Plan, load: Load) -> Rows:
    def times(label: str, spread: Spread) -> tuple[str, str, str]:
        return label, duration(spread.median), f"median; 99% within {duration(spread.p99)}"

    rows = [times("To the first token", load.first_token_seconds)]
    if load.between_tokens_seconds:
        rows.append(times("Between tokens", load.between_tokens_seconds))
    at_once = f"for up to {count(load.most_at_once, 'request')} at once"
    rows.append(("Output tokens a second", f"{load.output_tokens_per_second:,.0f}", at_once))
    if (cost := plan.cost_of(load.seconds_per_million)) is not None:
        rows.append(("Cost of a million", money(cost), "output tokens, with their prompts"))
    return rows


def search_cells(plan: Plan) -> list[tuple[str, str]]:
    """The titles and cells of a server's row in a search."""
    server = plan.server if plan.fits else None
    load = server.load if server else None
    cost = plan.cost_of(load.seconds_per_million) if load else None
    gaps = load.between_tokens_seconds if load else None
    wait = "grows" if load and load.is_overloaded else ""
    concurrency = min(server.max_concurrency or 0, server.max_requests) if server else 0
    return [
        ("Cache tokens", f"{server.kv_cache_tokens:,}" if server and concurrency else ""),
        ("Requests at once", f"{int(concurrency):,}" if concurrency else ""),
        ("First token", wait or (duration(load.first_token_seconds.median) if load else "")),
        ("Between tokens", duration(gaps.median) if gaps else ""),
        ("Tokens/s", f"{load.output_tokens_per_second:,.0f}" if load else ""),
        ("Cost of 1M tokens", "" if cost is None else money(cost)),
    ]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
