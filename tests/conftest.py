import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["KERAS_BACKEND"] = "torch"

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Each compilation ends with a garbage collection, which would scan all the libraries' objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def warned(caplog):
    """Returns the warnings that treadle has logged so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "treadle" and r.levelno >= logging.WARNING]


@pytest.fixture
def uncalibrated(monkeypatch):
    """Keeps a run's temperature at 1, so that its probabilities and loss can be compared with those during training."""
    monkeypatch.setattr("treadle.vision.scoring.calibration.MIN_IMAGES", float("inf"))


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps downloads, indexes and trusted functions out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("treadle.vision.data.cache.folder", lambda: folder)
    return folder
