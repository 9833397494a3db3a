"""Prints what `torchkeel devices` found. It takes the same plain data as the JSON result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.table import Column, Table

from torchkeel.base.sizes import format_size
from torchkeel.hardware.platforms import PLATFORMS
from torchkeel.hardware.profile import KINDS
from torchkeel.report.console import console_for, plain

Description = Mapping[str, Any]

_SHORT_FEATURES = {
    "bf16": "bf16",
    "tf32": "tf32",
    "fp8": "fp8",
    "mx_gemm": "mx",
    "flash_attention": "flash",
}
_SUPPORT_STYLES = {"native": "green", "emulated": "yellow", "no": "dim"}
_HUGE_PAGES = {
    "always": "always",
    "madvise": "madvise (for programs that ask, as `torchkeel run` does)",
    "never": "never (switched off in the kernel, so large tensors are slower to create)",
    "unavailable": "unavailable",
}


def show_overview(machine: Description, profiles: Sequence[Description]) -> None:
    with console_for() as console:
        console.print("This machine", style="bold")
        console.print(_facts(_machine_facts(machine)))
        if machine["gpus"]:
            console.print("\nIts GPUs", style="bold")
            console.print(_device_table(machine["gpus"]))
        for backend, platform in PLATFORMS.items():
            cards = [each for each in profiles if each["backend"] == backend]
            console.print(f"\nProfiles: {platform.vendor}", style="bold")
            console.print(_device_table(sorted(cards, key=_by_kind_and_size)))
        console.print(
            "\nMemory is the total that PyTorch reports. `torchkeel devices NAME` tells more.",
            style="dim",
        )


def show_profile(profile: Description) -> None:
    with console_for() as console:
        console.print(plain(f"{profile['name']}: {profile['product']}", "bold"))
        console.print(_facts(_profile_facts(profile)))
        console.print("\nFeatures", style="bold")
        features = _grid(3)
        for name, found in profile["features"].items():
            support = plain(found["support"], _SUPPORT_STYLES[found["support"]])
            features.add_row(name, support, plain(found["reason"]))
        console.print(features)
        if profile["sources"]:
            console.print("\nSources", style="bold")
        for source in profile["sources"]:
            console.print(plain(f"  {source}"), soft_wrap=True)  # an address stays whole


def _machine_facts(machine: Description) -> Iterable[tuple[str, str]]:
    yield "Usable cores", f"{machine['usable_cores']} ({machine['usable_cores_source']})"
    limit = format_size(machine["memory_limit_bytes"])
    yield "Memory limit", f"{limit} ({machine['memory_limit_source']})"
    mode: str = machine["huge_pages"]
    yield "Huge pages", _HUGE_PAGES.get(mode, mode)
    if machine["torch"] is None:
        yield "PyTorch", "can't be imported, so instruction sets and GPUs are unknown"
        return
    yield "Instruction sets", ", ".join(machine["instruction_sets"]) or "none that a gate names"
    yield "PyTorch", machine["torch"]
    products = dict.fromkeys(gpu["product"] for gpu in machine["gpus"])
    yield "GPUs", ", ".join(products) or "none"


def _profile_facts(profile: Description) -> Iterable[tuple[str, str]]:
    total = profile["total_memory_bytes"]
    sharing = ", shared with the host" if profile["is_integrated"] else ""
    yield "Architecture", profile["architecture"]
    yield "Memory", f"{format_size(total)} ({total:,} bytes){sharing}"
    yield "SMs", str(profile["multi_processor_count"] or "unknown")
    yield "Threads per SM", str(profile["max_threads_per_multi_processor"] or "unknown")
    for label, key in (("SM", "multiprocessor"), ("block", "block_optin")):
        size = profile[f"shared_memory_per_{key}_bytes"]
        yield f"Shared memory per {label}", format_size(size) if size else "unknown"
    if profile["price_per_hour"] is not None:
        yield "Price per hour", f"{profile['price_per_hour']:g}"
    extras = {
        "Also called": ", ".join(profile["aliases"]),
        "Estimated": ", ".join(profile["estimated"]),
        "Note": profile["note"],
    }
    yield from ((label, text) for label, text in extras.items() if text)


def _by_kind_and_size(profile: Description) -> tuple[int, int]:
    return [*KINDS, None].index(profile["kind"]), profile["total_memory_bytes"]


def _device_table(devices: Sequence[Description]) -> Table:
    table = Table(
        Column("Name", overflow="fold"),
        "Kind",
        "Arch",
        Column("Memory", justify="right", no_wrap=True),
        Column("SMs", justify="right"),
        "Native features",
        box=None,
        padding=(0, 0, 0, 2),
        header_style="dim",
    )
    for device in devices:
        features = device["features"]
        native = [s for name, s in _SHORT_FEATURES.items() if features[name]["support"] == "native"]
        about = "about " if "total_memory" in device["estimated"] else ""
        table.add_row(
            plain(device["name"]),
            device["kind"] or "",
            plain(device["architecture"]),
            about + format_size(device["total_memory_bytes"]),
            str(device["multi_processor_count"] or "?"),
            " ".join(native) or "-",
        )
    return table


def _facts(facts: Iterable[tuple[str, str]]) -> Table:
    table = _grid(2)
    for label, text in facts:
        table.add_row(plain(label, "dim"), plain(text))
    return table


def _grid(columns: int) -> Table:
    folding = (Column(overflow="fold") for _ in range(columns))
    return Table(*folding, box=None, show_header=False, padding=(0, 0, 0, 2))
