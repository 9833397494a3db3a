"""`--hungriest`. Peaks travel as properties of reports, which reach xdist and JUnit too."""

from typing import Any

import pytest

from torchkeel.base.sizes import format_size
from torchkeel.base.text import printable

_PROPERTY = "peak_tensor_bytes:"


def note_peak(item: pytest.Item, device: str, peak: int) -> None:
    item.user_properties.append((_PROPERTY + device, peak))


class Hungriest:
    def __init__(self, count: int) -> None:
        if count < 0:
            raise pytest.UsageError("--hungriest takes a number of tests, or 0 for all of them")
        self._count = count
        self._peaks: dict[tuple[str, str], Any] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, peak in report.user_properties:
            if str(name).startswith(_PROPERTY) and peak:
                self._peaks[report.nodeid, name.removeprefix(_PROPERTY)] = peak

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_sep("=", "hungriest tests, by peak tensor memory")
        ranking = sorted(self._peaks.items(), key=lambda entry: (-entry[1], entry[0]))
        for (test, device), peak in ranking[: self._count or None]:
            terminalreporter.write_line(f"{format_size(peak):>9}  {device:6}  {printable(test)}")
        if not ranking:
            terminalreporter.write_line("no test allocated a tensor")
