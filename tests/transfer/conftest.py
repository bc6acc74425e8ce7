import pytest

from tests.transfer.backbones import save_backbone, write_photos


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("tiny-dinov2"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def hard_photos(tmp_path_factory):
    """Enough images to validate fine-tuning on, and hard enough that the linear probe makes mistakes."""
    return write_photos(tmp_path_factory.mktemp("hard-photos"), 40, signal=25)


@pytest.fixture
def passes(monkeypatch):
    """Records the size of each batch that goes through feature extraction."""
    from treadle.vision.transfer.features import FeatureExtractor

    counts, real = [], FeatureExtractor._batch_features

    def counting(self, reader, indices, tokens):
        counts.append(len(indices))
        return real(self, reader, indices, tokens)

    monkeypatch.setattr(FeatureExtractor, "_batch_features", counting)
    return counts
