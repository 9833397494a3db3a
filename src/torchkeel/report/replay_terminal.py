"""Prints a replay, from the same plain data as the JSON result."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from torchkeel.base.sizes import format_size
from torchkeel.report.console import console_for, plain
from torchkeel.report.wording import place
from torchkeel.snapshots.model import Frame

Description = Mapping[str, Any]

_STYLES = {"fits": "bold green", "cannot_tell": "bold yellow", "does_not_fit": "bold red"}
_ROWS = (
    ("Peak allocated", "peak_allocated_bytes", format_size),
    ("Peak reserved", "peak_reserved_bytes", format_size),
    ("Segments requested", "num_device_alloc", "{:,}".format),
    ("Flushes to make room", "num_alloc_retries", "{:,}".format),
)


def show_replay(result: Description) -> None:
    with console_for() as console:
        if result["tuning"]:
            _show_tuning(console, result["tuning"])
        for number, device in enumerate(result["devices"]):
            if number or result["tuning"]:
                console.print()
            _show_device(console, device, result["settings"])


def _show_device(console: Console, device: Description, settings: str) -> None:
    name = f"{device['allocator']}:{device['index']}"
    console.print(plain(f"{name}: {_answer(device)}", _STYLES.get(device["verdict"], "bold")))
    if device["out_of_memory"]:
        for line in _failure_lines(device["out_of_memory"], device["addresses_total"]):
            console.print(Padding(plain(line), (0, 2), expand=False))
    console.print(Padding(_comparison(device), (1, 2), expand=False))
    facts = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    if device["what_if"]:
        facts.add_row("Replayed with", plain(_named(settings)))
    facts.add_row("Recorded with", plain(_named(device["as_recorded"]["settings"])))
    facts.add_row("Model check", plain(_fidelity(device)))
    for note in device["notes"]:
        facts.add_row("Note", plain(note))
    console.print(Padding(facts, (0, 2), expand=False))


def _answer(device: Description) -> str:
    peak, verdict = device["peak_reserved_bytes"], device["verdict"]
    if verdict == "cannot_tell":
        return f"can't tell: {device['doubt']}."
    if verdict == "does_not_fit":
        if device["out_of_memory"] and not device["what_if"]:
            return "runs out of memory, as it did when it was recorded."
        return f"doesn't fit in {_room(device)}."
    if not device["what_if"]:
        return f"reserves {format_size(peak)} at its peak."
    if verdict == "fits" and not device["capacity_inferred"]:
        spare = (device["limit_bytes"] or device["capacity_bytes"]) - peak
        return f"the trace fits in {_room(device)}, with {format_size(spare)} to spare."
    within = f" It fits in {_room(device)}." if verdict == "fits" else ""
    return f"would reserve {format_size(peak)} at its peak, {_change(device)}.{within}"


def _room(device: Description) -> str:
    if device["capacity_bytes"] is None:
        return "any device"
    room = format_size(device["capacity_bytes"])
    if device["profile"]:
        room = f"the {room} of {device['profile']}"
    elif device["capacity_inferred"]:
        room = f"the {room} that the program had"
    if device["limit_bytes"] is not None:
        room = f"{format_size(device['limit_bytes'])}, the fraction allowed of {room}"
    return room


def _change(device: Description) -> str:
    before, after = device["as_recorded"]["peak_reserved_bytes"], device["peak_reserved_bytes"]
    rival, repacked = "recorded", device["repacked"]
    if repacked and not repacked["out_of_memory"] and repacked["peak_reserved_bytes"] < before:
        rival, before = "the recorded settings from the same start", repacked["peak_reserved_bytes"]
    if before == after:
        return f"the same as {rival}"
    difference, direction = abs(after - before), "more" if after > before else "less"
    return f"{format_size(difference)} ({difference / max(before, 1):.1%}) {direction} than {rival}"


def _failure_lines(failure: Description, total: int) -> Iterator[str]:
    done, site = failure["after_allocations"], failure["site"]
    when = "before the trace starts" if done is None else f"after {done:,} of {total:,} allocations"
    yield f"A request for {format_size(failure['requested_bytes'])} fails {when}."
    if site:
        yield f"It comes from {place(Frame(**site))}."
    allocated = format_size(failure["allocated_bytes"])
    unused = format_size(failure["reserved_bytes"] - failure["allocated_bytes"])
    if failure["cause"] == "other_limit":
        yield "The device had room, so another limit refused it, probably a memory fraction."
    elif failure["cause"] == "too_much_live":
        yield f"Too much is live: with {allocated} allocated, there is no room for it."
    else:
        yield (
            f"The cause is fragmentation: {allocated} is allocated, and {unused} more is reserved "
            "in pieces that it can't use."
        )


def _comparison(device: Description) -> Table:
    runs = {"As recorded": device["as_recorded"]}
    repacked = device["repacked"]
    if repacked and repacked["peak_reserved_bytes"] != device["as_recorded"]["peak_reserved_bytes"]:
        runs["Repacked only"] = repacked
    if device["what_if"]:
        runs["This replay"] = device
    columns = [
        Column(f"{title}\n(until it fails)" if run["out_of_memory"] else title, justify="right")
        for title, run in runs.items()
    ]
    table = Table("", *columns, box=None, pad_edge=False, show_header=len(runs) > 1)
    for title, key, write in _ROWS:
        table.add_row(title, *(write(run[key]) for run in runs.values()))
    return table


def _fidelity(device: Description) -> str:
    recorded = device["as_recorded"]
    text = f"{device['addresses_matched']:,} of {device['addresses_total']:,} addresses match"
    in_trace = recorded["peak_reserved_in_trace_bytes"]
    if in_trace is None:
        return text
    if in_trace == recorded["peak_reserved_bytes"]:
        return f"{text}, and the peak reserved"
    return f"{text}; the real peak reserved was {format_size(in_trace)}"


def _show_tuning(console: Console, tuning: Description) -> None:
    trials, saving = tuning["trials"], tuning["saving_bytes"]
    if trials[0]["runs_out_of_memory"]:
        console.print("It runs out of memory with every setting tried.", style="bold red")
    elif not tuning["improves"]:
        console.print("No setting tried does better than the current one:", style="bold")
    elif saving is None:
        console.print("This setting gets past the out-of-memory error:", style="bold green")
    elif saving:
        share = saving / (saving + trials[0]["peak_reserved_bytes"])
        gain = f"{format_size(saving)} ({share:.1%}) of the peak reserved"
        console.print(f"This setting saves {gain}:", style="bold green")
    else:
        console.print(
            "This setting reserves as much, but flushes the cache less often:", style="bold"
        )
    if not trials[0]["runs_out_of_memory"]:
        assignment = f"PYTORCH_ALLOC_CONF={shlex.quote(tuning['best'])}"
        console.print()
        console.print(plain(f"  {assignment}", "bold"), soft_wrap=True)

    numbers = (
        Column(title, justify="right", no_wrap=True) for title in ("Peak reserved", "Flushes")
    )
    table = Table(*numbers, Column("Settings", overflow="fold"), box=None, pad_edge=False)
    for trial in trials:
        peak = (
            "out of memory"
            if trial["runs_out_of_memory"]
            else format_size(trial["peak_reserved_bytes"])
        )
        name = _named(trial["settings"]) + (" (current)" if trial["current"] else "")
        table.add_row(peak, f"{trial['num_alloc_retries']:,}", plain(name))
    console.print(Padding(table, (1, 2, 0, 2), expand=False))


def _named(settings: str) -> str:
    return settings or "default settings"
