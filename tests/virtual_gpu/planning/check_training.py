"""Plain PyTorch programs run unmodified, with tensors too large to be computed."""

import copy
import io
import math
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from virtual_session import DEVICE, VENDOR

CARD = torch.get_device_module(DEVICE)
MIB = 1 << 20


def mlp(width=1024):
    layers = [nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(width, 10)).to(DEVICE)


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def train(model, batch, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(batch)
        loss = (output[0] if isinstance(output, tuple) else output).float().mean()
        loss.backward()
        assert math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
    return loss.item()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_adam_keeps_two_moments_and_only_foreach_adds_a_third(options, peak):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8))).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, torch.randn(8, 1024, device=DEVICE), optimizer)
    expected = {"foreach": 32, "fused": 0}[next(iter(options))] if any(options.values()) else 12
    assert peak(optimizer.step) == pytest.approx(expected * MIB, abs=MIB // 8)


def test_grad_scaler_never_skips_a_step():
    model, scaler = mlp(), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        with torch.autocast(DEVICE):
            output = model(torch.randn(512, 1024, device=DEVICE))
            loss = F.cross_entropy(output, torch.randint(10, (512,), device=DEVICE))
        assert (output.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[model[0].weight]["step"] == 3
    assert scaler.get_scale() == 65536


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_lowers_the_peak(reentrant, peak):
    blocks = [mlp()[:4] for _ in range(6)]
    batch = torch.randn(4096, 1024, device=DEVICE, requires_grad=True)

    def step(call):
        hidden = batch
        for block in blocks:
            hidden = call(block, hidden)
        hidden.sum().backward()

    plain = peak(step, lambda block, x: block(x))
    assert peak(step, lambda block, x: checkpoint(block, x, use_reentrant=reentrant)) < 0.7 * plain


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cnn(layout, gpu):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.ConvTranspose2d(32, 16, 2, stride=2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ).to(DEVICE, memory_format=layout)
    batch = torch.randn(16, 3, 96, 96, device=DEVICE)
    kept = torch.contiguous_format if VENDOR == "AMD" else layout  # MIOpen must be asked for it
    assert model(batch).is_contiguous(memory_format=kept)
    model.extend([nn.GroupNorm(4, 16).to(DEVICE), nn.AdaptiveAvgPool2d(3), nn.Flatten()])
    assert train(model, batch) > 0
    assert gpu.cudnn_call_bytes > batch.nbytes * 32 / 3


@pytest.mark.skipif(VENDOR != "NVIDIA", reason="only cuDNN flattens them")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_keep_their_weights_in_one_block(layer):
    model = layer(256, 512, num_layers=2, dropout=0.1, batch_first=True, bidirectional=True).to(
        DEVICE
    )
    assert len({weight.untyped_storage().data_ptr() for weight in model.parameters()}) == 1
    batch = torch.randn(32, 50, 256, device=DEVICE)
    assert train(model, batch) > 0
    with torch.autocast(DEVICE):
        assert model(batch)[0].dtype == torch.float16


def test_transformer_trains_and_evaluates():
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(DEVICE)
    batch = torch.randn(16, 128, 256, device=DEVICE)
    assert train(model, batch) > 0
    padding = torch.zeros(16, 128, dtype=torch.bool, device=DEVICE)
    with torch.inference_mode():
        assert model.eval()(batch, src_key_padding_mask=padding).shape == batch.shape


def test_experts_are_dealt_tokens_evenly():
    tokens = torch.randn(4096, 512, device=DEVICE)
    chosen = nn.Linear(512, 8).to(DEVICE)(tokens).topk(2).indices.flatten()
    counts = chosen.bincount(minlength=8).tolist()
    assert counts == [1024] * 8
    assert len(tokens[chosen.argsort() // 2].split(counts)) == 8


def test_data_loader_workers_pin_their_batches():
    data = TensorDataset(torch.arange(64.0).view(16, 4))
    torch.zeros(1, device=DEVICE)  # the workers are forked from a process that uses the GPU
    total = 0
    for (batch,) in DataLoader(data, batch_size=4, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        total += batch.to(DEVICE, non_blocking=True).sum().item()
    assert total == 2016


@pytest.mark.skipif(find_spec("triton") is not None, reason="with Triton, it compiles")
def test_compile_runs_eagerly_and_is_noted(gpu):
    model = mlp()
    compiled = torch.compile(model, mode="max-autotune", fullgraph=True)
    assert compiled._orig_mod is model
    assert train(compiled, torch.randn(512, 1024, device=DEVICE)) > 0
    assert torch.compile(dynamic=True)(lambda x: x + 1)(torch.ones(1, device=DEVICE)).item() == 2
    assert [line.filename for line in gpu.compiled_at] == [__file__] * 2


def test_models_can_be_copied_saved_and_loaded():
    model, file = mlp(), io.BytesIO()
    before = CARD.memory_allocated()
    twin = copy.deepcopy(model)
    assert CARD.memory_allocated() - before == pytest.approx(parameter_bytes(model), rel=0.01)
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded["0.weight"].device.type == DEVICE
    assert torch.equal(loaded["0.bias"], twin[0].bias)
