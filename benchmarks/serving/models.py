"""The shapes of the models that were measured, as the configs that a plan needs."""

import json

_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "max_position_embeddings"),
)


def _model(name, *sizes, **more):
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        **dict(zip(_SIZES, sizes, strict=True)),
        **more,
    }


def _fp8(config):
    kind = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": kind | {"strategy": "channel", "dynamic": False},
        "input_activations": kind | {"strategy": "token", "dynamic": True},
    }
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    scheme |= {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return config | {"quantization_config": scheme}


_LLAMA = _model("Llama", 32, 4096, 14336, 32, 8, 128256, 131072)
_QWEN = _model("Qwen2", 28, 3584, 18944, 28, 4, 152064, 32768)
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "v_head_dim": 128}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
MODELS = {
    "meta-llama/Llama-3.1-8B": _LLAMA,
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA,
    "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16": _LLAMA | {"quantization_config": _GPTQ},
    "Qwen/Qwen2.5-7B-Instruct": _QWEN,
    "RedHatAI/Qwen2.5-7B-Instruct-fp8-dynamic": _fp8(_QWEN),
    "Qwen/Qwen2.5-72B-Instruct": _model("Qwen2", 80, 8192, 29568, 64, 8, 152064, 32768),
    "Qwen/Qwen3-8B": _model("Qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, head_dim=128),
    "Qwen/Qwen3-32B": _model("Qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "Qwen/Qwen3-30B-A3B": _model(
        *("Qwen3Moe", 48, 2048, 6144, 32, 4, 151936, 40960),
        model_type="qwen3_moe",
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": _model(
        "Mixtral", 32, 4096, 14336, 32, 8, 32000, 32768, head_dim=128
    ),
    "deepseek-ai/DeepSeek-V2-Lite-Chat": _model(
        *("DeepseekV2", 27, 2048, 10944, 16, 16, 102400, 163840),
        model_type="deepseek_v2",
        moe_intermediate_size=1408,
        first_k_dense_replace=1,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        **{"n_group": 1, "topk_group": 1, **_LATENT},
    ),
}


def write_config(name, folder):
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
