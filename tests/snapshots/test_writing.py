import pickle

import pytest
from torch.cuda import _memory_viz

from mock_snapshot import RECORDED, Gpu, from_real_gpu
from processes import python
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.writing import save


def scripted():
    gpu = Gpu(total=200).build_model().train(2)
    assert gpu.allocate(500) is None
    return gpu.snapshot()


@pytest.mark.parametrize(
    "make",
    [scripted, lambda: load(RECORDED), lambda: from_real_gpu("fsdp2-three-streams")],
    ids=["scripted", "cpu", "gpu"],
)
def test_a_saved_snapshot_loads_unchanged(tmp_path, make):
    snapshot = make()
    save(snapshot, tmp_path / "saved")
    assert load(tmp_path / "saved") == snapshot


def test_pytorch_reads_what_we_save(tmp_path):
    save(scripted(), tmp_path / "saved")
    data = pickle.loads((tmp_path / "saved").read_bytes())
    assert "total_allocated: 52.0MiB" in _memory_viz.segsum(data)
    assert "raise OutOfMemoryError" in _memory_viz.trace(data)


def test_saving_imports_nothing_heavy():
    python("""
        import sys, torchkeel.snapshots.writing
        assert not {"torch", "rich", "gzip", "sortedcontainers"} & sys.modules.keys()
    """)
