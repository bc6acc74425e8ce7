import threading
from contextlib import nullcontext

import pytest
import torch

from tests.datasets import write_folders
from treadle.engine.fitting import execution_timer
from treadle.errors import InputError
from treadle.vision.job import make_job
from treadle.vision.run import Run
from treadle.vision.run_files.directory import RunDirectory

OPTIONS = {"model-name": "toy_model_bn", "num-epochs": 2, "weight-updates-per-epoch": 7, "micro-batch-size": 4}
OPTIONS |= {"crop-area": 0.5, "flip": True, "shift": 1, "mixup": 1, "compile": "off"}


class Recorder:
    def __init__(self, action=lambda updates: None):
        self.ends, self.means, self._action = [], [], action

    def on_start(self, updates):
        self._action(updates)

    def on_progress(self, updates, loss, images_per_second):
        self.ends.append(updates)
        self._action(updates)

    def on_log(self, record):
        self.means.append((record["loss"], record["training_accuracy"], record["validation_loss"]))


@pytest.fixture
def training(tmp_path):
    data = write_folders(tmp_path / "data", {"a": 9, "b": 9})

    def build(name="run", **options):
        job = make_job(OPTIONS | {"dataset-path": data} | options, lambda: "32.32")
        return Run(job, RunDirectory(tmp_path / name))

    return build


def test_execution_length_and_on_device_augmentation_do_not_change_the_weights(training, monkeypatch):
    monkeypatch.setattr(execution_timer, "SECONDS", 1000)
    runs = [training("long"), training("short", **{"augment-on-device": True})]
    listeners = [Recorder(), Recorder()]
    runs[0].run(listeners[0], resume=False)
    # Make each timer fire as soon as it starts.
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timer.function() or threading.Thread.start(timer))
    runs[1].run(listeners[1], resume=False)
    assert [listener.ends for listener in listeners] == [[1, 2, 3, 7, 14], list(range(1, 15))]
    assert listeners[0].means == listeners[1].means
    torch.testing.assert_close(*(run.network.tensors() for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize("end", ["finished", "stopped", "failed", "interrupted"])
def test_no_thread_outlives_a_run(end, training, tmp_path):
    def act(updates):
        if (end, updates) == ("stopped", 2):
            run.stop()
        if (end, updates) == ("interrupted", 2):
            raise KeyboardInterrupt
        if (end, updates) == ("failed", 0):
            for path in tmp_path.glob("data/a/*"):
                path.write_bytes(b"")

    before, run = set(threading.enumerate()), training()
    error = {"failed": InputError, "interrupted": KeyboardInterrupt}.get(end)
    with pytest.raises(error) if error else nullcontext():
        assert (run.run(Recorder(act), resume=False) is None) == (end == "stopped")
    assert set(threading.enumerate()) <= before
