"""Under `--config-path`, options mean what they do in Graphcore's CNN application."""

from pathlib import Path

import pytest
import yaml

from tests.cli.commands import printed

NAMED = ["--config-path", "mine.yml", "--config", "a"]


@pytest.fixture(autouse=True)
def recipes(in_scratch_folder):
    Path("mine.yml").write_text("a: {optimizer: rmsprop, weight_decay: 0.25, synthetic-data: host}")


def dry_run(*flags):
    return printed("train", *flags, "--dry-run")


def decay(*flags):
    return yaml.safe_load(dry_run(*flags))["weight-decay"]


@pytest.mark.parametrize(("optimizer", "expected"), [("sgd", 0.25), ("rmsprop", 0), ("lars", 0), ("adamw", 0.25)])
def test_rmsprop_and_lars_ignore_weight_decay_and_say_so(optimizer, expected, caplog):
    assert decay(*NAMED, "--optimizer", optimizer) == expected
    assert decay(*NAMED, "--optimizer", optimizer, "--weight-decay", "0.5") == 2 * expected
    assert (f"weight-decay has no effect on {optimizer}" in caplog.text) == (not expected)
    assert decay("--optimizer", optimizer, "--weight-decay", "0.5", "--precision", "32.32") == 0.5


@pytest.mark.parametrize("saved", [0, 0.25])
@pytest.mark.parametrize("flags", [[], NAMED])
def test_a_run_resumes_with_the_weight_decay_that_it_began_with(saved, flags):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(yaml.safe_load(dry_run(*NAMED)) | {"weight-decay": saved}))
    assert decay(*flags, "--resume", "run") == saved
