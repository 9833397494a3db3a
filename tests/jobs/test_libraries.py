"""Small jobs that use libraries whose native code can't run without a GPU."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from measured_jobs import MIB, measure, needs
from plans import plan
from processes import torchkeel

without_flash_attn = pytest.mark.skipif(
    find_spec("flash_attn") is not None, reason="flash-attn is installed"
)


@without_flash_attn
def test_computed_values_are_right(tmp_path):
    result = torchkeel(
        *("run", "--virtual-gpu", "a100-80gb", "-m", "pytest", "-p", "no:cacheprovider", "-q"),
        *("--tb=short", Path(__file__).with_name("check_library_values.py")),
        cwd=tmp_path,
        env={"HF_HUB_OFFLINE": "1"},
    )
    assert result.returncode == 0, result.stdout + result.stderr


@without_flash_attn
def test_flash_attention_takes_the_memory_that_its_source_does(tmp_path):
    source = """
        from importlib.metadata import version
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from measuring import *

        def halves(*shape):
            return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

        results = []  # or autograd's thread could free them during the next measurement

        def passes(attend, *inputs):
            kept = []
            forward = peak(lambda: kept.append(attend(*inputs)))
            grad = torch.ones_like(kept[0])
            return forward, peak(lambda: results.append(torch.autograd.grad(kept, inputs, grad)))

        starts = torch.tensor([0, 1000, 4096], dtype=torch.int32, device="cuda")
        report(
            version=version("flash-attn"),
            dense=passes(flash_attn_func, *(halves(2, 2048, heads, 128) for heads in (32, 8, 8))),
            varlen=passes(
                lambda *qkv: flash_attn_varlen_func(*qkv, starts, starts, 3096, 3096),
                *(halves(4096, 32, 128) for _ in range(3)),
            ),
        )
        """
    result = measure(tmp_path, source, device="a100-80gb")
    query, sums = 32 * MIB, MIB // 2
    forward = query + sums + 16
    # The three gradients, the query's in floats, and the keys' and values' for every query head.
    assert result.figures["dense"] == [forward, 1.5 * query + sums + 2 * query + 2 * query]
    padded = (4096 + 2 * 128) / 4096
    assert result.figures["varlen"] == [forward, 3 * query + padded * (sums + 2 * query)]
    assert result.figures["version"] in result.notes["flash_attn_assumed"]


@without_flash_attn
def test_flash_attention_is_not_offered_on_a_card_that_cannot_run_it(tmp_path):
    source = """
        import importlib.util, torch
        try:
            import flash_attn
        except ImportError:
            print("absent", importlib.util.find_spec("flash_attn"))
        from flash_attn import flash_attn_func
        flash_attn_func(*[torch.ones(1, 8, 2, 16, device="cuda").half()] * 3)
        """
    result = plan(tmp_path, source, device="t4")
    assert "absent None" in result.stdout
    assert (result.json["verdict"], result.codes) == ("does_not_fit", ["refused"])
    assert "only supports Ampere" in result.json["reasons"][0]["text"]


@without_flash_attn
def test_a_framework_that_checks_its_settings_finds_flash_attention(tmp_path):
    library = tmp_path / "site-packages/framework.py"
    library.parent.mkdir()
    library.write_text(
        "from transformers.utils import is_flash_attn_2_available as has\n"
        "DEFAULT = has()\n"
        "def validate(): return has()\n"
    )
    source = """
        import framework, transformers
        print(framework.DEFAULT, framework.validate())
        config = transformers.LlamaConfig(num_hidden_layers=0, vocab_size=8)
        transformers.AutoModel.from_config(config, attn_implementation="flash_attention_4")
        """
    result = plan(tmp_path, source, device="l4", env={"PYTHONPATH": str(library.parent)})
    assert result.stdout.split() == ["False", "True"]
    assert "The GPU machine needs to have it" in result.text
    assert result.codes == ["refused"]  # version 4 needs Hopper


@needs("kernels")
def test_flash_attention_from_the_hub_is_modelled_without_a_download(tmp_path):
    source = """
        from kernels import get_kernel, has_kernel
        from measuring import *

        assert has_kernel("kernels-community/flash-attn3")
        attend = get_kernel("kernels-community/flash-attn3").flash_attn_interface.flash_attn_func
        q = torch.ones(2, 2048, 32, 128, dtype=torch.bfloat16, device="cuda")
        report(peak=peak(lambda: attend(q, q, q, causal=True, window_size=(512, 0))))
        """
    result = measure(tmp_path, source, device="l4", env={"HF_HUB_OFFLINE": "1"})
    assert result.figures["peak"] == 32 * MIB + MIB // 2 + 16  # the result, its sums and a seed
    assert "flash-attn3 was modelled" in result.notes["flash_attention_version"]


def test_an_unsupported_library_is_named_with_a_remedy(tmp_path):
    (tmp_path / "xformers").mkdir()
    (tmp_path / "xformers/__init__.py").write_text("")
    (tmp_path / "xformers/ops.py").write_text("def memory_efficient_attention(q, k, v): ...")
    source = """
        import importlib.util, xformers.ops
        if importlib.util.find_spec("sglang") is None:
            try:
                import sglang
            except ImportError as error:
                print(error)
        xformers.ops.memory_efficient_attention(0, 0, 0)
        """
    result = plan(tmp_path, source)
    assert "does not support sglang: it claims a fixed share" in result.stdout
    [call] = result.json["unsupported"]
    assert call["name"] == "xformers's memory_efficient_attention"
    assert "scaled_dot_product_attention" in call["reason"]
    assert result.returncode == 4


@needs("bitsandbytes")
def test_bitsandbytes_counts_dequantized_weights_and_names_paged_state(tmp_path):
    source = """
        import bitsandbytes as bnb
        from measuring import *

        x = torch.randn(2048, 4096, device="cuda", dtype=torch.float16)
        assert hasattr(bnb.functional.lib.cdequantize_blockwise_bf16_nf4, "restype")
        x @ x.T  # cuBLAS keeps its workspace
        four = bnb.nn.Linear4bit(4096, 4096, False, torch.float16, compress_statistics=False).cuda()
        eight = bnb.nn.Linear8bitLt(4096, 4096, False, has_fp16_weights=False, threshold=6).cuda()
        report(weight=four.weight.nbytes, four=peak(lambda: four(x)), eight=peak(lambda: eight(x)))
        weight = torch.nn.Parameter(torch.randn(4096, 4096, device="cuda"))
        weight.grad = torch.randn_like(weight)
        for kind in (bnb.optim.AdamW8bit, bnb.optim.PagedAdamW8bit):
            report(**{kind.__name__: peak(kind([weight]).step)})
        for rows in (1, 256, 2048):
            report(**{f"four {rows}": seconds(lambda: four(x[:rows]))})
        report(plain=seconds(lambda: x @ x.new_empty(4096, 4096)), int8=seconds(lambda: eight(x)))
        """
    result = measure(tmp_path, source)
    figures = result.figures
    assert (figures["weight"], figures["four"]) == (8 * MIB, (32 + 16) * MIB)
    # The input in bytes, the product in int32, and the result.
    assert figures["eight"] == pytest.approx((8 + 32 + 16) * MIB, rel=0.01)
    assert figures["AdamW8bit"] - figures["PagedAdamW8bit"] == 32 * MIB
    assert "32.0 MiB" in result.notes["paged_state"]
    # A T4 does at most 65 TFLOPS in float16 and 130 in int8, and moves 320 GB/s.
    flops_per_row = 2 * 4096**2
    assert 1 < figures["four 256"] / (256 * flops_per_row / 65e12) < 4
    assert 1 < figures["int8"] / (2048 * flops_per_row / 130e12) < 6
    assert 8 * MIB / 320e9 < figures["four 1"] < 32 * MIB / 320e9  # it reads only the packed weight
    # With many rows it writes the whole weight out, and then multiplies as PyTorch does.
    assert 1 < (figures["four 2048"] - figures["plain"]) / ((8 + 32) * MIB / 320e9) < 2


@needs("deepspeed")
def test_deepspeed_shards_and_offloads_under_its_own_launcher(tmp_path):
    source = """
        import gc, sys, deepspeed, torchkeel.virtual_gpu
        from measuring import *

        assert sys.argv[1:] == ["--local_rank=0", "--flag"]

        def held(stage, **options):
            gc.collect()
            before = torch.cuda.memory_allocated()
            model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, False) for _ in range(4)))
            zero = {"stage": stage, "reduce_bucket_size": 1000, **options}
            engine, *_ = deepspeed.initialize(model=model, config={
                "train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True},
                "optimizer": {"type": "AdamW", "params": {}}, "zero_optimization": zero,
            })
            for _ in range(2):
                engine.backward(engine(torch.ones(1, 2048, device="cuda").bfloat16()).sum())
                engine.step()
            torch._C._cuda_clearCublasWorkspaces()
            kept.append(engine)
            return (torch.cuda.memory_allocated() - before) / (4 * 2048**2)

        kept = []
        report(one=held(1), two=held(2), three=held(3))
        report(offloaded=held(3, offload_optimizer={"device": "cpu"}))

        def host_time(engine):
            clock, asked = torchkeel.virtual_gpu.active().clock, []
            with clock.noting_tasks(asked):
                engine.backward(engine(torch.ones(1, 2048, device="cuda").bfloat16()).sum())
            return sum(task.python_seconds for task in asked)

        report(python_of_two=host_time(kept[1]), python_of_three=host_time(kept[2]))
        """
    launcher = [sys.executable, "-c", "from deepspeed.launcher.runner import main; main()"]
    program = ["--", *launcher, "--num_gpus", "4", "program.py", "--flag"]
    result = measure(tmp_path, source, program=program, device="a100-80gb")
    assert result.json["world_size"] == 4
    # Bytes for each parameter: 2 of weights, 12 of optimizer state, and under ZeRO-3 2 of gradient.
    wanted = {"one": 2 + 12 / 4, "two": 2 + 12 / 4, "three": 16 / 4, "offloaded": 2 / 4}
    # Five modules and four weights in each of two passes, and four gradients.
    wanted |= {"python_of_two": 0, "python_of_three": 2 * (5 * 259e-6 + 4 * 57e-6) + 4 * 143e-6}
    assert result.figures == pytest.approx(wanted, rel=0.02)


@needs("torchvision")
def test_mask_r_cnn_trains_on_as_many_regions_as_it_would_sample(tmp_path):
    source = """
        from measuring import *
        from torchvision.models.detection import MaskRCNN
        from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        model = MaskRCNN(backbone, 3, min_size=256, max_size=256).cuda()
        for name in ("box_head", "mask_head"):
            getattr(model.roi_heads, name).register_forward_pre_hook(
                lambda _, inputs, name=name: report(**{name: len(inputs[0])})
            )
        target = {
            "boxes": torch.tensor([[10.0, 20, 100, 200]]).cuda(),
            "labels": torch.tensor([1]).cuda(),
            "masks": torch.ones(1, 256, 256, dtype=torch.uint8).cuda(),
        }
        sum(model([torch.rand(3, 256, 256).cuda()], [target]).values()).backward()
        """
    assert measure(tmp_path, source).figures == {"box_head": 512, "mask_head": 128}
