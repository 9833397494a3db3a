"""With `compute_values`, the kernels that only a card has give what the CPU gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from virtual_session import DEVICE, VENDOR

CARD = torch.get_device_module(DEVICE)
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
FUSED = FUSED if VENDOR == "NVIDIA" else FUSED[:2]


def outcome(module, *inputs):
    """The first result, and every gradient and buffer after a backward pass."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = module(*inputs)
    result = result[0] if isinstance(result, tuple) else result
    result = result.data if isinstance(result, PackedSequence) else result
    result.backward(torch.linspace(-1, 1, result.numel()).view(result.shape).to(result))
    owned = [] if not isinstance(module, nn.Module) else [p.grad for p in module.parameters()]
    buffers = [] if not isinstance(module, nn.Module) else list(module.buffers())
    return [each.cpu() for each in (result, *(i.grad for i in inputs), *owned, *buffers)]


class Packed(nn.LSTM):
    def forward(self, batch):
        return super().forward(pack_padded_sequence(batch, [5, 3, 2]))


LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1), (2, 4, 9, 9)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 9)),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4), (2, 4, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), (2, 4, 5, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 5)),
    "frozen batch norm": (lambda: nn.BatchNorm2d(4).eval(), (3, 4, 5, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "rms norm": (lambda: nn.RMSNorm(8), (3, 4, 8)),
    "lstm": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (3, 5, 4)),
    "projected lstm": (lambda: nn.LSTM(4, 6, proj_size=2, bias=False), (5, 3, 4)),
    "packed lstm": (lambda: Packed(4, 6), (5, 3, 4)),
    "gru": (lambda: nn.GRU(4, 6, 2), (5, 3, 4)),
    "rnn": (lambda: nn.RNN(4, 6), (5, 3, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 6), (3, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 6), (3, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0), (5, 3, 16)),
    "large": (lambda: nn.Linear(1024, 512), (2, 1024)),
}


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_the_cpu(name, cudnn, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    make, shape = LAYERS[name]
    layer, batch = make(), torch.randn(shape)
    twin = copy.deepcopy(layer).to(DEVICE)
    expected = outcome(layer, batch)
    torch.testing.assert_close(outcome(twin, batch.to(DEVICE)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", FUSED)
def test_fused_attention_matches_the_cpu(backend):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.2)

    tensors = torch.randn(3, 2, 4, 9, 16).half()
    expected = outcome(attend, *tensors.float())
    with sdpa_kernel(backend):
        got = outcome(attend, *tensors.to(DEVICE))
    torch.testing.assert_close(got, expected, atol=5e-3, rtol=5e-3, check_dtype=False)


@pytest.mark.parametrize("name", ["lstm", "gru", "transformer", "transposed"])
@torch.no_grad()
def test_inference_matches_the_cpu(name):
    make, shape = LAYERS[name]
    layer, batch = make().eval(), torch.randn(shape)
    expected = layer(batch)
    got = layer.to(DEVICE)(batch.to(DEVICE))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4, check_device=False)


def test_attention_drops_the_same_weights_in_both_passes():
    query = torch.randn(1, 1, 16, 16, device=DEVICE)
    value = torch.eye(16, device=DEVICE).view_as(query).requires_grad_()
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.backward(value.detach())
    assert 0 < (weights == 0).sum() < 256
    torch.testing.assert_close(value.grad, weights.mT)


def test_autocast_and_the_scaler_train_and_skip_an_overflow():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    scaler, batch, losses = (
        torch.amp.GradScaler(DEVICE, init_scale=2.0**20),
        torch.eye(8).to(DEVICE),
        [],
    )
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(DEVICE):
            loss = F.cross_entropy(model(batch), torch.arange(8, device=DEVICE))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2**20
    assert losses[-1] < losses[0] / 4


@pytest.mark.filterwarnings("error")
def test_assorted_operators_match_the_cpu():
    x = torch.randn(6, 8)
    for operation in (
        lambda t: F.mse_loss(t, t.flip(0)),
        lambda t: t[t > 0],
        lambda t: t.ldexp(t.int()),
        lambda t: t.round().unique(return_counts=True)[1],
        lambda t: torch.nonzero(t > 0, out=t.new_empty(0, dtype=torch.long)),
        lambda t: torch.add(t, 1, out=t.new_empty(0)),
        lambda t: 3 % t.abs() + t.fmod(2),
        lambda t: torch.fft.ifft(t).conj() * 2,
        lambda t: t.clone().resize_(100)[:48],
        lambda t: torch.softmax(t.half(), 1, dtype=torch.float32),
    ):
        torch.testing.assert_close(operation(x.to(DEVICE)).cpu(), operation(x))


def test_random_state_is_the_gpus_own():
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), CARD.get_rng_state()
    first, second = torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    CARD.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=DEVICE), first)
    generator = torch.Generator(DEVICE).manual_seed(1)
    assert torch.equal(torch.rand(4, device=DEVICE, generator=generator), first)
    with pytest.raises(RuntimeError, match=f"Expected a '{DEVICE}' device type for generator"):
        torch.rand(4, device=DEVICE, generator=torch.Generator())


def test_checkpointing_repeats_dropout():
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    dropped = checkpoint(lambda t: F.dropout(t, 0.5), x, use_reentrant=False)
    dropped.sum().backward()
    assert set(dropped.tolist()) == {0, 2}
    assert torch.equal(x.grad, dropped)
