"""What `--resume` accepts and refuses, and that the commands suggested by error messages work."""

import errno
import re
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.cli.commands import BRIEF, printed, probabilities, summary, train, treadle, weights
from tests.datasets import write_folders
from tests.transfer.backbones import save_backbone
from treadle import files
from treadle.vision.networks.input_format import InputFormat
from treadle.vision.reporting.progress import Display

RUN = "my run's folder"
FLAGS = ["my data", *BRIEF, "--precision", "32.32"]


@pytest.fixture(autouse=True)
def data(in_scratch_folder):
    return write_folders(Path("my data"), {"a": 12, "b": 12})


def stop(*flags):
    with mock.patch.object(Display, "on_log", side_effect=lambda *_: signal.raise_signal(signal.SIGTERM)):
        assert train(*flags, "--run-dir", RUN) == 143


def run_suggested_commands(text, monkeypatch):
    """Run each command in a message as a shell would, from another folder."""
    commands = re.findall(r"`(treadle .*?)`", text) or re.findall(r"^treadle train .*", text, re.M)
    assert commands
    (elsewhere := Path("elsewhere")).mkdir(exist_ok=True)
    with monkeypatch.context() as patch:
        patch.chdir(elsewhere)
        for command in commands:
            assert treadle(*shlex.split(command)[1:]) == 0


def test_images_may_be_renamed_and_moved(data):
    assert train(*FLAGS, "--run-dir", "whole") == 0
    stop(*FLAGS)
    (data / "a/000.png").rename(data / "a/zzz.png")
    data.rename("moved")
    assert train("--resume", RUN) == 2
    assert train("--resume", RUN, "--dataset-path", "moved") == 0
    np.testing.assert_equal(weights(RUN), weights("whole"))
    assert summary(RUN)["validation_loss"] == summary("whole")["validation_loss"]


def test_other_images_are_refused_with_a_command_for_a_new_run(data, capsys, monkeypatch):
    stop(*FLAGS)
    assert "stopped" in capsys.readouterr().out
    shutil.copy(data / "a/001.png", data / "a/000.png")
    assert train("--resume", RUN) == 2
    assert "1 are gone" in capsys.readouterr().err
    assert train(*FLAGS, "--run-dir", "finished") == 0
    (data / "a/002.png").rename(data / "b/moved.png")
    assert train("--resume", "finished") == 2
    message = capsys.readouterr().err
    assert "1 have another label" in message
    run_suggested_commands(message, monkeypatch)


def test_an_edited_recipe_and_a_lost_manifest_are_refused(capsys):
    stop(*FLAGS)
    text = (config := Path(RUN, "config.yaml")).read_text()
    for old, new in (("\nseed: 0", "\nseed: 1"), ("num-epochs: 2", "num-epochs: 1"), ("size: null", "size: 20")):
        config.write_text(text.replace(old, new).replace("batch-size: 20", "batch-size: null"))
        assert train("--resume", RUN) == 2
        assert "has been edited" in capsys.readouterr().err
    config.write_text(text)
    Path(RUN, "manifest.safetensors").unlink()
    assert train("--resume", RUN) == 2


def test_another_input_shape_is_refused(capsys, monkeypatch):
    stop(*FLAGS)
    monkeypatch.setattr("treadle.vision.networks.adapters.keras_model.InputFormat", lambda: InputFormat((30, 30)))
    assert train("--resume", RUN) == 2
    assert "has inputs of 28x28x1; it cannot resume with 30x30x1" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["run", "onnx", "backbone"])
def test_a_resume_does_not_need_the_original_starting_weights(kind):
    if kind == "backbone":
        flags = ["--weights", save_backbone(Path("source").absolute())]
    else:
        assert train(*FLAGS, "--run-dir", "source") == 0
        flags = ["--weights", "source"] if kind == "run" else ["--model-name", "source/model.onnx"]
        assert kind == "run" or treadle("export", "source", "--to", "source/model.onnx") == 0
    flags = ["my data", *BRIEF[2:], *flags]
    assert train(*flags, "--run-dir", "whole") == 0
    stop(*flags)
    shutil.rmtree("source")
    assert train("--resume", RUN) == 0
    np.testing.assert_equal(probabilities(RUN, "my data"), probabilities("whole", "my data"))
    assert summary(RUN)["model_name"] == summary("whole")["model_name"]
    assert not [*Path(RUN).glob("*start*")] or kind != "backbone"


