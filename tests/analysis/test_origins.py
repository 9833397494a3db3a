import pytest

from mock_snapshot import TORCH, Gpu, stack
from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.snapshots.model import Frame

LIBRARY = "/venv/lib/python3.12/site-packages/transformers/models/bert/modeling_bert.py:9:forward"


@pytest.mark.parametrize(
    ("filename", "owner"),
    [
        ("train.py", Owner.USER),
        ("/home/ada/torch/train.py", Owner.USER),
        ("/home/ada/torchkeel/examples/train.py", Owner.USER),
        ("/home/ada/lib/train", Owner.USER),
        ("/tmp/ipykernel_12/345.py", Owner.USER),
        ("<string>", Owner.USER),
        (r"C:\Users\ada\train.py", Owner.USER),
        (r"C:\Python311\Lib\site-packages\einops\einops.py", Owner.LIBRARY),
        ("/usr/local/lib/python3.10/dist-packages/peft/lora.py", Owner.LIBRARY),
        (r"C:\Python311\Lib\site-packages\torch\nn\functional.py", Owner.TORCH),
        (r"C:\Python311\Lib\threading.py", Owner.TORCH),
        ("/home/ada/pytorch/torch/nn/functional.py", Owner.TORCH),
        ("/usr/lib/python3.13t/contextlib.py", Owner.TORCH),
        ("/tmp/torchinductor_ada/nq/cnqt.py", Owner.TORCH),
        ("/src/torchkeel/cpu/recording.py", Owner.TORCH),
        ("<frozen runpy>", Owner.TORCH),
        ("/build/Python/ceval.c", Owner.NATIVE),
        ("RegisterCUDA_0.cpp", Owner.NATIVE),
        ("??", Owner.NATIVE),
        ("", Owner.NATIVE),
    ],
)
def test_whose_frame_it_is(filename, owner):
    assert owner_of(Frame(filename, 1, "function")) is owner


@pytest.mark.parametrize(
    ("frames", "site", "through"),
    [
        (["::at::_ops::mm::call(at::Tensor)", "/build/call.c:1:call", 5, 6], "main", "aten::mm"),
        ([f"{TORCH}/functional.py:1:einsum", 5], "main", "einsum"),
        ([f"{TORCH}/functional.py:1:einsum", LIBRARY, 5], "main", "forward"),
        ([f"{TORCH}/functional.py:1:einsum", LIBRARY], "forward", "einsum"),
        ([f"{TORCH}/functional.py:1:einsum"], "einsum", None),
        (["::malloc"], None, None),
        ([], None, None),
    ],
)
def test_memory_goes_to_the_users_innermost_line_or_the_next_best(frames, site, through):
    gpu = Gpu()
    gpu.allocate(1, stack(*frames))
    [holder] = gpu.analysis().peak.holders
    assert (holder.site and holder.site.name) == site
    assert site != "main" or holder.site.line == 5
    assert [frame.name for frame in holder.through] == [through] * bool(through)
