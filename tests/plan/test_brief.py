"""By default a plan's result fits on a screen, with the verdict first."""

import sys

from plans import line_of, plan

PROGRAM = """
    import torch

    def forward(model, rows):
        return model(torch.ones(rows, 4096, device="cuda"))

    model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(4)]).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1000):
        loss = forward(model, 64).mean()
        loss.backward()
        optimizer.step()
        if loss < 0: print("negative")
        loss.item(), model[0].weight.cpu()
    open("train.log", "w").close()
    """
NOISE = """
    from torchkeel import virtual_gpu
    for number in range(50):
        virtual_gpu.active().findings.note(str(number), "A long note. " * 20)
    """


def brief(folder, source, **settings):
    result = plan(folder, source, verbose=False, **settings)
    lines = result.stderr.splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith(("Fits", "Doesn't", "No v")))
    assert len(lines[start:]) < 30
    assert lines[-1] == "--verbose has the rest."
    return result, "\n".join(lines[:start]), " ".join(" ".join(lines[start:]).split())


def test_it_keeps_the_figures_and_the_guesses_that_matter_however_many_notes_there_are(tmp_path):
    _, before, text = brief(tmp_path, PROGRAM + NOISE)
    assert "Memory" not in before
    assert text.startswith("Fits on t4")
    for part in ("Memory: ", "a step (", "The whole job, 1,000 steps", "train.log were dropped"):
        assert part in text
    assert f":{line_of(tmp_path, 'negative')} in <module>: an unknown bool" in text
    assert "copied to the host" not in text


def test_a_failure_shows_the_users_frames_and_what_held_the_memory(tmp_path):
    source = PROGRAM.replace("forward(model, 64)", "forward(model, 1 << 19)")
    result, trace, text = brief(tmp_path, source)
    files = [line.split('"')[1] for line in trace.splitlines() if line.startswith('  File "')]
    assert [name for name in files if "/torch" in name.removeprefix(str(tmp_path))] == []
    assert "in forward" in trace
    assert "OutOfMemoryError" in trace
    assert f"program.py:{line_of(tmp_path, 'return model')} in forward" in text
    assert (result.returncode, "When the memory ran out" in text) == (3, True)


def test_under_a_launcher_the_site_is_the_frameworks_line(tmp_path):
    package = tmp_path / "site-packages"
    package.mkdir()
    (package / "kit.py").write_text(
        "import torch\ndef main():\n    torch.empty(1 << 40, device='cuda')\n"
    )
    (tmp_path / "bin").mkdir()
    launcher = tmp_path / "bin" / "kit"
    launcher.write_text(f"#!{sys.executable}\nfrom kit import main\nmain()\n")
    launcher.chmod(0o755)
    result = plan(tmp_path, "", program=["--", launcher], env={"PYTHONPATH": str(package)})
    site = result.json["reasons"][0]["site"]
    assert (site["filename"], site["line"]) == (str(package / "kit.py"), 3)
