"""Invented weights can be saved and loaded, replace no old file, and are never left behind."""

import importlib.util
import os
import textwrap

import pytest

from plans import contents, plan
from processes import python

TRAINING = """
import io, json, os, pickle, shutil, numpy, safetensors.torch, torch
torch.save(torch.arange(10), "tokens.pt")
model = torch.nn.Linear(2048, 2048, bias=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    model(torch.randn(64, 2048, device="cuda")).square().mean().backward()
    optimizer.step()
state, array = model.state_dict(), model.weight.detach().cpu().numpy()
torch.save(state, buffer := io.BytesIO())

def write(path, data, mode="wb"):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, mode) as file:
        file.write(data)
"""


def run(folder, rest, *options, **settings):
    result = plan(folder, TRAINING + textwrap.dedent(rest), *options, **settings)
    assert (result.returncode, result.json["steps"]) == (0, 2), result.stderr
    return result


def files(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


def test_allowed_paths_get_no_weights_by_any_route_and_lose_no_checkpoint(tmp_path):
    routes = ["save", "safe", "copy", "buffer", "rename", "link", "array.npy", "text", "json"]
    routes += ["train.log", "deleted", "begun"]
    (tmp_path / "old").mkdir()
    for name in routes:
        (tmp_path / "old" / name).write_bytes(b"\0a week of training")
    for name in "text", "json", "train.log", "notes.log":
        (tmp_path / "old" / name).write_text("old\n")
    before = files(tmp_path)
    source = """
        for place in "old", "new":
            write(f"{place}/notes.log", b"new\\n", "ab"), os.chdir(place)
            torch.save(state, "save")
            safetensors.torch.save_file(state, "safe")
            shutil.copyfile("save", "copy")
            write("buffer", buffer.getvalue()), write("train.log", buffer.getvalue(), "ab")
            torch.save(state, "draft"), os.replace("draft", "rename")
            write("link", b""), os.remove("link"), os.link("save", "link")
            numpy.save("array.npy", array), numpy.savetxt("text", array[:4])
            write("json", json.dumps({"weight": array[:2].tolist()}), "w")
            assert torch.load("copy")["weight"].shape == (2048, 2048)
            os.chdir("..")
        os.remove("old/deleted"), open("old/begun", "wb")
        """
    names = [f"{place}/{name}" for place in ("old", "new") for name in (*routes, "notes.log")]
    result = run(tmp_path, source, *(f"--allow-writes={name}" for name in names))
    assert files(tmp_path) == before | {"old/notes.log": b"old\nnew\n", "new/notes.log": b"new\n"}
    assert result.json["unchanged"] == sorted(str(tmp_path / "old" / name) for name in routes)
    assert "because it would be lost, and may be a real checkpoint" in result.text


def test_an_allowed_folder_stays_whole_or_keeps_only_its_logs(tmp_path):
    source = """
        large = {"w": torch.empty(1 << 13, 1 << 13, device="cuda"), "n": torch.arange(3)}
        write("run/any name/config.json", b"{}"), write("run/any name/log", b"a b", "ab")
        torch.save(large, "run/any name/large")
        safetensors.torch.save_file(large, "large.safetensors", metadata={"format": "pt"})
        for name in "run/any name/large", "large.safetensors":
            assert os.stat(name).st_blocks * 512 < os.stat(name).st_size / 100
        assert torch.load("run/any name/large", mmap=True, map_location="cpu")["w"].shape[0] == 8192
        assert safetensors.torch.load_file("large.safetensors")["n"].dtype == torch.int64
        write("run/latest", b"any name"), write("run/DONE", b""), write("run/log", b"2", "ab")
        os.symlink("run/any name", "last")

        write("report/metrics.json", b"{}"), write("report/plot", b"\\x89PNG\\0")
        write("report/memory", pickle.dumps({"segments": [], "device_traces": []}))
        """
    options = [f"--allow-writes={name}" for name in ("run", "last", "report", "tokens.pt")]
    result = run(tmp_path, source, *options)
    assert set(contents(tmp_path)) == {
        *("tokens.pt", "run", "run/log"),
        *("report", "report/metrics.json", "report/plot", "report/memory"),
    }
    assert str(tmp_path / "run/any name") in result.json["removed"]
    assert "because run/any name/large may hold invented weights" in result.text


def test_data_made_beside_unwritten_weights_stays_until_those_are_read(tmp_path):
    source = """
        import numpy, torch
        model = torch.nn.Linear(2048, 2048)
        numpy.save("tokens.npy", torch.arange(10).numpy())
        numpy.save("weights.npy", model.weight.detach().numpy())
        """
    plan(tmp_path, source, "--allow-writes=tokens.npy", "--allow-writes=weights.npy")
    assert set(contents(tmp_path)) == {"tokens.npy"}


def test_the_trainer_rotates_no_old_checkpoint_away(tmp_path):
    old = tmp_path / "out/checkpoint-500"
    old.mkdir(parents=True)
    (old / "model.safetensors").write_bytes(b"\0precious")
    (old / "trainer_state.json").write_text("{}")
    before = contents(tmp_path)
    source = """
        import os, torch, transformers as hf
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=128, n_head=2))
        data = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * 32
        arguments = hf.TrainingArguments(
            "out", save_steps=1, save_total_limit=2, fp16=True, num_train_epochs=1
        )
        hf.Trainer(model, arguments, train_dataset=data).train()
        assert sorted(os.listdir("out")) == ["checkpoint-3", "checkpoint-4"]
        hf.GPT2LMHeadModel.from_pretrained("out/checkpoint-4")
        """
    result = plan(tmp_path, source, "--allow-writes=out", env={"HF_HUB_OFFLINE": "1"})
    assert contents(tmp_path) == before
    assert (result.returncode, result.json["steps"]) == (0, 4), result.stderr
    assert result.json["unchanged"] == [str(old)]


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
@pytest.mark.slow
def test_lightning_keeps_its_old_checkpoint_and_gains_a_log(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/best.ckpt").write_bytes(b"\0precious")
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(512, 512)
            def training_step(self, batch):
                self.log("loss", loss := self.layer(batch).square().mean())
                return loss
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            "out", "best", every_n_train_steps=1, save_last=True, enable_version_counter=False
        )
        csv = lightning.pytorch.loggers.CSVLogger("logs")
        trainer = lightning.Trainer(max_steps=3, callbacks=saver, logger=csv, log_every_n_steps=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9, 512)))
        Model.load_from_checkpoint("out/best.ckpt")
        """
    result = plan(tmp_path, source, "--allow-writes=out", "--allow-writes=logs")
    assert (result.returncode, result.json["steps"]) == (0, 3), result.stderr
    assert os.listdir(tmp_path / "out") == ["best.ckpt"]
    assert (tmp_path / "out/best.ckpt").read_bytes() == b"\0precious"
    assert "loss" in (tmp_path / "logs/lightning_logs/version_0/metrics.csv").read_text()


RESUMING = """
import glob, json, os, lightning, torch, transformers as hf
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9000, n_layer=1, n_embd=32, n_head=2))
data = [{"input_ids": torch.arange(8) + n, "labels": torch.arange(8) + n} for n in range(16)]
trainer = hf.Trainer(model, hf.TrainingArguments("out", max_steps=2), train_dataset=data)
losses = [trainer.train(bool(glob.glob("out/checkpoint-*"))).training_loss]

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        losses.append((loss := self.model(**batch).loss).item())
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
last = next(iter(glob.glob("lightning_logs/*/checkpoints/*")), None)
lightning.Trainer(max_steps=2).fit(Module(), torch.utils.data.DataLoader(data), ckpt_path=last)

with open("scores.jsonl", "a+") as file:
    file.seek(0)
    for sample in data[len(file.readlines()):3]:
        print(model.to(device)(sample["input_ids"][None].to(device)).logits.max().item(), file=file)
print(json.dumps([losses, open("scores.jsonl").read()]))
"""


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
@pytest.mark.slow
def test_a_real_run_that_resumes_what_it_finds_is_the_same_after_a_plan(tmp_path):
    for name in "planned", "fresh":
        (tmp_path / name).mkdir()
    result = plan(tmp_path / "planned", RESUMING, "--steps=all")
    assert (result.json["steps"], result.json["ended"]["exit_status"]) == (4, 0), result.stderr
    in_both = (
        f"import os\nfor name in 'planned', 'fresh':\n os.chdir({str(tmp_path)!r} + '/' + name)"
    )
    real = python(f"{in_both}\n exec({RESUMING!r})", env={"CUDA_VISIBLE_DEVICES": ""})
    after_a_plan, without = (line for line in real.stdout.splitlines() if line.startswith("[["))
    assert after_a_plan == without != result.stdout.splitlines()[-1]
