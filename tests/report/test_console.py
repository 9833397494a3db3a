import io

import pytest

from mock_snapshot import Gpu, stack
from torchkeel.cli import main
from torchkeel.snapshots.writing import save


@pytest.mark.parametrize("command", ["devices mine", "report job.pickle", "replay job.pickle"])
def test_a_terminal_that_knows_only_ascii(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile = 'format_version = 1\ndevices.mine = { based_on = "t4", note = "Zoë" }'
    (tmp_path / "cards.toml").write_text(profile, encoding="utf-8")
    monkeypatch.setenv("TORCHKEEL_DEVICES", "cards.toml")
    gpu = Gpu(100)
    for _ in range(2):
        gpu.allocate(60, stack("Zoë.py:1:main"))
    save(gpu.snapshot(), "job.pickle")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(command.split())
    terminal.seek(0)
    assert r"Zo\xeb" in terminal.read()
