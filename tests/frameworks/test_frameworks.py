"""Plans a small recipe of each framework, unmodified. scripts/test-frameworks installs them.

Nothing is downloaded: the models are configs, and the data is made up here.
"""

import json
import os
import textwrap
from pathlib import Path

import pytest

from processes import execute

ENVIRONMENTS = os.environ.get("FRAMEWORK_ENVIRONMENTS")
SECONDS = 900
pytestmark = [
    pytest.mark.skipif(not ENVIRONMENTS, reason="run scripts/test-frameworks"),
    pytest.mark.timeout(SECONDS),
]

MIB = 1 << 20
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("UNSLOTH_DISABLE_STATISTICS", "AXOLOTL_DO_NOT_TRACK", "YOLO_OFFLINE"), "1"),
    "GRADIO_ANALYTICS_ENABLED": "False",
    "YOLO_AUTOINSTALL": "0",
}

WIDTH, INNER, LAYERS, VOCABULARY, RANK = 2048, 4096, 2, 4096, 8
LINEAR = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
EMBEDDINGS = 2 * VOCABULARY * WIDTH
ADAPTERS = LAYERS * RANK * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))


def run(environment, folder, program, *arguments):
    programs = Path(ENVIRONMENTS, environment, "bin").resolve()
    variables = {
        **OFFLINE,
        "PATH": f"{programs}:{os.environ['PATH']}",
        "HF_HOME": str(folder / "hub"),
        "YOLO_CONFIG_DIR": str(folder),
    }
    return execute(programs / program, *arguments, cwd=folder, env=variables, timeout=SECONDS)


def plan_that_fits(environment, folder, *command):
    options = ["--device", "l4", "--json", "plan.json"]
    result = run(environment, folder, "torchkeel", "plan", *options, *command)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    plan = json.loads((folder / "plan.json").read_text())
    return plan, plan["devices"][0]["peak"]["kinds"], result.stdout + result.stderr


def write(path, text):
    path.write_text(textwrap.dedent(text))


@pytest.fixture
def llama(tmp_path):
    """A folder with a Llama's config and tokenizer in `model`, and instructions in `data.json`."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    rows = [
        {"instruction": f"Count to {n}.", "input": "", "output": " ".join(map(str, range(n)))}
        for n in range(20, 120)
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    pairs = ByteLevelBPETokenizer()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    pairs.train_from_iterator(map(str, rows), special_tokens=[*specials.values()])
    pairs.save(str(tmp_path / "pairs.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "pairs.json"), **specials)
    tokenizer.save_pretrained(tmp_path / "model")
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=16,
        vocab_size=VOCABULARY,
    ).save_pretrained(tmp_path / "model")
    return tmp_path


def test_unsloth_trains_in_four_bits(llama):
    source = f"""
        from unsloth import FastLanguageModel
        from datasets import load_dataset
        from trl import SFTConfig, SFTTrainer

        model, tokenizer = FastLanguageModel.from_pretrained("model", 512, load_in_4bit=True)
        model = FastLanguageModel.get_peft_model(
            model, r={RANK}, use_gradient_checkpointing="unsloth"
        )
        data = load_dataset("json", data_files="data.json", split="train")
        settings = SFTConfig(
            "out", dataset_text_field="output", per_device_train_batch_size=2, max_steps=60,
            gradient_accumulation_steps=2, optim="adamw_8bit", report_to="none",
        )
        SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer).train()
        """
    write(llama / "train.py", source)
    plan, kinds, output = plan_that_fits("unsloth", llama, "train.py")
    assert "ldconfig" not in output
    assert plan["steps"] >= 2
    assert kinds["parameters"] == pytest.approx(LINEAR / 2 + 2 * EMBEDDINGS + 4 * ADAPTERS, abs=MIB)


def test_axolotl_trains_with_flash_attention_and_evaluates(llama):
    settings = f"""
        base_model: model
        datasets: [{{path: data.json, type: alpaca}}]
        val_set_size: 0.1
        evals_per_epoch: 2
        output_dir: out
        sequence_len: 512
        sample_packing: true
        eval_sample_packing: false
        flash_attention: true
        adapter: lora
        lora_r: {RANK}
        lora_alpha: 16
        lora_target_linear: true
        micro_batch_size: 1
        gradient_accumulation_steps: 1
        num_epochs: 2
        optimizer: adamw_torch
        learning_rate: 0.0002
        bf16: true
        """
    write(llama / "lora.yml", settings)
    plan, kinds, _ = plan_that_fits("axolotl", llama, "--", "axolotl", "train", "lora.yml")
    assert "flash_attn_assumed" in [note["code"] for note in plan["notes"]]
    assert [each["batches"] for each in plan["coverage"]["evaluations"]][:1] == [10]
    assert kinds["parameters"] == pytest.approx(2 * (LINEAR + EMBEDDINGS) + 4 * ADAPTERS, abs=MIB)


def test_llama_factory_trains_every_weight(llama):
    (llama / "dataset_info.json").write_text(json.dumps({"counting": {"file_name": "data.json"}}))
    settings = """
        model_name_or_path: model
        stage: sft
        do_train: true
        finetuning_type: full
        dataset_dir: .
        dataset: counting
        template: alpaca
        cutoff_len: 512
        output_dir: out
        per_device_train_batch_size: 2
        bf16: true
        report_to: none
        """
    write(llama / "full.yaml", settings)
    command = ["--", "llamafactory-cli", "train", "full.yaml"]
    _, kinds, _ = plan_that_fits("llamafactory", llama, *command)
    floats = 4 * (LINEAR + EMBEDDINGS)  # it trains a copy in float32
    assert kinds["parameters"] == pytest.approx(floats, abs=MIB)
    assert kinds["optimizer_state"] == pytest.approx(2 * floats, abs=MIB)


def test_ultralytics_trains_and_validates(tmp_path):
    from PIL import Image

    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for number in range(64):
        Image.new("RGB", (320, 240), (number, 0, 0)).save(tmp_path / f"images/{number}.jpg")
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    data = {"path": str(tmp_path), "train": "images", "val": "images", "names": ["box"]}
    (tmp_path / "boxes.yaml").write_text(json.dumps(data))
    options = ["model=yolo11n.yaml", "data=boxes.yaml", "imgsz=320", "batch=8", "workers=1"]
    options += ["epochs=3", "plots=False"]
    plan, kinds, _ = plan_that_fits("unsloth", tmp_path, "--", "yolo", "train", *options)
    assert plan["steps"] >= 2
    assert [each["batches"] for each in plan["coverage"]["evaluations"]][:1] == [64 // (2 * 8)]
    # The 2.6 million of its model card in float32, and at most its moving average besides.
    assert 4 * 2.55e6 < kinds["parameters"] < 2 * 4 * 2.7e6


def test_whisper_transcribes(tmp_path):
    source = """
        import numpy, whisper

        model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 384, 6, 1, 51865, 448, 384, 6, 1))
        noise = numpy.random.default_rng(0).normal(0, 0.1, 5 * 16_000).astype("float32")
        print("segments:", len(model.to("cuda").transcribe(noise)["segments"]))
        """
    write(tmp_path / "transcribe.py", source)
    _, kinds, output = plan_that_fits("unsloth", tmp_path, "transcribe.py")
    assert "segments:" in output
    # The embeddings of tokens and positions, a causal mask, two convolutions and two blocks.
    floats = 384 * (51865 + 448 + 1500) + 448**2 + 3 * 384 * (80 + 384) + (12 + 16) * 384**2
    assert kinds["parameters"] == pytest.approx(4 * floats, rel=0.01)
