"""An ordinary torchrun script that trains transformers' Llama-70B with FSDP2. How many cards?

torchkeel plan --device h100 --world-size 64 examples/train_llama_fsdp.py
torchkeel plan --device h100 -- torchrun --nproc-per-node 8 examples/train_llama_fsdp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=80)
parser.add_argument("--tokens", type=int, default=4096, help="in each rank's batch")
parser.add_argument("--steps", type=int, default=1000)
arguments = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

config = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=arguments.layers,
    num_attention_heads=64,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):  # the whole model would fit on no card
    model = LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for layer in model.model.layers:
    fully_shard(layer, mp_policy=precision)
fully_shard(model, mp_policy=precision)
model.to_empty(device=device)
model.init_weights()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

for step in range(arguments.steps):
    tokens = torch.randint(config.vocab_size, (1, arguments.tokens), device=device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
