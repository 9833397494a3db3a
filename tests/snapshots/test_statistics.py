import pytest
import torch

from torchkeel.snapshots.statistics import flatten


def test_flatten_agrees_with_pytorch(monkeypatch):
    stat = {"current": 1, "peak": 2, "allocated": 3, "freed": 2}
    nested = {"num_ooms": 1, "active": {"all": stat}, "pools": {(0, 1): {"all": stat}}}
    if torch.__version__ < "2.13":
        pytest.skip("older versions of PyTorch have no statistics for private pools")
    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", lambda device: nested)
    assert flatten(nested) == torch.cuda.memory_stats()


def test_flatten_names_what_is_not_a_count():
    with pytest.raises(TypeError, match=r"a\.b is a str"):
        flatten({"a": {"b": "1"}})
