"""The lines that hold memory, as plain text for error messages and verdicts."""

from torchkeel.analysis.moments import Holder
from torchkeel.analysis.origins import Kind
from torchkeel.base.sizes import format_size
from torchkeel.report import wording


def holders_text(holders: list[Holder], count: int = 5) -> str:
    """A row for each of the first holders, and one for the rest."""
    rows = [f"{format_size(holder.bytes):>10}  {_describe(holder)}" for holder in holders[:count]]
    if rest := holders[count:]:
        total = format_size(sum(holder.bytes for holder in rest))
        rows.append(f"{total:>10}  {wording.count(len(rest), 'other line')}")
    return "\n".join(rows)


def _describe(holder: Holder) -> str:
    kind = next(iter(holder.kinds))
    mostly = "mostly " if len(holder.kinds) > 1 else ""
    what = "" if kind is Kind.UNKNOWN else f", {mostly}{wording.kind_name(kind)}"
    return f"{wording.place(holder.site)} ({wording.count(holder.blocks, 'block')}{what})"
