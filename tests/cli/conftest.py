import pytest


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
