"""What kernels take besides their results."""

import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

MIB = 1 << 20
WORKSPACE = 8_519_680
# The memory-efficient kernel takes grouped queries from 2.14 on.
GROUPED_AND_MASKED = (
    SDPBackend.EFFICIENT_ATTENTION if torch.__version__ >= (2, 14) else SDPBackend.MATH
)


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_cublas_keeps_a_workspace_for_each_thread_and_stream(monkeypatch):
    def growth(run):
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
        return torch.cuda.memory_stats()["requested_bytes.all.current"] - before

    def on_another_thread():
        thread = threading.Thread(target=multiply)
        thread.start()
        thread.join()

    def multiply():
        return x @ x

    x = tensor(8, 8)
    torch._C._cuda_clearCublasWorkspaces()
    assert [growth(run) for run in (multiply, multiply)] == [WORKSPACE, 0]
    assert growth(on_another_thread) == WORKSPACE
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8:16:2")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert growth(multiply) == 32 * MIB + 32 * 1024


def test_only_a_layout_that_cublas_cannot_take_is_copied(peak):
    x = tensor(1024, 2048)
    x @ x.T
    assert peak(torch.mm, x[:, :1024], x[:, :1024].T) == 4 * MIB
    assert peak(torch.mm, x[:, ::2], x[:, :1024].T) == 8 * MIB


def test_softmax_copies_a_transposed_input_and_multiplies_in_backward(peak):
    x = tensor(1024, 1024).requires_grad_()
    assert peak(x.T.softmax, 1) == 8 * MIB
    assert peak(x.softmax(1).backward, tensor(1024, 1024)) == 8 * MIB


def test_reductions_stage_what_a_real_gpu_did(peak):
    """Both figures are from the traces of real GPUs: 256 + 4 bytes, and 8 MiB + 16."""
    assert peak(tensor(8, 4096, 16).sum) == 4 + 256 + 4
    assert peak(tensor(10, 200, 512).sum, (0, 1)) == 2048 + 8 * MIB + 16
    assert peak(tensor(4096, 512).sum, 1) == 4096 * 4


def test_summing_a_mask_converts_it_first(peak):
    assert peak(tensor(1024, 1024, dtype=torch.bool).sum, 1) == 8 * MIB + 8192


def test_a_long_sort_takes_twice_its_results_again(peak):
    assert peak(tensor(256, 4096).sort) == 12 * MIB + 4096 * 8
    assert peak(tensor(1 << 20).sort) == (12 + 8 + 12) * MIB


def test_embedding_gradients_are_summed_in_floats(peak):
    weight = tensor(32000, 1024, dtype=torch.bfloat16).requires_grad_()
    output = F.embedding(torch.randint(32000, (8192,), device="cuda"), weight)
    partial_sums = (8192 + 819) * 1024 * 4
    taken = peak(output.backward, torch.empty_like(output))
    assert taken == pytest.approx(weight.nbytes + partial_sums, rel=0.01)


def test_only_a_non_blocking_transfer_converts_on_the_gpu(peak):
    x = torch.empty(1024, 1024)
    assert peak(x.to, "cuda", torch.float16) == 2 * MIB
    assert peak(x.to, "cuda", torch.float16, non_blocking=True) == 6 * MIB


@pytest.mark.parametrize(
    ("capability", "dtype", "options", "expected"),
    [
        ((8, 0), torch.bfloat16, {"is_causal": True}, SDPBackend.FLASH_ATTENTION),
        ((8, 0), torch.float32, {}, SDPBackend.EFFICIENT_ATTENTION),
        ((8, 0), torch.float16, {"masked": True}, SDPBackend.EFFICIENT_ATTENTION),
        ((8, 0), torch.float16, {"masked": True, "enable_gqa": True}, GROUPED_AND_MASKED),
        ((8, 0), torch.float16, {"enable_gqa": True}, SDPBackend.FLASH_ATTENTION),
        ((8, 0), torch.float64, {}, SDPBackend.MATH),
        ((7, 5), torch.float16, {}, SDPBackend.EFFICIENT_ATTENTION),
        ((7, 5), torch.bfloat16, {}, SDPBackend.MATH),
    ],
)
def test_the_card_and_the_inputs_choose_the_attention(
    capability, dtype, options, expected, gpu, monkeypatch
):
    card = dataclasses.replace(gpu.profile, architecture="sm_{}{}".format(*capability))
    monkeypatch.setattr(gpu.memory, "profile", card)
    options = dict(options)
    query = tensor(2, 8, 128, 64, dtype=dtype)
    key = query[:, :2] if options.get("enable_gqa") else query
    mask = tensor(128, 128, dtype=dtype) if options.pop("masked", False) else None
    assert torch._fused_sdp_choice(query, key, key, mask, **options) == expected.value


def test_fused_attention_never_holds_the_scores(peak):
    query = tensor(1, 8, 8192, 64, dtype=torch.bfloat16).requires_grad_()
    scores = 8 * 8192 * 8192 * 2

    def step():
        F.scaled_dot_product_attention(query, query, query).sum().backward()

    assert peak(step) < scores / 10
    with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):
        assert peak(step) > scores * 2
