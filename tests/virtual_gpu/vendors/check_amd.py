"""`torch.cuda` and the kernels answer as an MI300X would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchkeel.hardware.capabilities import Capabilities

MIB = 1 << 20


def test_the_program_sees_rocm(gpu):
    card = torch.cuda.get_device_properties()
    assert (card.gcnArchName, card.warp_size) == ("gfx942:sramecc+:xnack-", 64)
    assert (bool(torch.version.hip), torch.version.cuda) == (True, None)
    assert (torch.cuda.get_device_capability(), torch.cuda.is_bf16_supported()) == ((9, 4), True)
    layers = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).cuda()
    output = layers(torch.ones(2, 8, 4, 4, device="cuda"))
    assert output.grad_fn.name() == "MiopenBatchNormBackward0"
    detected = Capabilities.detect()
    assert all(map(detected.check, ["rocm>=7", "gfx942", "cdna>=3", "fp8", "flash_attention"]))
    assert not any(map(detected.check, ["nvidia", "sm>=90", "cudnn", "cudnn_attention"]))


def test_each_blas_library_keeps_its_own_workspace(in_use):
    matrix = torch.ones(64, 64, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    before = in_use()
    matrix @ matrix
    assert in_use() - before == 76 * MIB
    matrix @ matrix[0]
    assert in_use() - before == (76 + 128) * MIB


def test_the_choice_of_attention(become):
    def kernel(width=64, key_heads=4, mask=None):
        query, key = (torch.ones(1, n, 8, width, device="cuda").half() for n in (4, key_heads))
        options = {"attn_mask": mask, "enable_gqa": True}
        name = F.scaled_dot_product_attention(
            query.requires_grad_(), key, key, **options
        ).grad_fn.name()
        return next((each for each in ("Flash", "Efficient", "Cudnn") if each in name), "math")

    mask = torch.ones(8, 8, dtype=torch.bool, device="cuda")
    assert [kernel(), kernel(width=512), kernel(key_heads=2)] == ["Flash"] * 3
    assert [kernel(mask=mask), kernel(mask=mask, key_heads=2)] == ["Efficient", "math"]
    become("rx-7900-xtx")
    assert [kernel(), kernel(width=512)] == ["Flash", "math"]


@pytest.mark.parametrize(("autocast", "published"), [(False, 2061), (True, 1035)])
def test_training_peaks_where_a_real_card_did(autocast, published):
    """The network of AMD's blog post "Automatic mixed precision in PyTorch using AMD GPUs"."""
    torch._C._cuda_clearCublasWorkspaces()
    before, model = torch.cuda.memory_allocated(), nn.Sequential()
    for width in (2, 256, 256):
        model.extend([nn.Conv2d(width, 256, 1), nn.BatchNorm2d(256), nn.ReLU()])
    model.append(nn.Conv2d(256, 1, 1)).cuda()
    image, target = (torch.empty(1, channels, 512, 512, device="cuda") for channels in (2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=autocast):
            output = model(image)
            loss = F.mse_loss(output, target)
        loss.backward()
        optimizer.step()
    assert (torch.cuda.max_memory_allocated() - before) / MIB == pytest.approx(published, rel=0.01)


def test_its_float8_is_fnuz(gpu):
    def product(dtype):
        matrix, scale = (
            torch.empty(2048, 2048, dtype=dtype, device="cuda"),
            torch.ones((), device="cuda"),
        )
        return torch._scaled_mm(matrix, matrix.T, scale, scale, out_dtype=torch.bfloat16)

    assert product(torch.float8_e4m3fnuz).shape == (2048, 2048)
    assert "float8_e4m3fnuz" in gpu.findings.formats
    with pytest.raises(RuntimeError, match="use float8_e4m3fnuz"):
        product(torch.float8_e4m3fn)
