"""The exit code that `treadle train` gives Weights & Biases, which shows any but 0 as a failed run."""

import signal
import sys
from unittest import mock

import pytest

from tests.cli.commands import BRIEF, train
from treadle.vision.reporting.progress import Display
from treadle.vision.run_files.directory import RunDirectory


@pytest.mark.long
def test_a_run_is_shown_as_finished_only_once_its_results_are_written(in_scratch_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=mock.Mock()))
    flags = [*BRIEF, "--synthetic-data", "host", "--precision", "32.32", "--compile", "off", "--wandb"]
    assert train(*flags, "--learning-rate", "1e30", "--run-dir", "diverged") != 0
    with mock.patch.object(Display, "on_log", side_effect=lambda *_: signal.raise_signal(signal.SIGTERM)):
        assert train(*flags, "--run-dir", "run") == 143
    with mock.patch.object(RunDirectory, "write_summary", side_effect=PermissionError("read-only")):
        assert train("--resume", "run") != 0
    assert train("--resume", "run") == 0
    assert [call.kwargs["exit_code"] for call in wandb.init().finish.call_args_list] == [1, 1, 1, 0]
