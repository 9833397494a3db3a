"""A long generation is shortened, and must give what the whole one does."""

import pytest

from plans import plan

pytest.importorskip("transformers")

PROGRAM = """
    import torch, transformers
    from torchkeel.adapters import generation
    generation._SHORT_TOKENS = {short}
    config = transformers.{family}Config(
        hidden_size=1024, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8,
        num_key_value_heads=8, vocab_size=2000, **{config}
    )
    with torch.device("cuda"):
        model = transformers.{family}ForCausalLM(config).half().eval()
        prompt = torch.randint(10, 2000, (16, 20))
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=120, max_new_tokens=120,
        pad_token_id=0, **{options}
    )
    assert tokens.shape == (16, 140) and "forward" not in vars(model)
"""


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("Llama", {}, {"do_sample": True}),
        ("Mistral", {"sliding_window": 64}, {"num_beams": 2}),
    ],
)
@pytest.mark.slow
def test_memory_and_time_are_those_of_every_token(tmp_path, family, config, options):
    def planned(short):
        source = PROGRAM.format(short=short, family=family, config=config, options=options)
        return plan(tmp_path, source, device="a100-40gb").json

    shortened, whole = planned(48), planned(1000)
    assert [note["code"] for note in shortened["notes"]] == ["generation"]
    assert (whole["notes"], shortened["verdict"]) == ([], "fits")
    [ours], [theirs] = shortened["devices"], whole["devices"]
    assert ours["peak_allocated_bytes"] == pytest.approx(theirs["peak_allocated_bytes"], rel=0.02)
    assert ours["time"]["seconds"] == pytest.approx(theirs["time"]["seconds"], rel=0.15)
    ours, theirs = ours["time"]["generation"], theirs["time"]["generation"]
    assert (ours["sequences"], ours["prompt_tokens"], ours["new_tokens"]) == (16, 20, 120)
    assert ours == pytest.approx(theirs, rel=0.15)


def test_the_first_token_and_the_rate_are_those_of_one_call(tmp_path):
    source = """
        import torch, transformers
        config = transformers.LlamaConfig(
            hidden_size=8192, intermediate_size=32768, num_hidden_layers=2, vocab_size=2000,
            num_attention_heads=64,
        )
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.half).eval()
            prompt = torch.randint(10, 2000, (2, 256))
        model.generate(prompt[:, :4], max_new_tokens=1, pad_token_id=0)
        for _ in range(500):
            model.generate(prompt, min_new_tokens=60, max_new_tokens=60, pad_token_id=0)
    """
    result = plan(tmp_path, source, device="l4")
    time = result.json["devices"][0]["time"]
    call, weights = time["generation"], 2 * 16 * 8192**2
    assert (call["sequences"], call["prompt_tokens"], call["new_tokens"]) == (2, 256, 60)
    # An L4 does at most 121 TFLOPS, and reads the weights for each token at up to 300 GB/s.
    assert 1 < call["first_token_seconds"] / (2 * weights * 512 / 121e12) < 3
    assert 0.7 < call["tokens_per_second"] / (2 * 300e9 / (2 * weights)) < 1
    assert time["seconds"] == pytest.approx(500 * call["seconds"], rel=0.05)
    assert "For 2 sequences with 256 prompt tokens, generate takes about" in result.text
