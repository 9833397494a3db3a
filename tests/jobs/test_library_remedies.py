"""`--remedies` in the terms of each library. Each promise is checked by hand."""

import json

import pytest

from by_hand import check_promises, plan_changes

pytest.importorskip("trl")

GIB = 1 << 30
QUICK = ("--steps=2",)
TRAINER = """
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("llama", attn_implementation="eager")
    data = [dict.fromkeys(("input_ids", "labels"), torch.ones(2048, dtype=torch.long))] * 64
    arguments = TrainingArguments("out", per_device_train_batch_size=4, report_to="none")
    Trainer(model, arguments, train_dataset=data).train()
"""


@pytest.fixture
def folder(tmp_path):
    """With a model of 1.5 billion parameters in two layers, which has no weights."""
    sizes = {"vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 32768}
    (tmp_path / "llama").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 2, "dtype": "float32", **sizes}
    (tmp_path / "llama/config.json").write_text(json.dumps(config))
    return tmp_path


def promised(folder, source, groups, *options, **settings):
    result = plan_changes(folder, source, groups, *options, **settings)
    result.needs = check_promises(folder, result, *options, **settings)
    result.how = "\n".join(line for each in result.json["remedies"] for line in each["how"])
    return result


def test_the_trainer(folder):
    groups = [
        "attention+checkpointing+autocast+optimizer_8bit",
        "chunked_loss+smaller_batch+half_weights",
    ]
    result = promised(folder, TRAINER, groups, *QUICK, device="l4")
    assert "per_device_train_batch_size=1, gradient_accumulation_steps=4" in result.how
    assert "fused_optimizer" not in result.offered  # it is the default


def test_trl_with_arguments_from_the_command(folder):
    source = """
        import torch
        from datasets import Dataset
        from tokenizers import Tokenizer, models
        from transformers import AutoModelForCausalLM, HfArgumentParser, PreTrainedTokenizerFast
        from trl import SFTConfig, SFTTrainer

        [arguments] = HfArgumentParser(SFTConfig).parse_args_into_dataclasses()
        words = Tokenizer(models.WordLevel({"end": 0}, "end"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
        model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.bfloat16)
        data = Dataset.from_dict({"input_ids": [[1] * 8192] * 32})
        SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    """
    program = ("program.py", "--max_length", "8192", "--report_to", "none")
    result = promised(
        folder, source, ["offload+shorter_input"], *QUICK, program=program, device="l4"
    )
    assert result.how == "Add to the command: --activation_offloading True --max_length 2048"
    assert result.offered.isdisjoint({"autocast", "half_weights", "chunked_loss"})


def test_a_model_of_transformers_in_inference(folder):
    source = """
        import torch
        from transformers import AutoModelForCausalLM

        other = torch.empty(10 << 30, dtype=torch.uint8, device="cuda")
        model = AutoModelForCausalLM.from_pretrained("llama").to("cuda")
        with torch.no_grad():
            model(torch.ones(1, 16, dtype=torch.long, device="cuda"))
    """
    result = promised(folder, source, ["offload", "quantize"], *QUICK)
    assert 'remove: .to("cuda")' in result.how


def test_lightning(folder):
    source = """
        import lightning, torch
        from torch import nn
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                layers = (nn.Sequential(nn.Linear(64, 16384), nn.Linear(16384, 64)) for _ in "abcd")
                self.layers = nn.Sequential(*layers)

            def training_step(self, batch):
                return self.layers(batch).mean()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        model = Model()
        loader = DataLoader(torch.zeros(1, 32768, 64).expand(32, -1, -1), batch_size=4)
        trainer = lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=1)
        trainer.fit(model, loader)
    """
    groups = ["checkpointing+autocast", "smaller_batch+half_weights"]
    result = promised(folder, source, groups, *QUICK, device="l4")
    assert "accumulate_grad_batches=4, precision='bf16-true'" in result.how


def test_diffusers(folder):
    source = """
        import torch
        from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
        from diffusers import UNet2DConditionModel

        plain = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DConditionModel(block_out_channels=[2048], layers_per_block=1, **plain)
        blocks = ["DownEncoderBlock2D"] * 3, ["UpDecoderBlock2D"] * 3
        vae = AutoencoderKL(3, 3, *blocks, [512] * 3, sample_size=1024)
        pipe = StableDiffusionPipeline(vae, None, None, unet, DDIMScheduler(), None, None)
        pipe.to("cuda")
        prompt = {"prompt_embeds": torch.zeros(1, 8, 1280), "guidance_scale": 0}
        pipe(height=1536, width=1536, num_inference_steps=1, output_type="pt", **prompt)
    """
    result = promised(folder, source, ["tiling+offload", "half_weights+shorter_input"], *QUICK)
    assert "add: pipe.vae.enable_tiling()" in result.how
    assert "height=768, width=768" in result.how
