"""How a card's memory is spent, in the words that the terminal and the page share."""

from collections.abc import Iterator

from torchkeel.analysis.moments import Moment
from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, PlannedDevice, Verdict
from torchkeel.plan.views import wording
from torchkeel.report.wording import count, when


def used_devices(plan: Plan) -> list[PlannedDevice]:
    used = (device for device in plan.devices if device.peak_reserved_bytes)
    return sorted(used, key=lambda each: each.device)


def host_memory(plan: Plan) -> str | None:
    if not (used_devices(plan) and plan.host_memory_bytes):
        return None
    whose = "this rank" if plan.world_size else "the process"
    return f"about {size(plan.host_memory_bytes)} for {whose} (an estimate)"


def has_several_cards(plan: Plan) -> bool:
    return len({device.device for device in plan.devices}) > 1


def title(plan: Plan, device: PlannedDevice) -> str:
    if len(plan.devices) == 1:
        return f"Memory of {wording.rank_name(plan)}" if plan.world_size else "Memory"
    if len({each.pid for each in plan.devices}) == 1:
        return f"Memory of {plan.card.device_type}:{device.device}"
    rank = "" if device.rank is None else f", rank {device.rank}"
    card = f" on {plan.card.device_type}:{device.device}" if has_several_cards(plan) else ""
    return f"Memory of {device.program} (process {device.pid}{rank}){card}"


def shown_moment(plan: Plan) -> tuple[str, str, Moment] | None:
    """The moment whose holders explain the verdict, with its name and when it was."""
    device = plan.devices[0]
    if not (analysis := device.analysis) or (plan.lone_server and not device.was_refused):
        return None
    has_failed = device.was_refused and not plan.fits and analysis.out_of_memory
    moment = analysis.out_of_memory[-1].moment if has_failed else analysis.peak
    which = f" of {plan.card.device_type}:{analysis.device}" if has_several_cards(plan) else ""
    name = f"When the memory{which} ran out" if has_failed else f"At the peak{which}"
    return (name, when(analysis, moment), moment) if moment.allocated_bytes else None


def when_measured(device: PlannedDevice) -> str:
    """Empty if its peaks are those of the whole job."""
    if device.was_refused and device.verdict is not Verdict.FITS:
        return "until it ran out"
    return "so far" if device.headroom_bytes is None else ""


def rows(plan: Plan, device: PlannedDevice) -> Iterator[tuple[str, str, str]]:
    """A label, a size and a remark."""
    headroom = device.headroom_bytes
    yield "Peak allocated", size(device.peak_allocated_bytes), when_measured(device)
    yield "Peak reserved", size(device.peak_reserved_bytes), ""
    platform = plan.card.platform
    labels = {
        "context": f"{platform.runtime} context",
        "cudnn": f"{platform.convolutions} workspaces",
        "nccl": f"{platform.collectives} buffers",
        "server": "The server, outside PyTorch",
    }
    for each in device.allowances:
        spread = f"an allowance: from {size(each.low)} to {size(each.high)}"
        if each.name == "nccl":
            spread += f", for {count(device.nccl_groups, 'group')}"
        yield f"+ {labels[each.name]}", size(each.typical), spread
    if device.out_of_memory and plan.shortfall and headroom is not None:
        yield "The whole job needs", size(device.needed_bytes), ""
    yield plan.card.name, size(plan.card.total_memory), ""
    if headroom is None or (device.was_refused and not plan.shortfall):
        return
    if headroom >= 0:
        yield "Headroom", size(headroom), ""
    elif device.verdict is Verdict.FITS:
        yield "Headroom", "none", "the allocator gives up cache to make room"
    else:
        yield "Short by", size(-headroom), ""
