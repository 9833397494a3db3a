"""Plans small models with the real vLLM. scripts/test-vllm installs it, and cuts the network."""

import json
import os
from pathlib import Path

import pytest

from processes import execute

ENVIRONMENT = os.environ.get("SERVING_ENVIRONMENT")
SECONDS = 900
pytestmark = [
    pytest.mark.skipif(not ENVIRONMENT, reason="run scripts/test-vllm"),
    pytest.mark.timeout(SECONDS),
]

WIDTH, INNER, LAYERS, VOCABULARY, KEY_WIDTH = 4096, 8192, 2, 32768, 1024
LINEAR = LAYERS * WIDTH * (2 * WIDTH + 2 * KEY_WIDTH + 3 * INNER)
EMBEDDINGS = 2 * VOCABULARY * WIDTH
TOKEN_BYTES = LAYERS * 2 * KEY_WIDTH * 2
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
}
SERVE = ("--", "vllm", "serve", "model")


def plan(folder, *arguments, device="h100", **config):
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(LLAMA | config))
    programs = Path(ENVIRONMENT, "bin").resolve()
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    variables |= {"VLLM_CACHE_ROOT": str(folder / "cache"), "DO_NOT_TRACK": "1"}
    command = [programs / "torchkeel", "plan", "--device", device, "--json", "plan.json"]
    result = execute(*command, *arguments, cwd=folder, env=variables, timeout=SECONDS)
    print(result.stdout, result.stderr)
    assert not (folder / "cache").exists()
    return json.loads((folder / "plan.json").read_text()), result.stdout


def test_a_compiled_server_on_two_cards_under_load(tmp_path):
    result, _ = plan(tmp_path, "--requests", "1000:50@20", *SERVE, "-tp", "2")
    server, load = result["server"], result["server"]["load"]
    assert (result["verdict"], result["ended"]["by"], result["world_size"]) == ("fits", "served", 2)
    assert server["weights_bytes"] == pytest.approx(2 * (LINEAR + EMBEDDINGS) / 2, rel=0.03)
    assert server["kv_cache_bytes"] == pytest.approx(server["kv_cache_tokens"] * TOKEN_BYTES / 2)
    assert server["max_concurrency"] == pytest.approx(server["kv_cache_tokens"] / 8192)
    assert server["graph_bytes"] > 0
    assert not load["is_overloaded"]
    assert load["first_token_seconds"]["median"] > load["between_tokens_seconds"]["median"] > 0


def test_a_server_that_refuses_says_what_would_start(tmp_path):
    """One request needs 16 GiB of cache, and the server may have 15.8 GiB in all."""
    options = ["--enforce-eager", "--gpu-memory-utilization", "0.2", "--max-num-seqs", "16"]
    result, _ = plan(tmp_path, "--remedies", *SERVE, *options, max_position_embeddings=1 << 21)
    server = result["server"]
    assert [reason["code"] for reason in result["reasons"]] == ["server_refused"]
    assert server["longest_length"] == pytest.approx(server["kv_cache_bytes"] / TOKEN_BYTES, 0.03)
    assert {each["changes"][0]: each["verdict"] for each in result["remedies"]} == {
        **dict.fromkeys(("memory_share", "cache_8bit", "shorter_input", "shard"), "fits"),
        "quantize": "does_not_fit",
    }
    assert result["remedies"][0]["how"] == ["Add to the command: --gpu-memory-utilization 0.95"]


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    ],
    ids=["gptq", "awq"],
)
def test_a_script_generates_with_four_bit_weights_and_logs_its_card(tmp_path, scheme):
    (tmp_path / "batch.py").write_text(
        "import pynvml, torch\n"
        "from vllm import LLM, SamplingParams\n"
        "llm = LLM('model', enforce_eager=True, max_num_seqs=8)\n"
        "prompts = [{'prompt_token_ids': [5] * 40}] * 3\n"
        "answers = llm.generate(prompts, SamplingParams(max_tokens=900))\n"
        "pynvml.nvmlInit()\n"
        "print(len(answers), pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))\n"
    )
    result, output = plan(tmp_path, "batch.py", device="l4", quantization_config=scheme)
    assert (result["verdict"], result["ended"]["by"]) == ("fits", "exit")
    assert "3 NVIDIA L4" in output
    assert result["server"]["weights_bytes"] == pytest.approx(LINEAR / 2 + 2 * EMBEDDINGS, rel=0.04)


def test_experts_with_latent_attention_fall_behind_their_requests(tmp_path):
    config = {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
    config |= {"kv_lora_rank": 512, "q_lora_rank": None, "num_key_value_heads": 32}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    config |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 2048}
    config |= {"n_shared_experts": 1, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    options = ["--enforce-eager", "--max-num-seqs", "64"]
    result, _ = plan(tmp_path, "--requests", "100:40@5000", *SERVE, *options, **config)
    server, load = result["server"], result["server"]["load"]
    assert server["kv_cache_bytes"] == pytest.approx(server["kv_cache_tokens"] * LAYERS * 576 * 2)
    assert (load["is_overloaded"], load["most_at_once"]) == (True, 64)
    # 64 tokens reach nearly every expert, so a step reads them all, at 3.35 TB/s at most.
    reading = LAYERS * 64 * 3 * WIDTH * 2048 * 2 / 3.35e12
    assert reading < load["between_tokens_seconds"]["median"] < 2.5 * reading
