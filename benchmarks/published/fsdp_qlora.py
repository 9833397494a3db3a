"""Llama 2 7B with FSDP and (Q)LoRA on two RTX 3090s, against the peaks that Answer.AI published.

    pip install transformers==4.37.2 peft==0.9.0 accelerate==0.27.2
    torchkeel plan --device rtx-3090 --world-size 2 benchmarks/published/fsdp_qlora.py qlora 4

The settings and the measured figures are those of github.com/AnswerDotAI/fsdp_qlora,
benchmarks_03_2024.md. Its README rules out transformers 4.38 and 4.39, and later ones compute the
loss with fewer copies of the logits.
"""

import argparse

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.modeling_utils import no_init_weights
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

# By kind, batch and length: GiB reserved at the peak.
MEASURED = {
    ("qlora", 1, 512): 4.98,
    ("qlora", 1, 2048): 5.21,
    ("qlora", 4, 2048): 11.22,
    ("qlora", 10, 2048): 20.97,
    ("lora", 1, 512): 10.24,
    ("lora", 1, 2048): 10.22,
    ("lora", 4, 2048): 16.14,
    ("lora", 6, 2048): 21.35,
}
ADAPTED = ["q_proj", "k_proj", "v_proj", "up_proj", "down_proj", "gate_proj"]


def quantize(model):
    """Each weight is quantized on the card, and waits on the host for FSDP to shard it.

    The published loader does this on many threads. That leaves no mark, as it then empties the
    allocator's cache.
    """
    for parent in list(model.model.modules()):
        for name, linear in parent.named_children():
            if isinstance(linear, torch.nn.Linear):
                options = {"quant_type": "nf4", "quant_storage": torch.bfloat16}
                shape = (linear.in_features, linear.out_features)
                layer = Linear4bit(*shape, False, torch.bfloat16, device="meta", **options)
                weight = Params4bit(linear.weight.cuda().data, **vars(layer.weight)).cuda()
                layer.weight = Params4bit(weight.data.cpu(), **vars(weight))
                setattr(parent, name, layer)
    del weight
    torch.cuda.empty_cache()
    for buffer in model.buffers():  # it builds the model in float32, and casts only the weights
        buffer.data = buffer.float()
    model.is_loaded_in_4bit = True


def is_layer(module):
    return isinstance(module, LlamaDecoderLayer)


def is_unit(module):
    return is_layer(module) or (isinstance(module, torch.nn.Linear) and module.weight.requires_grad)


def build(kind):
    config = LlamaConfig(max_position_embeddings=4096, use_cache=False)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
    if kind == "qlora":
        quantize(model)
    lora = LoraConfig(task_type="CAUSAL_LM", r=64, lora_dropout=0.1, target_modules=ADAPTED)
    model = FullyShardedDataParallel(
        get_peft_model(model, lora),
        auto_wrap_policy=CustomPolicy(is_unit),
        device_id=0,
        sync_module_states=True,
    )
    model.enable_input_require_grads()
    reentrant = checkpointing.CheckpointImpl.REENTRANT
    checkpointing.apply_activation_checkpointing(
        model, lambda layer: checkpointing.checkpoint_wrapper(layer, reentrant), is_layer
    )
    return model.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["qlora", "lora"])
    parser.add_argument("batch", type=int)
    parser.add_argument("length", type=int, nargs="?", default=2048)
    options = parser.parse_args()
    measured = MEASURED[options.kind, options.batch, options.length]
    torch.distributed.init_process_group("nccl")
    model = build(options.kind)
    print(f"reserved after sharding: {torch.cuda.memory_reserved() / 2**30:.2f} GiB")
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    while True:  # until the plan ends it; the last line counts
        ids = torch.ones(options.batch, options.length, dtype=torch.long)
        output = model(ids.cuda(), labels=ids.cuda())
        output.loss.backward()
        gib = torch.cuda.max_memory_reserved() / 2**30
        print(f"peak reserved: {gib:.2f} GiB, measured {measured} ({gib / measured - 1:+.1%})")
        optimizer.step()
        optimizer.zero_grad()
        del output


if __name__ == "__main__":
    main()
