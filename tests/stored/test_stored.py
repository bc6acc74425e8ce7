"""Run directories of each released format open, and go on to the weights that they ended with.

Each was written by `treadle train --config config.yaml`, less its report.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.cli.commands import metrics, printed, summary, train
from treadle.engine import checkpoint


@pytest.fixture(params=["format-1"])
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def run(stored, tmp_path, own_cache):
    return shutil.copytree(stored, tmp_path / "run")


def test_a_stored_model_scores_as_its_summary_says(run):
    scores = json.loads(printed("evaluate", run, "--format", "json"))
    assert scores["validation_accuracy"] == pytest.approx(summary(run)["validation_accuracy"], abs=0.0011)
    assert scores["validation_loss"] == pytest.approx(summary(run)["validation_loss"], abs=1e-4)


def test_a_stored_run_resumes_to_the_weights_that_it_ended_with(run, stored):
    last = max((run / "checkpoints").iterdir())
    shutil.rmtree(last)
    (run / "summary.json").unlink()
    assert train("--resume", run) == 0
    found, expected = (checkpoint.read(folder / "checkpoints" / last.name)["model"] for folder in (run, stored))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert metrics(run)[0] == metrics(stored)[0]  # With its timings, so the run did not start over.
