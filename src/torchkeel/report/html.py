"""The report as one HTML file that needs no network. The page's own files are in page/."""

import json
import os
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from torchkeel.analysis.devices import DeviceAnalysis, analyse, urgency
from torchkeel.analysis.origins import Kind
from torchkeel.base.files import open_whole
from torchkeel.base.sizes import format_size
from torchkeel.base.text import printable
from torchkeel.report import wording
from torchkeel.report.holders import holders_text
from torchkeel.report.markup import Element, to_html
from torchkeel.report.page_data import device_data
from torchkeel.snapshots.model import Snapshot

# Joined into one script, so each may use the names of those before it.
_SCRIPTS = ("common", "trace", "summary", "plot", "timeline", "flame", "table", "segments", "main")


class Section(NamedTuple):
    """One device's part of a page. It is far smaller than its analysis, and can be pickled."""

    label: str
    data: dict[str, Any]
    plain_text: str
    urgency: tuple[bool, int]


class Opening(NamedTuple):
    """What stands above the devices, such as a plan's verdict. It shows without scripts."""

    kind: str  # of the page, for its header
    title: str
    cards: Sequence[Element]


def write_html(snapshots: Sequence[Snapshot], path: str | os.PathLike[str]) -> None:
    write_page([device for snapshot in snapshots for device in analyse(snapshot)], path)


def write_page(devices: Sequence[DeviceAnalysis], path: str | os.PathLike[str]) -> None:
    write_sections(sections_of(devices), path)


def sections_of(devices: Sequence[DeviceAnalysis]) -> list[Section]:
    return [
        section_of(label, device, wording.findings(device))
        for label, device in zip(wording.labels(devices), devices, strict=True)
    ]


def section_of(label: str, device: DeviceAnalysis, findings: list[wording.Finding]) -> Section:
    data, text = device_data(device, findings), _plain_text(device, findings)
    return Section(label, data, text, urgency(device))


def write_sections(
    sections: Sequence[Section], path: str | os.PathLike[str], opening: Opening | None = None
) -> None:
    """There may be no sections if there is an opening."""
    devices = [section.data | {"label": section.label} for section in sections]
    first = max(range(len(sections)), key=lambda n: sections[n].urgency, default=0)
    if opening is None:
        for device in devices:
            source = os.path.basename(device["source"])
            device["title"] = f"{source}: memory report" if source else "Memory report"
        opening = Opening("memory report", devices[first]["title"], [])
    data = {
        "devices": devices,
        "first": first,
        "kindNames": [wording.kind_name(kind) for kind in Kind],
    }
    page = Template(_asset("page.html")).substitute(
        kind=escape(opening.kind),
        title=escape(printable(opening.title)),
        opening="\n".join(map(to_html, opening.cards)),
        style=_asset("style.css"),
        plain_text=escape("\n\n".join(f"{each.label}\n{each.plain_text}" for each in sections)),
        # Without a "<", nothing in the data can end its element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )
    with open_whole(path) as file:
        file.write(page.encode())


def _asset(name: str) -> str:
    return (resources.files("torchkeel.report") / "page" / name).read_text(encoding="utf-8")


def _plain_text(device: DeviceAnalysis, findings: list[wording.Finding]) -> str:
    """For viewers that run no scripts, as those of CI artifacts often don't."""
    peak = f"{wording.peak_title(device)}: {format_size(device.peak_allocated_bytes)}"
    lines = [f"{peak} ({wording.when(device, device.peak)})"]
    lines.append(holders_text(device.peak.holders, 10))
    lines += (f"{finding.title}. {finding.text}" for finding in findings)
    return "\n".join(lines)
