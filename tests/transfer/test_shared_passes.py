"""Several processes divide the backbone's passes among them. Threads stand in for the processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from treadle.vision.data.dataset import ImageSet
from treadle.vision.networks.adapters.backbone_model import BackboneNetwork
from treadle.vision.transfer import features
from treadle.vision.transfer.token_cache import TokenCache

BATCH, COUNT = 16, 150
IMAGES = ImageSet(np.arange(COUNT, dtype=np.uint8).reshape(-1, 1, 1, 1), np.zeros(COUNT, np.int64))
PREPROCESSING = SimpleNamespace(shape=(1, 1, 1))
JOB = SimpleNamespace(
    plan=SimpleNamespace(precision="32.32"),
    precision_name="float32",
    recipe=SimpleNamespace(feature_cache_mib=0, int16_features=False),
)


class CountingNetwork(BackboneNetwork):
    is_traceable, feature_widths = False, (1,)

    def __init__(self):
        self.frozen_functions, self.token_passes, self.feature_passes = {}, 0, 0

    def tokens(self, pixels):
        self.token_passes += 1
        return 2 * pixels.flatten(2)

    def features(self, tokens):
        self.feature_passes += 1
        return tokens.flatten(1) + 1


class ThreadGroup:
    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def all_gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        gathered = list(self._values)
        self._barrier.wait()
        return gathered


@pytest.mark.parametrize(
    ("size", "cached", "token_passes"),
    [(1, 0, 10), (3, 0, 4), (3, 54, 2), (3, COUNT, 0), (4, 149, 1)],
)
def test_each_image_goes_through_the_backbone_in_one_process(size, cached, token_passes, monkeypatch):
    reader = lambda images, preprocessing, _: SimpleNamespace(read=images.take, preprocessing=preprocessing)  # noqa: E731
    monkeypatch.setattr(features, "ImageReader", reader)
    values, barrier, expected = [None] * size, threading.Barrier(size, timeout=60), 2 * torch.arange(COUNT).float()

    def process(rank):
        network, tokens, steps = CountingNetwork(), TokenCache.empty(IMAGES, 0, on_disk=rank == 1), []
        extractor = features.FeatureExtractor(JOB, network, None)
        extractor._world = ThreadGroup(rank, values, barrier)
        if len(own := np.arange(rank, cached, size)):  # As the linear probe's pass leaves them.
            tokens.put(own, expected[own].view(-1, 1, 1))
        extractor.fill_token_cache(PREPROCESSING, tokens, lambda *step: steps.append(step))
        assert torch.equal(tokens.read(np.arange(COUNT)).flatten(), expected)
        assert torch.equal(extractor.features_from_tokens(PREPROCESSING, tokens).flatten(), expected + 1)
        return network.token_passes, network.feature_passes, steps

    with ThreadPoolExecutor(size) as pool:
        tokens_by_rank, features_by_rank, steps = zip(*pool.map(process, range(size)), strict=True)
    assert max(tokens_by_rank) == token_passes
    assert max(features_by_rank) == -(-COUNT // (BATCH * size))
    assert all(each == steps[0] for each in steps)  # Reporting progress is a collective.
