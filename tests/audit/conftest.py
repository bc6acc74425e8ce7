import pytest

from tests.audit.pictures import write_pictures
from tests.transfer.backbones import save_backbone


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("tiny-dinov2"))


@pytest.fixture
def photos(tmp_path):
    return write_pictures(tmp_path / "photos")
