"""A model's folder that holds a config and no weights."""

from measured_jobs import MIB, measure, needs

SETUP = """
    from pathlib import Path
    from measuring import *
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

    def folder(name, **settings):
        LlamaConfig(
            hidden_size=1024, intermediate_size=2048, num_hidden_layers=1, num_attention_heads=8,
            vocab_size=2048, **settings,
        ).save_pretrained(name)
        return name

    def held(name, **options):
        model = AutoModelForCausalLM.from_pretrained(name, **options).cuda()
        model(torch.zeros(1, 8, dtype=torch.long, device="cuda"))
        return sum(each.nbytes for each in model.parameters() if each.dim() == 2)
"""
LINEAR = 4 * 1024 * 1024 + 3 * 1024 * 2048
EMBEDDING = 2 * MIB


def test_the_model_is_planned_from_its_config_and_the_plan_says_so(tmp_path):
    source = """
    report(plain=held(folder("plain")))
    report(tied=held(folder("tied", dtype="bfloat16", tie_word_embeddings=True), device_map="auto"))
    Path("plain/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    report(pointer=held("plain", dtype=torch.half))
    Path("plain/model.safetensors").write_text("damaged")
    try:
        held("plain")
    except Exception as error:
        report(damaged=type(error).__name__)
    """
    result = measure(tmp_path, SETUP + source)
    assert result.figures == {
        "plain": 4 * (LINEAR + 2 * EMBEDDING),
        "tied": 2 * (LINEAR + EMBEDDING),
        "pointer": 2 * (LINEAR + 2 * EMBEDDING),
        "damaged": "SafetensorError",
    }
    assert "plain holds no weights, so the model was planned from its config.json" in result.text
    assert "float32 was assumed" in result.notes["no_dtype"]


@needs("bitsandbytes")
def test_a_quantized_config_gives_a_quantized_model(tmp_path):
    source = """
    four, eight = BitsAndBytesConfig(load_in_4bit=True), BitsAndBytesConfig(load_in_8bit=True)
    report(asked=held(folder("plain", dtype="float16"), quantization_config=four))
    report(stored=held(folder("four", dtype="float16", quantization_config=four.to_dict())))
    model = AutoModelForCausalLM.from_pretrained("plain", quantization_config=eight)
    report(eight=model.model.layers[0].mlp.up_proj.weight.nbytes)
    """
    in_four_bits = LINEAR // 2 + 2 * 2 * EMBEDDING
    figures = measure(tmp_path, SETUP + source).figures
    assert figures == {"asked": in_four_bits, "stored": in_four_bits, "eight": 1024 * 2048}