@pytest.mark.parametrize("left", ["nothing", "an empty folder"])
def test_a_broken_checkpoint_link_is_refused_and_does_not_restart_the_run(left, capsys):
    stop(*FLAGS, "--checkpoint-output-dir", "disk")
    Path("disk").rename("unmounted")
    if left != "nothing":
        Path("disk").mkdir()
    assert train("--resume", RUN) == 2
    assert "checkpoints are not there" in capsys.readouterr().err
    Path("unmounted").rename("disk")
    assert "resumed after update" in printed("train", "--resume", RUN)


def test_a_copy_of_a_run_leaves_the_checkpoints_of_the_original_and_a_moved_run_keeps_its_own():
    stop(*FLAGS, "--checkpoint-output-dir", "disk")
    before = sorted(Path("disk").rglob("*"))
    shutil.copytree(RUN, "copy", symlinks=True)
    assert "resumed after update" in printed("train", "--resume", "copy", "--clean-dir")
    assert sorted(Path("disk").rglob("*")) == before
    assert train("--resume", Path(RUN).rename("moved"), "--clean-dir") == 0
    assert not [*Path("disk").glob("update-*")]


def test_the_advice_after_a_stop_for_more_epochs_and_for_a_lost_model_works(capsys, monkeypatch):
    stop(*FLAGS)
    stopped = capsys.readouterr().out
    assert treadle("predict", RUN, "my data") == 2
    unfinished = capsys.readouterr().err
    assert train("--resume", RUN, "--epochs", 3) == 2
    run_suggested_commands(capsys.readouterr().err + unfinished, monkeypatch)
    run_suggested_commands(stopped, monkeypatch)
    assert summary(*Path("elsewhere/runs").iterdir())["epochs"] == 1
    before = weights(RUN)
    Path(RUN, "model.keras").unlink()
    assert treadle("predict", RUN, "my data") == 2
    run_suggested_commands(capsys.readouterr().err, monkeypatch)
    np.testing.assert_equal(weights(RUN), before)


def test_the_advice_of_evaluate_works(capsys, monkeypatch):
    stop("my data", "--weights", save_backbone(Path("backbone").absolute()), "--epochs", 2)
    assert treadle("evaluate", RUN) == 2
    run_suggested_commands(capsys.readouterr().err, monkeypatch)
    assert train(*FLAGS, "--validation", "false", "--run-dir", "all") == 0
    assert treadle("evaluate", "all", "--dataset-path", "my data") == 2
    run_suggested_commands(capsys.readouterr().err, monkeypatch)


def test_the_advice_for_a_damaged_test_image_works(capsys, monkeypatch):
    write_folders(Path("sets"), {f"{part}/{name}": 5 for part in ("train", "val", "test") for name in "ab"})
    Path("sets/test/a/000.png").write_bytes(Path("sets/test/a/000.png").read_bytes()[:200])
    run_suggested_commands(printed("train", "sets", *BRIEF, "--run-dir", RUN), monkeypatch)
    assert summary(RUN)["validation_samples"] == 10


@pytest.mark.parametrize("writes", [0, 1, 2, 3, 5])
def test_the_advice_after_a_full_disk_works(writes, capsys, monkeypatch):
    real, left = files.fsync, iter(range(writes))

    def flush(path):
        if path.is_file() and next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path)

    with mock.patch.object(files, "fsync", flush):
        assert train(*FLAGS, "--run-dir", RUN) == 1
    if "start again" in (message := capsys.readouterr().err):
        assert train(*FLAGS, "--run-dir", RUN) == 0
    else:
        run_suggested_commands(message, monkeypatch)
    assert summary(RUN)["epochs"] == 2


def test_a_full_disk_while_loading_is_not_reported_as_a_bad_model(capsys):
    assert train(*FLAGS, "--run-dir", RUN) == 0
    with mock.patch("keras.saving.load_model", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert treadle("export", RUN, "--to", "model.onnx") == 1
    assert "cannot be used" not in capsys.readouterr().err
