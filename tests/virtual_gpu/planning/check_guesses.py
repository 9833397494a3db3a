"""What a plan knows, what it makes up, and how it owns up to that."""

import ctypes
import math

import pytest
import torch
from torch import nn

from torchkeel.base.errors import UnsupportedError
from torchkeel.virtual_gpu.kernels import transfers


def unknown(*shape):
    return torch.randn(1 << 20, device="cuda")[: math.prod(shape)].view(shape)


def test_small_tensors_and_large_masks_are_real(gpu):
    assert torch.arange(5.0, device="cuda").square().sum().item() == 30
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()
    assert mask.sum().item() == len(mask.nonzero()) == 2048 * 2049 // 2
    assert gpu.guesses == []


def test_unknown_values_read_as_healthy(gpu):
    big = torch.randn(2048, 2048, device="cuda") * 3
    loss = big.log().mean()
    assert 0 < loss.item() < 10
    assert loss.isfinite()
    assert big.isfinite().all()
    assert not big.isnan().any()
    assert not loss.isinf().float().item()
    assert 0 <= big.argmax(1).min() <= big.argmax(1).max() < 2048
    assert "0.5000" in str(loss)
    assert {guess.kind for guess in gpu.guesses} == {"value"}


def test_each_guess_is_listed_once_with_its_line(gpu):
    for _ in range(3):
        unknown(1).item()
    (guess,) = gpu.guesses
    first_line = test_each_guess_is_listed_once_with_its_line.__code__.co_firstlineno
    assert (guess.line.filename, guess.line.line, guess.count) == (__file__, first_line + 2, 3)


def test_overwriting_makes_a_tensor_known_again_only_if_whole(gpu):
    x = unknown(8) * 2
    x[:4] = 1
    assert gpu.holds_invented_values(x)
    assert x.fill_(3).sum().item() == 24
    assert gpu.guesses == []


def test_sizes_that_depend_on_data_are_at_their_upper_bound(gpu):
    x = unknown(64, 32)
    assert x[x < 0].shape == x.unique().shape == (2048,)
    assert (x < 0).nonzero().shape == (2048, 2)
    assert {guess.kind for guess in gpu.guesses} == {"size"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chosen", [[], [1, 2], [0, 1, 2, 3]])
def test_assigning_through_an_unknown_mask_changes_only_what_it_selects(chosen):
    mask = unknown(4).isnan()
    mask[chosen] = True
    lengths, ends = torch.full([4], 256, device="cuda"), torch.arange(4, device="cuda")
    lengths[mask] = ends[mask]
    assert lengths.tolist() == [row if row in chosen else 256 for row in range(4)]


def test_an_overflow_rests_on_a_guess_while_what_it_sized_is_alive(gpu):
    def rests_on_guess():
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 40, device="cuda")
        return gpu.overflows[-1].rests_on_guess

    x = unknown(100, 32)
    selected = x[x[:, 0] > 0].exp()
    totals = selected.sum(0)
    assert rests_on_guess()
    del selected
    assert not rests_on_guess()
    assert totals.shape == (32,)


def test_a_known_mask_sizes_an_unknown_tensor_exactly(gpu):
    assert unknown(64, 32)[torch.arange(64, device="cuda") < 5].shape == (5, 32)
    assert gpu.guesses == []


def test_the_mark_follows_values_through_the_host(gpu):
    on_host = torch.stack([unknown(4).cpu() * 2 + 1, torch.ones(4)])
    assert gpu.holds_invented_values(on_host)
    assert gpu.holds_invented_values(on_host.untyped_storage())
    assert gpu.holds_invented_values(on_host.cuda())
    assert not gpu.holds_invented_values(torch.zeros_like(on_host))


def test_large_weights_are_left_unwritten_on_the_host_but_data_is_not(gpu):
    layer, data = nn.Linear(1024, 1024).half(), torch.randn(1024, 1024).double()
    assert gpu.holds_invented_values(layer.weight)
    assert not layer.weight.any()
    assert not gpu.holds_invented_values(data)
    assert data.std() == pytest.approx(1, rel=0.01)
    assert [guess.kind for guess in gpu.guesses] == ["weights"]


@pytest.mark.parametrize("bounds", [(-0.06, 0.06), (0.05, 0.06)])
def test_rejection_sampling_ends(bounds):
    weight = torch.empty(1024, 1024, device="cuda")
    for each in (weight, nn.Linear(1024, 1024).weight):
        assert nn.init.trunc_normal_(each, 0.05, 0.02, *bounds) is each


def test_a_loop_that_waits_for_convergence_is_stopped(monkeypatch):
    monkeypatch.setattr(transfers, "_MAX_GUESSED_CONDITIONS", 10)

    def converge():
        while unknown(1) > 1e-6:
            pass

    with pytest.raises(UnsupportedError, match="waits for a condition"):
        converge()


def test_real_errors_in_known_data_still_raise():
    with pytest.raises(IndexError):
        torch.ones(3, device="cuda")[torch.tensor([5], device="cuda")]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        unknown(3, 4) @ unknown(3, 4)


def test_native_code_may_follow_any_pointer():
    huge = torch.ones(8 << 30, dtype=torch.float16, device="cuda")
    assert ctypes.string_at(huge.data_ptr() + (15 << 30), 4) == bytes(4)


def test_searching_invented_tokens_finds_the_one_that_the_program_put_there():
    tokens = torch.nn.functional.pad(unknown(5, 100).argmax(-1), (0, 1), value=1000)
    assert (tokens == 1000).nonzero()[:, 0].tolist() == [5, 0, 1, 2, 3, 4]
