import dataclasses
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_gpu import pretend
from processes import python, torchkeel
from torchkeel.base.errors import InputError, UsageError
from torchkeel.cli import main
from torchkeel.hardware.catalog import device_profiles, find_profile
from torchkeel.hardware.profile_file import MAX_FILE_BYTES

HEADER = "format_version = 1\n[devices.mine]\n"
MINE = HEADER + 'architecture = "sm_86"\ntotal_memory = "12 GiB"\n'


@pytest.fixture
def own_profiles(tmp_path, monkeypatch):
    path = tmp_path / "my devices.toml"
    monkeypatch.setenv("TORCHKEEL_DEVICES", str(path))

    def write(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_every_profile_has_a_source_and_answers_to_all_its_names():
    for profile in device_profiles():
        assert profile.sources
        assert profile.shared_memory_per_block_optin <= profile.shared_memory_per_multiprocessor
        for name in (profile.name, profile.product, *profile.aliases):
            assert find_profile(name) == profile


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("A100 80GB", "a100-80gb"),
        ("a100_80g", "a100-80gb"),
        ("80 GB A100", "a100-80gb"),
        (" nvidia\N{NO-BREAK SPACE}A100\N{EN DASH}40GiB\n", "a100-40gb"),
        ("H100", "h100-80gb"),
        ("NVIDIA H100", "h100-80gb"),
        ("RTX4090", "rtx-4090"),
        ("4090", "rtx-4090"),
        ("Orin", "jetson-orin"),
        ("Intel\N{REGISTERED SIGN} Arc\N{TRADE MARK SIGN} B580", "arc-b580"),
        ("Intel Max 1550", "max-1550"),
        ("L4", "l4"),
        ("T4 16GB", "t4"),
        ("L4 24 GB", "l4"),
        ("RTX4090 24G", "rtx-4090"),
        ("A10 24GB", "a10"),
        ("A10G 24GB", "a10g"),
        ("L40 48GB", "l40"),
        ("Tesla V100-PCIE-32GB", "v100-pcie-32gb"),
        ("V100 32GB", "v100-32gb"),
        ("A100 80GB PCIe", "a100-pcie-80gb"),
        ("PCIe A100 40 GB", "a100-pcie-40gb"),
        ("141 GB H200", "h200"),
        ("H200 141GB PCIe", "h200-nvl"),
        ("RTX PRO 6000 Max-Q", "rtx-pro-6000-max-q"),
        ("4060", "rtx-4060"),
        ("4060 Laptop", "rtx-4060-laptop"),
        ("A100 MIG 1g.10gb", "a100-mig-1g-10gb"),
        ("7900XTX", "rx-7900-xtx"),
        ("B60", "arc-pro-b60"),
        ("A100 SXM 80GB HBM2e", "a100-80gb"),
        ("H100 94GB", "h100-nvl"),
        ("H100 PCIe 80GB", "h100-pcie"),
        ("GH200 96GB", "gh200"),
        ("A6000", "rtx-a6000"),
        ("6000 Ada", "rtx-6000-ada"),
        ("RTX PRO 6000 96GB", "rtx-pro-6000"),
        ("4060Ti", "rtx-4060-ti-16gb"),
    ],
)
def test_names_are_forgiving(typed, name):
    assert find_profile(typed).name == name


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("A100", "could mean a100-40gb or a100-80gb"),
        ("T4 24GB", "did you mean t4"),
        ("RTX 3060 8GB", "did you mean rtx-3060"),
        ("RTX 3050", "did you mean rtx-3050-laptop"),
        ("B200 PCIe", "did you mean b200"),
        ("RTX 4060 Ti 8GB", "did you mean rtx-4060-ti-16gb"),
        ("RTX 4080 Laptop", "did you mean rtx-4080"),
        ("RTX 6000", "could mean"),
        ("PCIe 16GB", "no device is called"),
        ("RTX 4090 Ti", "did you mean rtx-4090"),
        ("32GB", "no device is called"),
        ("", "no device is called"),
        ("x" * 1000, "at most"),
    ],
)
def test_another_card_is_never_taken_for_a_near_one(typed, message):
    with pytest.raises(UsageError, match=message):
        find_profile(typed)


@given(st.sampled_from(device_profiles()), st.sampled_from(" _-"), st.booleans())
def test_case_and_separators_never_matter(profile, separator, upper):
    typed = profile.name.replace("-", separator)
    assert find_profile(typed.upper() if upper else typed).name == profile.name


def test_pcie_cards_have_no_nvlink():
    cards = [card for card in device_profiles() if re.search("pcie|nvl|mig", card.name)]
    assert len(cards) > 10
    assert not any(card.nvlink_gb_per_second for card in cards)


