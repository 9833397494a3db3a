from mock_snapshot import Gpu
from torchkeel.gpu.allocator import snapshot
from torchkeel.report.holders import live_holders_text, peak_holders_text
from torchkeel.snapshot.parsing import from_dict


def test_the_largest_lines_and_the_rest():
    assert peak_holders_text(Gpu().build_model().train(2).snapshot(), count=2).splitlines() == [
        "  56.0 MiB  train.py:3 in main (4 blocks, mostly temporaries)",
        "  40.0 MiB  model.py:7 in forward (1 block, activations)",
        "  52.0 MiB  2 other lines",
    ]


def test_several_devices_are_labelled():
    first, second = Gpu().build_model(), Gpu(device=1)
    second.allocate(12)
    assert live_holders_text(
        from_dict(snapshot(first.allocator, second.allocator))
    ).splitlines() == [
        "GPU 0:",
        "  26.0 MiB  train.py:1 in main (2 blocks, parameters)",
        "GPU 1:",
        "  12.0 MiB  (no stack recorded) (1 block)",
    ]
