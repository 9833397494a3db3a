"""Fast mode as a whole: switching it on, threads, optimizers and PyTorch's other features."""

import textwrap

import pytest
import torch
from torch import nn

from against_stock import assert_like_stock, fast, needs_kernels
from against_stock import threads as with_threads
from mock_host import MockHost
from processes import torchkeel as command
from torchkeel.cpu import limits
from torchkeel.fast import threads

pytestmark = needs_kernels


def run(tmp_path, source, *options, **env):
    (tmp_path / "program.py").write_text(textwrap.dedent(source))
    result = command("run", *options, "program.py", cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    return result


def test_only_a_plain_run_with_enough_work_mentions_it(tmp_path):
    source = """
        import torch
        from torchkeel.fast import mode
        torch.conv2d(torch.ones(8, 64, 80, 80), torch.ones(64, 64, 3, 3))
        torch.ones(4000, 100) @ torch.ones(100, 4000)
        print(mode.is_enabled())
    """
    plain = run(tmp_path, source)
    assert (plain.stdout, "--fast" in plain.stderr) == ("False\n", True)
    assert "--fast" not in run(tmp_path, "import torch; torch.ones(9) + 1").stderr
    for result in (run(tmp_path, source, "--fast"), run(tmp_path, source, TORCHKEEL_FAST="1")):
        assert (result.stdout, "--fast" in result.stderr) == ("True\n", False)


def test_a_forked_child_can_multiply(tmp_path):
    source = """
        import os, torch
        x = torch.ones(600, 600)
        x @ x
        if child := os.fork():
            print(os.waitpid(child, 0)[1], (x @ x)[0, 0].item())
        else:
            os._exit(int((x @ x)[0, 0] != 600))
    """
    assert run(tmp_path, source, "--fast").stdout == "0 600.0\n"


@pytest.fixture
def quota_of_one_core(tmp_path, monkeypatch):
    host = MockHost(tmp_path)
    host.join(2, "/")
    host.write("sys/fs/cgroup/cpu.max", "150000 100000")
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(threads, "_could_be_default", lambda count: count == 4)
    monkeypatch.setattr(threads.os, "environ", {})
    with with_threads(4):
        yield


@pytest.mark.usefixtures("quota_of_one_core")
def test_threads_beyond_a_quota_get_one_warning_or_are_cut(capfd):
    threads.warn_if_throttled()
    threads.warn_if_throttled()
    assert capfd.readouterr().err.count("Set OMP_NUM_THREADS=1") == 1
    with fast():
        assert torch.get_num_threads() == 1


@pytest.mark.usefixtures("quota_of_one_core")
def test_the_users_number_of_threads_stays():
    threads.os.environ["OMP_NUM_THREADS"] = "4"
    threads.fit_to_usable_cores()
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True, "weight_decay": 1}])
def test_adam(kind, options):
    def train(start):
        weight = nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.1, **options)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        assert optimizer.param_groups[0]["fused"] is None
        return weight, optimizer.state[weight]["exp_avg"]

    assert_like_stock(train, torch.randn(50, 60, generator=torch.Generator().manual_seed(0)))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("shared", ["parameter", "storage", "part", "gradient", "own", "state"])
def test_adam_leaves_shared_memory_to_pytorch(shared):
    def train(start):
        flat = start.clone()
        first = nn.Parameter(flat[:300])
        offset = {"storage": 0, "part": 150}.get(shared, 300)
        second = first if shared == "parameter" else nn.Parameter(flat[offset : offset + 300])
        optimizer = torch.optim.AdamW([first, second], lr=0.1, weight_decay=1)
        for _ in range(3):
            first.grad = first.detach() if shared == "own" else torch.randn(300)
            second.grad = first.grad if shared == "gradient" else torch.randn(300)
            if shared == "state":
                optimizer.state[second] = optimizer.state[first]
            optimizer.step()
        return flat

    assert_like_stock(train, torch.linspace(-1, 1, 600), exact=True)


def test_adam_is_fused_for_neighbours_in_one_buffer():
    weights = [nn.Parameter(part) for part in torch.ones(3, 8)]
    for weight, gradient in zip(weights, torch.ones(3, 8), strict=True):
        weight.grad = gradient
    with fast(), torch.profiler.profile() as profile:
        torch.optim.Adam(weights).step()
    assert "aten::_fused_adam_" in {event.name for event in profile.events()}


def test_autograd_notices_a_step_before_backward():
    weight = nn.Parameter(torch.ones(3))
    weight.grad, loss = torch.ones(3), weight.square().sum()
    with fast():
        torch.optim.Adam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_double_backward():
    def penalty(images, weight):
        images, weight = (each.detach().requires_grad_() for each in (images, weight))
        score = torch.conv2d(images, weight, padding=1).tanh().sum()
        [gradient] = torch.autograd.grad(score, images, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weight)

    torch.manual_seed(0)
    inputs = torch.randn(4, 8, 20, 20), torch.randn(16, 8, 3, 3) / 8
    assert_like_stock(penalty, *inputs, uses=["convolution", "convolution_backward"])


def test_autocast_and_the_compilers_tracing_see_pytorchs_operators():
    a, b = torch.randn(2, 90, 90)
    whole = a.round(), b.round()  # whose products add up exactly in any order
    assert_like_stock(torch.autocast("cpu")(torch.mm), *whole, exact=True)
    compiled = torch.compile(lambda x, y: (x @ y).relu(), backend="aot_eager", fullgraph=True)
    assert_like_stock(compiled, a, b, uses=["product"])
