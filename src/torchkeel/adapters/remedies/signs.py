"""What a plan's stacks show of the libraries' work. Patterns are for "file:function"."""

import re

from torchkeel.adapters.remedies.changes import Code

DECODES = re.compile(r"(autoencoder\w*|vae)\.py:")
MAKES_SCORES = re.compile(
    r":(eager_attention_forward|get_attention_scores|multi_head_attention_forward)"
)
SHARDS = re.compile(r"torch/distributed/(fsdp|tensor)/|deepspeed/runtime/zero/")
ALREADY_MADE = {
    Code.CHECKPOINTING: r"torch/utils/checkpoint\.py|activation_checkpointing/",
    Code.CHUNKED_LOSS: r"fused_linear|cut_cross_entropy|chunked",
    Code.QUANTIZE: r"/(bitsandbytes|torchao|quantizers)/(?!optim)",
}
# This one is for the names of optimizers' classes.
SMALL_STATE = re.compile(r"8bit|4bit|Adafactor|SGD|Paged", re.IGNORECASE)
