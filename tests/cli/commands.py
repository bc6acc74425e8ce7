"""Runs the command line in this process, and reads its output and the run's files."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import keras
import numpy as np

from treadle.cli.main import main

BRIEF = ["--model-name", "toy_model_bn", "--epochs", "2", "--weight-updates-per-epoch", "4", "--batch-size", "8"]


def treadle(*argv):
    return main(list(map(str, argv)))


def train(*flags):
    return treadle("train", *flags)


def printed(*argv):
    with redirect_stdout(io.StringIO()) as output:
        assert treadle(*argv) == 0
    return output.getvalue()


def predictions(*argv):
    return [json.loads(line) for line in printed("predict", *argv, "--format", "jsonl").splitlines()]


def probabilities(*argv):
    return np.array([list(row["probabilities"].values()) for row in predictions(*argv)])


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(run, name="model.keras"):
    return keras.saving.load_model(Path(run, name)).get_weights()
