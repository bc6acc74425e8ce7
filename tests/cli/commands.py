"""Runs the command line in this process, and reads what it leaves."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import keras
import numpy as np

from treadle.cli.main import main

BRIEF = ["--model-name", "toy_model_bn", "--epochs", "2", "--weight-updates-per-epoch", "4", "--batch-size", "8"]


def treadle(*words):
    return main(list(map(str, words)))


def train(*flags):
    return treadle("train", *flags)


def printed(*words):
    with redirect_stdout(io.StringIO()) as output:
        assert treadle(*words) == 0
    return output.getvalue()


def predictions(*words):
    return [json.loads(line) for line in printed("predict", *words, "--format", "jsonl").splitlines()]


def probabilities(*words):
    return np.array([list(row["probabilities"].values()) for row in predictions(*words)])


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(run, name="model.keras"):
    return keras.saving.load_model(Path(run, name)).get_weights()
