"""The time of the whole job: what a plan skips counts as much as if it had run."""

import pytest

from plans import plan

PROGRAM = """
    import sys, time, torch
    from torch import nn
    from torch.utils.data import DataLoader

    with torch.device("cuda"):
        model = nn.Sequential(nn.Embedding(8, 2048), nn.Linear(2048, 2048))
    optimizer = torch.optim.SGD(model.parameters())

    def train(batch):
        model(batch.cuda()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    """
EPOCHS = """
    lengths = sorted((int(64 * 1.05**n) for n in range(70)), reverse=sys.argv[1] == "falling")
    data = DataLoader([torch.zeros(16, n, dtype=torch.long) for n in lengths], batch_size=None)
    step = 0
    for epoch in range(12):
        for batch in data:
            train(batch)
            step += 1
            if step % 10 == 0: print(step)
            if step % 100 == 0:
                with torch.no_grad():
                    for _ in range(60):
                        model(torch.zeros(16, 2000, dtype=torch.long, device="cuda"))
    """


@pytest.mark.slow
def test_a_shortened_job_takes_as_long_as_the_whole_in_any_order(tmp_path):
    def planned(order, *options):
        program = ("program.py", order)
        return plan(tmp_path, PROGRAM + EPOCHS, "--price", "t4=3.6", *options, program=program).json

    whole = planned("rising", "--steps", "all")
    assert whole["job"]["steps"] == whole["steps"] == 12 * 70
    assert whole["job"]["cost"] == pytest.approx(whole["job"]["seconds"] / 1000)
    rising, falling = planned("rising"), planned("falling")
    for each in (rising, falling):
        assert each["steps"] < 200
        assert each["job"] == pytest.approx(whole["job"], rel=0.1)
    steps = [each["devices"][0]["step_seconds"] for each in (rising, falling)]
    assert steps[0] == pytest.approx(steps[1], rel=0.15)


def test_slow_loading_sets_the_pace_and_an_endless_job_needs_its_length(tmp_path):
    source = """
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.01)
                yield torch.zeros(4, dtype=torch.long)

    for batch in DataLoader(Slow(), 4):
        train(batch)
    """
    result = plan(tmp_path, PROGRAM + source, "--total-steps", "5000")
    time = result.json["devices"][0]["time"]
    assert time["rough_because"][0] == "loading"
    assert time["low_seconds"] < 0.04 <= time["seconds"]
    assert result.json["job"]["seconds"] == pytest.approx(5000 * time["seconds"])
    assert "would keep up" in result.text
    assert plan(tmp_path, PROGRAM + source).json["job"] is None
