"""Checkpoints, disk faults, and the options that control a run."""

import errno
import json
import math
import os
import sys
from pathlib import Path
from unittest import mock

import h5py
import keras
import numpy as np
import pytest
import torch
from keras.src.legacy.saving import legacy_h5_format

from tests.cli.commands import BRIEF, metrics, summary, train, weights
from tests.datasets import write_folders
from treadle.engine import checkpoint
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.scoring.class_weights import UNWEIGHTED
from treadle.vision.scoring.single_label import SingleLabelScores
from treadle.vision.training.losses import CrossEntropy

RUN = RunDirectory(Path("run"))
SMALL = [*BRIEF, "--dataset-path", "data", "--precision", "32.32", "--run-dir", "run"]


@pytest.fixture(autouse=True)
def data(in_scratch_folder):
    write_folders(Path("data"), {"train/a": 9, "train/b": 9, "val/a": 3, "val/b": 3})


def kept_checkpoints():
    return [int(path.name[7:]) for path in RUN.checkpoints()]


def without_timings(records):
    timings = "images_per_second", "seconds", "peak_memory_mib"
    return [{key: value for key, value in record.items() if key not in timings} for record in records]


def test_the_best_checkpoint_and_the_newest_are_kept():
    # The scores are scripted, since which epoch of a real run validates best depends on rounding.
    # Epochs 2 to 4 tie in accuracy, and of those the third has the least loss.
    accuracies, losses = [0.5, 0.9, 0.9, 0.9, 0.8, 0.7], [0.1, 0.4, 0.2, 0.3, 0.1, 0.1]
    scripted = zip(accuracies, losses, strict=True)

    def scores(self, real=SingleLabelScores.summary):
        accuracy, loss = next(scripted, (0.7, 0.1))  # The summary asks for the last again.
        return real(self) | {"accuracy": accuracy, "loss": loss}

    with mock.patch.object(SingleLabelScores, "summary", scores):
        assert train(*SMALL, "--epochs", 6, "--keep-checkpoints", 2) == 0
    assert summary("run")["best_epoch"] == 3
    assert kept_checkpoints() == [12, 20, 24]
    saved = checkpoint.read(RUN.checkpoint(12))["model"]
    np.testing.assert_array_equal(weights("run", "best.keras")[0], saved["conv2d/kernel"])


@pytest.mark.parametrize("damaged", ["tensors-*", "checkpoint.json"])
def test_a_resume_skips_a_damaged_newest_checkpoint(damaged, capsys):
    assert train(*SMALL, "--mixup", 1, "--weight-averaging", 0.9, "--optimizer", "adamw") == 0
    before = weights("run"), without_timings(metrics("run"))
    for name in ("summary.json", "model.keras"):
        Path("run", name).unlink()
    (file,) = RUN.checkpoint(8).glob(damaged)
    file.write_bytes(file.read_bytes().replace(b'"updates": 8', b'"updates": 9').replace(b"F32", b"I32"))
    assert train("--resume", "run") == 0
    assert "update-000000008 is damaged" in (shown := capsys.readouterr().out)
    assert "resumed after update 4" in shown
    np.testing.assert_equal((weights("run"), without_timings(metrics("run"))), before)
    assert checkpoint.read(RUN.checkpoint(8))["position"]["updates"] == 8


