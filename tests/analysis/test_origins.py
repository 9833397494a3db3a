import pytest

from mock_snapshot import TORCH, Gpu, mebibytes, stack
from torchkeel.analysis.origins import Origins, Owner, Phase, owner_of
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
        ("/src/torchkeel/virtual_gpu/execution/executor.py", Owner.TORCH),
        ("/lib/site-packages/torchkeel/device_api/counters.py", Owner.TORCH),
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


@pytest.mark.parametrize(
    ("filename", "phase"),
    [
        ("megatron/core/optimizer/distrib_optimizer.py", Phase.OPTIMIZER),
        ("apex/optimizers/fused_adam.py", Phase.OPTIMIZER),
        ("my_optim.py", Phase.OPTIMIZER),
        ("optimal_control/environment.py", None),
        ("optimum/pipeline.py", None),
        ("optimized_sampler.py", None),
    ],
)
def test_a_step_is_an_optimizers_if_its_file_or_folder_says_so(filename, phase):
    frames = (Frame(filename, 3, "step"), Frame("train.py", 9, "main"))
    assert Origins([frames])[frames].phase is phase


def test_a_training_loop_and_a_model_in_a_folder_called_optim_are_no_optimizer():
    gpu = Gpu()
    gpu.allocate(12, stack("optim/net.py:5:__init__", 1))
    gpu.allocate(14, stack("optim/loop.py:10:step", 2))  # the batch
    gpu.allocate(16, stack("optim/net.py:8:forward", "optim/loop.py:11:step", 2))
    gpu.allocate(18, stack("optim/lion.py:30:step", "optim/loop.py:12:step", 2))
    kinds = mebibytes(gpu.analysis().peak.kinds)
    assert kinds == {"parameters": 12, "unknown": 14, "activations": 16, "optimizer_state": 18}
