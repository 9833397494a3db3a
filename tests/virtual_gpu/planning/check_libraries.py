"""The training libraries run unmodified."""

import pytest
import torch
from virtual_session import DEVICE, VENDOR

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 4000,
    "hidden_size": 256,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, eos_token_id=0))


def examples(count=16):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(4000, (count, 128))]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer(precision, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        gradient_checkpointing=True,
        **{precision: True},
    )
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    trainer = transformers.Trainer(llama(), arguments, train_dataset=examples())
    assert trainer.train().training_loss > 0
    assert trainer.model.device.type == DEVICE
    assert all(state["step"] == 2 for state in trainer.optimizer.state.values())
    assert trainer.evaluate(examples())["eval_loss"] > 0


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = llama()
    loader = torch.utils.data.DataLoader(examples(), batch_size=8)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    for batch in loader:
        assert batch["input_ids"].device.type == DEVICE
        accelerator.backward(model(**batch).loss)
        optimizer.step()
    assert not optimizer.step_was_skipped


@pytest.mark.skipif(VENDOR == "Intel", reason="Lightning has no accelerator for it")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            loss = self.model(**batch).loss
            assert loss.device.type == DEVICE
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        max_steps=2, precision="16-mixed", default_root_dir=tmp_path, enable_checkpointing=False
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(examples(), batch_size=8))
    assert trainer.global_step == 2


def test_lora_has_gradients_only_for_its_adapters():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        llama().bfloat16().to(DEVICE), peft.LoraConfig(task_type="CAUSAL_LM")
    )
    ids = torch.randint(4000, (8, 128), device=DEVICE)
    model(input_ids=ids, labels=ids).loss.backward()
    trained = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert len(trained) == 8
    assert all("lora" in name for name in trained)


@pytest.mark.parametrize("device_map", [None, DEVICE, "auto"])
def test_from_pretrained(device_map, tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, device_map=device_map
    )
    model = model if device_map else model.to(DEVICE)
    assert model(torch.ones(1, 8, dtype=torch.long, device=DEVICE)).logits.shape == (1, 8, 4000)


EARLY_BEAMS = {"num_beams": 2, "early_stopping": True, "eos_token_id": [0, 1, 2]}


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}, EARLY_BEAMS], ids=str
)
def test_generation_runs_to_its_maximum_length(options):
    prompt = torch.randint(1, 4000, (2, 8), device=DEVICE)
    generated = llama().to(DEVICE).generate(prompt, max_new_tokens=12, pad_token_id=0, **options)
    assert generated.shape == (2, 20)
    assert generated[:, :8].tolist() == prompt.tolist()
    assert 0 <= generated.min() <= generated.max() < 4000


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_mixture_of_experts(experts):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation=experts
    ).to(DEVICE)
    ids = torch.randint(4000, (8, 128), device=DEVICE)
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