def test_a_price_is_saved_for_one_card_and_changes_nothing_else(own_profiles):
    own_profiles("format_version = 1")
    ours = find_profile("l4")
    own_profiles(
        'format_version = 1\n[devices.l4]\nbased_on = "l4"\nprice_per_hour = 0.8\n'
        '[devices.half]\nbased_on = "l4"\ntotal_memory = "11 GiB"\n'
    )
    assert find_profile("l4") == dataclasses.replace(ours, price_per_hour=0.8)
    assert find_profile("half").price_per_hour is None


def test_users_add_derive_and_replace_profiles(own_profiles):
    own_profiles(
        "\N{BYTE ORDER MARK}"
        + MINE
        + '[devices.slice]\nbased_on = "a100-80gb"\ntotal_memory = "9728 MiB"\n'
        + '[devices.t4]\nbased_on = "t4"\ntotal_memory = "14 GiB"\n'
    )
    assert find_profile("Mine").total_memory == 12 * 2**30
    assert find_profile("slice").compute_capability == (8, 0)
    assert find_profile("slice").sources == ()
    assert find_profile("NVIDIA A100-SXM4-80GB").name == "a100-80gb"
    assert find_profile("Tesla T4").total_memory == 14 * 2**30


@pytest.mark.skipif("sys.platform != 'linux'")
def test_the_users_file_is_found_in_the_configuration_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHKEEL_DEVICES")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "torchkeel").mkdir()
    (tmp_path / "torchkeel/devices.toml").write_text(MINE)
    assert find_profile("mine").architecture == "sm_86"


BAD_FILES = {
    "format_version = 1": "",
    "needs a newer torchkeel": "format_version = 2",
    "not valid TOML": "format_version = ",
    "not UTF-8": MINE.encode("utf-16"),
    "as a table": "format_version = 1\ndevices = [1]",
    "give its architecture": HEADER + "total_memory = 1",
    "like sm_90": HEADER + 'architecture = "8.6"',
    "did you mean 'total_memory'": MINE + "total_memroy = 1",
    "total_memory: a size is": HEADER + "total_memory = 1.5",
    "whole number": MINE + "multi_processor_count = true",
    "did you mean 'fp8'": MINE + "features = { fp88 = true }",
    "unknown profile 'mine'": HEADER + 'based_on = "mine"',
    "nested too deeply": MINE + "note = " + "[\n" * 5000,
    "a line can hold": "a." * 50_000 + "a = 1",
    "at most 256 KiB": "\n" * (MAX_FILE_BYTES + 1),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(message, own_profiles):
    path = own_profiles(BAD_FILES[message])
    with pytest.raises(InputError, match=message) as refusal:
        device_profiles()
    assert str(path) in str(refusal.value)


def test_a_named_file_must_exist(own_profiles):
    with pytest.raises(InputError, match="No such file"):
        device_profiles()


def test_the_command_shows_the_machine_and_the_profiles(tmp_path, capsys, monkeypatch):
    pretend(monkeypatch, "l4", count=2)
    assert main(["devices", "--json", str(tmp_path / "out.json")]) == 0
    shown = capsys.readouterr().out
    for expected in ("Huge pages", "Memory limit", "NVIDIA L4", "cuda:1", "a100-80gb"):
        assert expected in shown
    result = json.loads((tmp_path / "out.json").read_text())
    assert [device["name"] for device in result["devices"]] == [p.name for p in device_profiles()]
    assert result["machine"]["gpus"][1]["features"]["fp8"]["support"] == "native"


def test_the_command_describes_one_profile():
    result = torchkeel("devices", "Tesla", "T4", "--json", "-")
    [t4] = json.loads(result.stdout)["devices"]
    assert t4["total_memory_bytes"] == find_profile("t4").total_memory
    assert t4["features"]["bf16"]["support"] == "emulated"


def test_the_command_refuses_an_ambiguous_name_and_an_output_over_its_input(own_profiles, capsys):
    path = own_profiles(MINE)
    assert main(["devices", "v100"]) == 2
    assert "v100-16gb or v100-32gb" in capsys.readouterr().err
    assert main(["devices", "--json", str(path)]) == 2
    assert path.read_text() == MINE


def test_a_users_text_stays_text(own_profiles, capsys):
    own_profiles(MINE + 'product = "[bold]x[/oops]"\nnote = "\\u001b[2J"\nsources = [":smile:"]')
    assert main(["devices", "mine"]) == 0
    shown = capsys.readouterr().out
    assert "[bold]x[/oops]" in shown
    assert ":smile:" in shown
    assert "\x1b" not in shown


def test_the_command_works_without_pytorch():
    result = python("""
        import sys
        sys.modules["torch"] = None
        from torchkeel.cli import main
        sys.exit(main(["devices"]))
    """)
    assert "can't be imported" in result.stdout
    assert "h200" in result.stdout
