import pytest

from torchkeel.hardware.catalog import find_profile


@pytest.fixture
def become(gpu, monkeypatch):
    """For the rules that depend on the card, another one of the same vendor."""
    return lambda name: monkeypatch.setattr(gpu.memory, "profile", find_profile(name))
