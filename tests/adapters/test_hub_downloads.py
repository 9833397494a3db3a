"""A plan takes only headers and small tensors from the hub, and leaves no hollow file behind."""

import json
import os
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plans import contents, plan
from processes import python
from stand_in_hub import COMMIT, TOKEN, Hub
from torchkeel.adapters.hollow_download import FIRST_BYTES, HOLES, write_hollow

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

MiB = 1 << 20


def write_weights(path, large_bytes=32 * MiB):
    """Two small tensors around a large one, which takes no disk."""
    end = 4 + large_bytes
    header = {
        "first": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
        "large": {"dtype": "F32", "shape": [large_bytes // 4], "data_offsets": [4, end]},
        "last": {"dtype": "U8", "shape": [2], "data_offsets": [end, end + 2]},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write((1016).to_bytes(8, "little") + json.dumps(header).encode().ljust(1016))
        file.write(bytes([1, 2, 3, 4]))
        file.seek(large_bytes, os.SEEK_CUR)
        file.write(bytes([5, 6]))


@pytest.fixture
def hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


def weights_under(folder):
    return [path for path in folder.rglob("*.safetensors") if ".no_exist" not in path.parts]


READ = """
        import os, shutil, huggingface_hub as hub, pytest, safetensors.torch, torch

        def check(path):
            tensors = safetensors.torch.load_file(path, device="cuda")
            assert tensors["first"].tolist() + tensors["last"].tolist() == [1, 2, 3, 4, 5, 6]
            assert tensors["large"].shape == (8 << 20,)
"""


def test_every_way_to_download_skips_the_large_tensors(tmp_path, hub):
    for name in ("gated/one/model", "me/parts/unet/weights", "me/parts/vae/weights"):
        write_weights(hub.root / f"{name}.safetensors")
    (hub.root / "me/parts/unet/config.json").write_text("{}")
    result = plan(
        tmp_path,
        READ
        + """
        torch.ones(1 << 20, device="cuda").sum().item()  # downloads go on after an invented value
        shutil.copytree(hub.snapshot_download("me/parts"), "copied")
        with pytest.raises(hub.errors.GatedRepoError):
            hub.hf_hub_download("gated/one", "model.safetensors", token=False)
        with pytest.raises(hub.errors.EntryNotFoundError):
            hub.hf_hub_download("gated/one", "absent.safetensors")
        check(hub.hf_hub_download("gated/one", "model.safetensors"))
        check(hub.hf_hub_download("gated/one", "model.safetensors", local_files_only=True))
        check(hub.try_to_load_from_cache("gated/one", "model.safetensors"))
        check(hub.hf_hub_download("me/parts", "weights.safetensors", subfolder="vae"))
        folder = hub.snapshot_download("me/parts", cache_dir="own-cache")
        check(f"{folder}/unet/weights.safetensors")
        assert open(f"{folder}/unet/config.json").read() == "{}"
        hub.snapshot_download("me/parts", local_dir="local")
        check("local/vae/weights.safetensors")
        with safetensors.safe_open("local/unet/weights.safetensors", "pt") as file:
            assert file.metadata() is None
        hub.snapshot_download("me/parts", local_dir="hf/local")
        shutil.copy(f"{folder}/vae/weights.safetensors", "hf/copy.safetensors")
        """,
        env=hub.environment(tmp_path / "hf"),
    )
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    assert "96.0 MiB of weights were not downloaded" in result.text
    assert hub.sent() < MiB
    to_storage = [request for request in hub.requests if request.server == "Storage"]
    assert len(to_storage) == 3 * 3  # the header and two small tensors, once for each file
    assert not any(request.token for request in to_storage)
    assert f"Bearer {TOKEN}" in {request.token for request in hub.requests}
    assert weights_under(tmp_path) == []
    assert sorted(os.listdir(tmp_path)) == ["hf", "own-cache", "program.py"]


@pytest.mark.slow
def test_a_busy_hub_is_asked_again_and_never_for_the_whole_file(tmp_path, hub):
    write_weights(hub.root / "me/one/model.safetensors")
    hub.troubles += [("HEAD", 429), ("HEAD", 503), ("GET", 429), ("GET", "cut")]
    source = (
        READ
        + """
        check(hub.hf_hub_download("me/one", "model.safetensors"))
        """
    )
    result = plan(tmp_path, source, env=hub.environment(tmp_path / "home"))
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    assert not hub.troubles
    assert hub.sent() < MiB


def test_the_cache_only_gains_whole_files_and_allowed_paths_no_hollow_ones(tmp_path, hub):
    write_weights(hub.root / "me/model/model.safetensors")
    (hub.root / "me/model/config.json").write_text("{}")
    repository = tmp_path / "hf/hub/models--me--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    source = """
        import shutil, huggingface_hub as hub
        shutil.copytree(hub.snapshot_download("me/model"), "copied")
        hub.snapshot_download("me/model", local_dir="local")
        hub.file_exists("me/model", "absent.json")
        """
    options = [f"--allow-writes={name}" for name in ("copied", "local", "hf")]
    result = plan(tmp_path, source, *options, env=hub.environment(tmp_path / "hf"))
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    [blob], pointer = (repository / "blobs").iterdir(), repository / "snapshots" / COMMIT
    assert result.json["downloaded"] == [str(blob), str(pointer / "config.json")]
    files = {tmp_path / name: data for name, data in contents(tmp_path).items() if data}
    assert files == {
        blob: b"{}",
        pointer / "config.json": b"{}",
        repository / "refs/main": b"0" * 40,
    }


def test_torch_hub_keeps_weights_and_repositories_but_no_other_file(tmp_path, hub):
    import torch

    torch.save({"w": torch.ones(2)}, hub.root / "weights.pt")
    with zipfile.ZipFile(hub.root / "main.zip", "w") as archive:
        archive.writestr("repo-main/", "")
        archive.writestr("repo-main/hubconf.py", "def answer(): return 42")
    source = f"""
        import torch
        url = "{hub.storage}"
        torch.ones(1 << 20, device="cuda").sum().item()
        assert torch.hub.load_state_dict_from_url(url + "/weights.pt")["w"].tolist() == [1, 1]
        torch.hub.download_url_to_file(url + "/main.zip", "to unpack.zip")
        torch.hub._git_archive_link = lambda *_: url + "/main.zip"
        assert torch.hub.load("me/repo:main", "answer", trust_repo=True, skip_validation=True) == 42
        open(torch.hub.get_dir() + "/checkpoints/weights.pt", "r+b").write(b"spoilt")
        open(torch.hub.get_dir() + "/me_repo_main/hubconf.py", "a").write("spoilt")
        """
    result = plan(tmp_path, source, env={"TORCH_HOME": str(tmp_path), "no_proxy": "127.0.0.1"})
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    assert {name: data for name, data in contents(tmp_path).items() if data is not None} == {
        "hub/checkpoints/weights.pt": (hub.root / "weights.pt").read_bytes(),
        "hub/me_repo_main/hubconf.py": b"def answer(): return 42",
    }


def test_what_cannot_be_skipped_is_announced_and_what_is_cached_is_used(tmp_path, hub):
    write_weights(hub.root / "me/cached/model.safetensors")
    write_weights(hub.root / "whole/one/model.safetensors", 64 * MiB)
    write_weights(hub.root / "me/cached/pytorch_model.bin", 64 * MiB)
    environment = hub.environment(tmp_path / "hf")
    download = "import huggingface_hub as h; h.hf_hub_download('me/cached', 'model.safetensors')"
    python(download, env=environment)
    hub.requests.clear()
    result = plan(
        tmp_path,
        READ
        + """
        path = hub.hf_hub_download("me/cached", "model.safetensors")
        assert path.startswith(os.environ["HF_HOME"])
        check(path)
        hub.hf_hub_download("whole/one", "model.safetensors")
        hub.hf_hub_download("me/cached", "pytorch_model.bin")
        hub.constants.HF_HUB_OFFLINE = True
        check(hub.hf_hub_download("me/cached", "model.safetensors"))
        with pytest.raises(hub.errors.LocalEntryNotFoundError):
            hub.hf_hub_download("me/other", "model.safetensors")
        """,
        env=environment,
    )
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    assert hub.sent("me/cached/model.safetensors") == 0
    assert "all 64.0 MiB of model.safetensors: it could not be read with range" in result.text
    assert "all 64.0 MiB of pytorch_model.bin: a plan can skip" in result.text
    assert "model.safetensors of me/other is not in the cache" in result.text
    [whole] = (tmp_path / "hf").rglob("models--whole--one/snapshots/*/model.safetensors")
    assert whole.read_bytes() == (hub.root / "whole/one/model.safetensors").read_bytes()


@pytest.mark.slow
def test_transformers_loads_shards_and_a_real_run_still_downloads_them(tmp_path, hub):
    config = transformers.LlamaConfig(
        vocab_size=20_000, hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(hub.root / "me/llama", max_shard_size="23MB")
    small = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_layer=0, n_embd=12))
    small.config.save_pretrained(hub.root / "me/old")
    pytest.importorskip("torch").save(small.state_dict(), hub.root / "me/old/pytorch_model.bin")
    environment = hub.environment(tmp_path / "hf")
    result = plan(
        tmp_path,
        """
        from transformers import GPT2Model, LlamaForCausalLM
        GPT2Model.from_pretrained("me/old")
        model = LlamaForCausalLM.from_pretrained("me/llama", device_map="cuda")
        print(model.model.norm.weight.sum().item())
        """,
        env=environment,
    )
    assert result.stdout == "256.0\n", result.stderr
    assert result.json["devices"][0]["peak_allocated_bytes"] >= model.get_memory_footprint()
    assert hub.sent() < 3 * MiB
    # Asking for a conversion to safetensors begins with a look at the repository's history.
    assert not any("/commits/" in request.path for request in hub.requests)
    assert weights_under(tmp_path) == []
    real = python(
        "import huggingface_hub as h; print(h.snapshot_download('me/llama'))", env=environment
    )
    for shard in (hub.root / "me/llama").glob("*.safetensors"):
        with open(os.path.join(real.stdout.strip(), shard.name), "rb") as file:
            assert file.read() == shard.read_bytes()


def test_a_local_file_larger_than_ram_is_unknown_and_never_read(tmp_path):
    write_weights(tmp_path / "huge.safetensors", 1 << 40)
    result = plan(
        tmp_path,
        """
        import resource, safetensors, torch
        with safetensors.safe_open("huge.safetensors", "pt", device=0) as file:
            part = file.get_slice("large")[: 1 << 30]
            print(part.device, file.get_tensor("last").tolist(), part[0].item())
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
        """,
    )
    (tmp_path / "huge.safetensors").unlink()
    assert result.stdout == "cuda:0 [5, 6] 0.5\n", result.stderr
    assert result.json["ended"]["exit_status"] == 0, result.stderr


@given(st.lists(st.sampled_from([0, 1, 100, 70_000, MiB, MiB + 1]), max_size=14))
def test_a_tensor_has_its_bytes_or_is_listed_as_a_hole(tmp_path_factory, sizes):
    import torch

    tensors = {
        f"t{n}": torch.full([size], n + 1, dtype=torch.uint8) for n, size in enumerate(sizes)
    }
    whole, path = safetensors.save(tensors), tmp_path_factory.getbasetemp() / "hollow"
    write_hollow(path, len(whole), whole[:16], lambda start, end: whole[start:end])
    with safetensors.safe_open(path, "pt") as file:
        holes = json.loads(file.metadata()[HOLES])
        for name, tensor in tensors.items():
            assert tensor.nbytes >= MiB if name in holes else file.get_tensor(name).equal(tensor)
            assert name in holes or tensor.nbytes <= MiB


@pytest.mark.parametrize(
    "header", [b"<html>", b"[1]", b'{"a": 1}', b'{"a": {"data_offsets": [0, 999999]}}', b"\xff"]
)
def test_what_is_no_safetensors_file_is_left_to_the_real_download(tmp_path, header):
    first = (len(header).to_bytes(8, "little") + header).ljust(FIRST_BYTES)
    with pytest.raises(ValueError):  # noqa: PT011
        write_hollow(tmp_path / "hollow", len(first), first, None)
    assert not list(tmp_path.iterdir())
