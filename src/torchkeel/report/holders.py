"""The lines that hold memory, as plain text for error messages and verdicts."""

from collections.abc import Callable

from torchkeel.analysis.devices import DeviceAnalysis, analyse
from torchkeel.analysis.moments import Holder, Moment
from torchkeel.analysis.origins import Kind
from torchkeel.base.sizes import format_size
from torchkeel.report import wording
from torchkeel.snapshot.model import Snapshot


def peak_holders_text(snapshot: Snapshot, count: int = 5) -> str:
    """One row for each of the user's lines that hold the most at the peak."""
    return _by_device(snapshot, count, lambda device: device.peak)


def live_holders_text(snapshot: Snapshot, count: int = 5) -> str:
    """The same for the blocks that were live when the snapshot was taken."""
    return _by_device(snapshot, count, lambda device: device.end)


def holders_text(holders: list[Holder], count: int = 5) -> str:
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


def _by_device(snapshot: Snapshot, count: int, pick: Callable[[DeviceAnalysis], Moment]) -> str:
    devices = analyse(snapshot)
    texts = [holders_text(pick(device).holders, count) for device in devices]
    if len(devices) == 1:
        return texts[0]
    labelled = zip(wording.labels(devices), texts, strict=True)
    return "\n".join(f"{label}:\n{text}" for label, text in labelled if text)
