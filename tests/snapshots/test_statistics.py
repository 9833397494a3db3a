import pytest
import torch

from torchkeel.snapshots.statistics import Stat, flatten


def test_a_stat_keeps_its_peak_and_totals():
    stat = Stat()
    stat.increase(10)
    stat.decrease(7)
    stat.increase(2)
    assert stat == Stat(current=5, peak=10, allocated=12, freed=7)
    stat.reset_peak()
    assert stat == Stat(current=5, peak=5, allocated=12, freed=7)
    stat.reset_accumulated()
    assert stat == Stat(current=5, peak=5)


def test_flatten_agrees_with_pytorch(monkeypatch):
    stat = Stat(1, 2, 3, 2)

    def nested(leaf):
        return {"num_ooms": 1, "active": {"all": leaf}, "pools": {(0, 1): {"all": leaf}}}

    if torch.__version__ < "2.13":
        pytest.skip("older versions of PyTorch have no statistics for private pools")
    monkeypatch.setattr(
        torch.cuda.memory, "memory_stats_as_nested_dict", lambda device: nested(stat.as_dict())
    )
    assert flatten(nested(stat)) == torch.cuda.memory_stats()


def test_flatten_names_what_is_not_a_count():
    with pytest.raises(TypeError, match=r"a\.b is a str"):
        flatten({"a": {"b": "1"}})
