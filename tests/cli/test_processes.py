"""Tests that need a subprocess: signals, the terminal, and which modules get imported."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest
import torch

from treadle.engine import checkpoint
from treadle.vision.run_files.directory import RunDirectory

TREADLE = [sys.executable, "-m", "treadle"]
FLAGS = shlex.split(
    "train --model-name toy_model_bn --batch-size 8 --num-replicas 2 --gradient-accumulation-count 2 --flip --shift 2 "
    "--epochs 2 --weight-updates-per-epoch 120 --ckpts-per-epoch 8 --logs-per-epoch 6"
)


@contextlib.contextmanager
def running(command, until, **options):
    """Yield the process once it has printed a line that holds `until`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert any(until in line for line in process.stdout)
            yield process
        finally:
            process.kill()


def outcome(run):
    saved = checkpoint.read(RunDirectory(run).newest_checkpoint())
    measured = dict.fromkeys(["images_per_second", "seconds", "peak_memory_mib"])
    log = [json.loads(line) | measured for line in (run / "metrics.jsonl").read_text().splitlines()]
    return saved["model"], log, json.loads((run / "summary.json").read_text())["compiled"]


@pytest.mark.long
@pytest.mark.parametrize("compile", ["auto", "on"])
def test_a_run_that_is_killed_interrupted_and_resumed_ends_with_the_same_bits(compile, tmp_path):
    reference, broken = tmp_path / "whole", tmp_path / "a broken run"
    command = [*TREADLE, *FLAGS, "--compile", compile]
    subprocess.run([*command, "--run-dir", reference], check=True, capture_output=True)

    with running([*command, "--run-dir", broken], until="update 40/") as process:
        process.kill()
    assert process.returncode == -signal.SIGKILL
    killed_at = checkpoint.read(RunDirectory(broken).newest_checkpoint())["position"]["updates"]
    assert 0 < killed_at < 120

    with running([*command, "--run-dir", broken, "--resume"], until="update 140/") as process:
        process.send_signal(signal.SIGINT)
        advice = shlex.split(process.stdout.readlines()[-1])
        assert process.wait() == 130
    assert checkpoint.read(RunDirectory(broken).newest_checkpoint())["position"]["updates"] >= 140
    assert not (broken / "summary.json").exists()

    assert advice[0] == "treadle"
    subprocess.run([*TREADLE, *advice[1:]], check=True, capture_output=True)
    (weights, log, compiled), (expected_weights, expected_log, _) = outcome(broken), outcome(reference)
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)
    assert log == expected_log
    assert compiled or compile == "auto"  # Whether "auto" traces depends on the CPU's kernels.


def test_a_signal_does_not_wait_for_the_compiler(tmp_path):
    with running([*TREADLE, *FLAGS, "--compile", "on", "--run-dir", tmp_path], until="compiling") as process:
        process.terminate()
        assert "--resume" in process.stdout.read()
        assert process.wait() == 143
    assert checkpoint.read(RunDirectory(tmp_path).newest_checkpoint())["position"]["updates"] == 0


def test_ctrl_c_still_saves_when_it_also_ends_the_reader_of_a_pipe(tmp_path):
    command = [*TREADLE, *FLAGS, "--logs-per-epoch", "120", "--ckpts-per-epoch", "0", "--run-dir", tmp_path]
    with running(command, until="update 2/", stderr=subprocess.PIPE) as process:
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read()
        assert process.wait() == 130
    assert RunDirectory(tmp_path).newest_checkpoint()


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TREADLE, *FLAGS, "--weight-updates-per-epoch", "6", "--run-dir", tmp_path]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as an error.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert any(all(part in line for part in ("━", "images/s", "left")) for line in shown.decode().splitlines())


@pytest.mark.parametrize("flags", [["--help"], ["train", "--help"], ["train", "--dataset-path", "absent"]])
def test_help_and_a_missing_folder_load_neither_torch_nor_keras(flags):
    done = subprocess.run([sys.executable, "-X", "importtime", *TREADLE[1:], *flags], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in flags else 2)
    assert "treadle.cli.flags" in imported
    assert not imported & {"torch", "keras"}


def test_another_keras_backend_is_refused_with_the_setting_to_use(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([*TREADLE, "train"], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "treadle: KERAS_BACKEND is jax; treadle needs KERAS_BACKEND=torch\n")
