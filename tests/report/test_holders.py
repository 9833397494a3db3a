from mock_snapshot import Gpu
from torchkeel.report.holders import holders_text


def test_the_largest_lines_and_the_rest():
    peak = Gpu().build_model().train(2).analysis().peak
    assert holders_text(peak.holders, count=2).splitlines() == [
        "  56.0 MiB  train.py:3 in main (4 blocks, mostly temporaries)",
        "  40.0 MiB  model.py:7 in forward (1 block, activations)",
        "  52.0 MiB  2 other lines",
    ]


def test_memory_without_a_stack():
    gpu = Gpu()
    gpu.allocate(12)
    assert holders_text(gpu.analysis().end.holders) == "  12.0 MiB  (no stack recorded) (1 block)"