def test_a_full_disk_leaves_the_previous_checkpoint_intact(capsys):
    def write(path, content, real=Path.write_bytes):
        if "update-000000008" not in str(path):
            return real(path, content)
        real(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(Path, "write_bytes", write):
        assert train(*SMALL, "--keep-checkpoints", 1) == 1
    assert "the disk is full" in (said := capsys.readouterr().err)
    assert "update-000000004 is intact" in said
    assert train("--resume", "run") == train(*SMALL, "--run-dir", "whole") == 0
    np.testing.assert_equal(weights("run"), weights("whole"))


def test_skipping_unreadable_images_equals_training_without_them():
    assert train(*SMALL, "--run-dir", "clean") == 0
    Path("data/train/a/0000.png").write_bytes(Path("data/train/a/000.png").read_bytes()[:300])
    Path("data/val/b/empty.jpg").touch()
    assert train(*SMALL, "--skip-unreadable") == 0
    assert (summary("run")["skipped_images"], summary("run")["validation_samples"]) == (2, 6)
    skipped = [Path(line.split()[0]).name for line in Path("run/skipped.txt").read_text().splitlines()]
    assert skipped == ["0000.png", "empty.jpg"]
    np.testing.assert_equal(weights("run"), weights("clean"))


def test_the_saved_model_is_the_moving_average_and_training_is_not_disturbed():
    flags = [*SMALL, "--ckpts-per-epoch", 4, "--keep-checkpoints", 0]
    assert train(*flags, "--weight-averaging", 0.3) == train(*flags, "--run-dir", "plain") == 0
    average, *later = (checkpoint.read(path)["model"]["conv2d/kernel"].numpy() for path in RUN.checkpoints())
    for update, kernel in enumerate(later, start=2):
        average = kernel + min(0.3, update / (update + 9)) * (average - kernel)
    np.testing.assert_allclose(weights("run")[0], average, atol=1e-6)
    np.testing.assert_array_equal(weights("plain")[0], later[-1])


def test_the_loss_of_mixed_images_is_that_of_their_soft_targets():
    logits, own, partner, share = torch.randn(5, 3), torch.randint(3, (5,)), torch.randint(3, (5,)), torch.rand(5)
    soft = share[:, None] * torch.eye(3)[own] + (1 - share[:, None]) * torch.eye(3)[partner]
    expected = -((0.8 * soft + 0.2 / 3) * logits.log_softmax(1)).sum(1)
    torch.testing.assert_close(CrossEntropy().of_batch(logits, (own, partner, share), 0.2, UNWEIGHTED), expected)


def test_head_lr_factor_scales_only_the_heads_update():
    flags = [*SMALL, "--epochs", 1, "--weight-updates-per-epoch", 1]
    assert train(*flags, "--training", "no") == train(*flags, "--run-dir", "one") == 0
    assert train(*flags, "--run-dir", "three", "--head-lr-factor", 3) == 0
    np.testing.assert_equal(weights("three")[:-2], weights("one")[:-2])
    start, one, three = (weights(run)[-2] for run in ("run", "one", "three"))
    np.testing.assert_allclose(three - start, 3 * (one - start), atol=1e-6)
    assert np.abs(one - start).max() > 1e-4


def test_stored_checkpoints_and_keras_2_files_are_validated(capsys):
    assert train(*SMALL, "--checkpoint-output-dir", "store") == 0
    with h5py.File("store/epoch_10.0.h5", "w") as file:
        legacy_h5_format.save_weights_to_hdf5_group(file, keras.saving.load_model("run/model.keras"))
    scoring = "--training", "no", "--checkpoint-input-dir", "store", "--clean-dir"
    assert train(*SMALL, "--run-dir", "scored", *scoring) == 0
    losses = {name: result["validation_loss"] for name, result in summary("scored")["checkpoints"].items()}
    first, last = (record["validation_loss"] for record in metrics("run"))
    assert losses == pytest.approx({"update-000000004": first, "update-000000008": last, "epoch_10.0.h5": last})
    assert train(*SMALL, "--run-dir", "second", "--checkpoint-output-dir", "store") == 2
    assert "another run's checkpoints" in capsys.readouterr().err
    assert kept_checkpoints() == [4, 8]


def test_a_graphcore_recipe_runs_with_its_target_logs_and_clean_up(capsys, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    wandb = mock.Mock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    Path("mine.yml").write_text(
        "a: {micro-batch: 3, num-epochs: 2, loss-scaling: 128, half-partials: true, optimizer: lars, clean-dir: true,"
        " model: toy_model_bn, norm-layer: {name: group_norm, channels_per_group: 2}, sweep: true, compile: off,"
        " wandb: true, wandb-tags: [x, 1], mlperf-logging: true, target-accuracy: 0.5}"
    )
    flags = ["--config-path", "mine.yml", "--config", "a", "--dataset-path", "data"]
    assert train(*flags, "--run-dir", "run", "--tensorboard") == 0
    result, log = summary("run"), metrics("run")
    assert "no effect here: half-partials" in capsys.readouterr().out
    assert (result["precision"], result["updates"], log[0]["loss_scale"], kept_checkpoints()) == ("16.16", 12, 128, [])
    reached = next(record for record in log if record["validation_accuracy"] >= 0.5)
    assert (result["epoch_to_target"], result["time_to_target"]) == (reached["epoch"], reached["seconds"])
    assert math.isclose(result["sweep_score"], 1 / reached["epoch"])

    events = [json.loads(line.removeprefix(":::MLLOG")) for line in Path("run/mlperf.log").read_text().splitlines()]
    assert [e["value"] for e in events if e["key"] == "eval_accuracy"] == [r["validation_accuracy"] for r in log]
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert {event.step: event.value for event in scalars} == pytest.approx({r["updates"]: r["loss"] for r in log})
    assert wandb.init.call_args.kwargs["tags"] == ("x", "1")
    assert [call.args[0] for call in wandb.init().log.call_args_list] == log
    assert train(*flags, "--run-dir", "cold", "--mlperf-logging", "no") == 0
    np.testing.assert_equal(weights("cold"), weights("run"))
