import pytest


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
