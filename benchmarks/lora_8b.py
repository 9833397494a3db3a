"""A LoRA of Llama 3 8B under Trainer, for benchmarks/plan.py. Its argument is the batch size."""

import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Stopwatch(TrainerCallback):
    started = 0.0

    def on_step_end(self, *_args, **_kwargs):
        print(f"step took {time.process_time() - self.started:.3f} s of CPU", file=sys.stderr)
        self.started = time.process_time()


config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
tokens = torch.randint(config.vocab_size, (1024, 2048))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=int(sys.argv[1]),
    gradient_checkpointing=True,
    bf16=True,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
)
rows = [{"input_ids": row, "labels": row} for row in tokens]
Trainer(model, arguments, train_dataset=rows, callbacks=[Stopwatch()]).train()
