"""What Weights & Biases is shown, through a stand-in that follows the rules of wandb's `Run.log` and `Run.finish`."""

import json
import signal
import sys
from unittest import mock

import pytest

from tests.fit_data import BATCHES, X, Y, model, trainer


class Run:
    def __init__(self):
        self.summary, self.shown, self.x_axes, self.exit_code = {}, [], {}, None
        self._step, self._pending = 0, {}

    def define_metric(self, name, step_metric):
        self.x_axes[name] = step_metric

    def log(self, data, step=None, commit=None):
        if step is not None and step < self._step:
            return
        if step is not None and step > self._step:
            self._commit()
            self._step = step
        self._pending |= data
        if commit or (step is None and commit is None):
            self._commit()
            self._step += 1

    def finish(self, exit_code=None):
        self.shown_while_running, self.exit_code = list(self.shown), exit_code or 0
        self._commit()

    def _commit(self):
        self.shown += [self._pending] if self._pending else []
        self._pending = {}


@pytest.fixture
def run(monkeypatch):
    run = Run()
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(__spec__=mock.Mock(), init=lambda **_: run))
    return run


def test_each_record_is_shown_at_once_even_if_two_have_the_same_update(run, tmp_path):
    trainer(model()).fit(BATCHES, 2, directory=tmp_path, log_every=len(BATCHES), loggers=["wandb"])
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["updates"] // len(BATCHES) for line in lines] == [1, 1, 2, 2]
    assert (run.shown_while_running, run.x_axes, run.exit_code) == (lines, {"*": "updates"}, 0)


@pytest.mark.parametrize(
    ("last_batch", "error"),
    [
        (lambda: (X[:4] * float("nan"), Y[:4]), FloatingPointError),
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGTERM) or BATCHES[1], SystemExit),
    ],
    ids=["diverged", "failed", "interrupted"],
)
def test_a_run_that_does_not_finish_is_shown_as_failed(last_batch, error, run, tmp_path):
    class Batches:
        def __iter__(self):
            yield BATCHES[0]
            yield last_batch()

    with pytest.raises(error):
        trainer(model()).fit(Batches(), 50, directory=tmp_path, loggers=["wandb"])
    assert run.exit_code == 1
