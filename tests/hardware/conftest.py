import pytest


@pytest.fixture(autouse=True)
def _no_profiles_of_the_developer(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_DEVICES", "")
