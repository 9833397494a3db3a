"""Judges a server. It takes all the memory that it may, so the question is whether it starts."""

from collections.abc import Iterator

from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Reason, Verdict
from torchkeel.serving.result import Server


def from_server(server: Server) -> Iterator[Reason]:
    spare = server.spare_bytes
    is_close = spare is not None and abs(spare) < server.doubt_bytes
    doubt = f"what it takes outside PyTorch may be off by {size(server.doubt_bytes)}"
    if server.refusal and is_close:
        text = f"It lacks only {size(abs(spare or 0))}, and {doubt}. It says: {server.refusal}"
        yield Reason(Verdict.CANNOT_TELL, "overestimate", text)
    elif server.refusal:
        yield Reason(Verdict.DOES_NOT_FIT, "server_refused", f"It says: {server.refusal}")
    elif not server.has_started:
        yield Reason(Verdict.CANNOT_TELL, "too_early", "The server never finished starting.")
    elif is_close:
        text = f"It starts with only {size(spare or 0)} to spare, and {doubt}."
        yield Reason(Verdict.CANNOT_TELL, "margin", text)
