"""An interrupted `Trainer.fit` ends with the same bits as an uninterrupted one."""

import json
import multiprocessing
import os
import random
import signal
import threading

import pytest
import torch
from torch import nn

from tests import fit_data as data
from tests.fit_data import BATCHES, SOURCES, WITH_WORKERS, adam, model, seed_all, trainer, untimed
from tests.oracle import assert_match
from treadle import InputError

QUICK = ["loader", "stream"]
KINDS = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in SOURCES | WITH_WORKERS]
EXCEPTIONS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit, None: ZeroDivisionError}


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("treadle.files.fsync", lambda path: None)


def attempt(folder, batches, at=None, how=None, seed=0, plan=(), net=model, **options):
    """Start or resume a run with new objects, as a new process would. Interrupt it during update number `at`."""
    seed_all(seed)
    net, seen = net(), []
    optimizer = adam(net)
    plan = {"accumulation": 2, "updates_per_execution": 4} | dict(plan)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
    fitter = trainer(net, optimizer, plan, scheduler=plateau, callback=seen.append)

    def interrupt(*_):
        if fitter.updates + 1 == at:
            signal.raise_signal(how) if how else 1 / 0

    optimizer.register_step_post_hook(interrupt)
    options = {"epochs": 3, "directory": folder, "resume": True, "log_every": 5} | options
    if at is None:
        return net, fitter.fit(batches, **options), seen
    with pytest.raises(EXCEPTIONS[how]):
        fitter.fit(batches, **options)
    return net, None, seen


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_to_the_bit_from_anywhere(kind, tmp_path):
    source, of_other_tests = (SOURCES | WITH_WORKERS)[kind], set(multiprocessing.active_children())
    whole, history, _ = attempt(tmp_path / "whole", source(), validation=source())
    # An epoch has 6 updates. The exceptions go back to the start, and to the end of an epoch.
    stops = [
        (2, None),
        (1, signal.SIGINT),
        (4, signal.SIGINT),
        (6, signal.SIGTERM),
        (8, None),
        (9, signal.SIGINT),
        (14, signal.SIGTERM),
    ]
    for seed, (at, how) in enumerate(stops):
        attempt(tmp_path / "parts", source(), at, how, seed, validation=source())
    parts, resumed, _ = attempt(tmp_path / "parts", source(), seed=9, validation=source())
    assert set(multiprocessing.active_children()) <= of_other_tests
    assert_match(parts, whole, 0)
    assert untimed(resumed) == untimed(history)
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")


@pytest.mark.parametrize("options", [{"weight_averaging": 0.9}, {"patience": 1, "epochs": 9}], ids=str)
def test_the_average_the_best_epoch_and_the_callback_resume_too(options, tmp_path):
    options = options | {"validation": [(data.X, data.Y.roll(1))]}
    whole, history, expected = attempt(tmp_path / "whole", BATCHES, **options)
    before = attempt(tmp_path / "parts", BATCHES, 7, signal.SIGINT, **options)[2]
    for executions in (expected[len(before) :], []):  # The second time, the run has finished.
        parts, resumed, after = attempt(tmp_path / "parts", BATCHES, **options)
        assert_match(parts, whole, 0)
        assert (untimed(resumed), resumed.stopped_early) == (untimed(history), "patience" in options)
        torch.testing.assert_close([*map(vars, after)], [*map(vars, executions)], rtol=0, atol=0)


def test_the_same_trainer_and_loader_can_resume_as_in_a_notebook(tmp_path):
    def run(folder, failures):
        seed_all(0)
        fitter, batches = trainer(net := model()), SOURCES["own generator"]()
        for epoch in failures:
            with pytest.raises(ZeroDivisionError):
                fitter.fit(
                    batches, 3, directory=folder, resume=True, on_epoch=lambda x, at=epoch: 1 / (x["epoch"] - at)
                )
        fitter.fit(batches, 3, directory=folder, resume=True)
        return net

    assert_match(run(tmp_path / "parts", [1, 3]), run(tmp_path / "whole", []), 0)


def test_a_finished_run_can_be_extended(tmp_path):
    attempt(tmp_path / "parts", SOURCES["loader"](), epochs=2, weight_averaging=0.5)
    runs = (attempt(tmp_path / name, SOURCES["loader"](), weight_averaging=0.5)[0] for name in ("parts", "whole"))
    assert_match(*runs, 0)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_only_the_last_consumed_batch_is_loaded_again(prefetch, tmp_path):
    for name, source, loads in [
        ("loader", lambda: data.loader(data.Augmented()), 4 * 3 + 2),
        ("own", data.KeepsItsPlace, 4),
    ]:
        attempt(tmp_path / name, source(), 16, signal.SIGINT, plan={"prefetch": prefetch})  # After 8 of 11 batches.
        attempt(tmp_path / name, batches := source())
        assert getattr(batches, "dataset", batches).loads == loads


def test_a_checkpoint_that_is_written_after_a_failed_prefetch_resumes(tmp_path):
    class Failing(data.Augmented):
        def noise(self):
            noise = super().noise()
            if self.loads == self.fails_at:
                raise OSError("the disk is gone")
            return noise

    def source(fails_at):
        (dataset := Failing()).fails_at = fails_at
        return data.loader(dataset)

    with pytest.raises(OSError, match="the disk is gone"):
        attempt(tmp_path / "parts", source(4 * 4 + 2), checkpoint_every=1, plan={"prefetch": 8})
    assert_match(*(attempt(tmp_path / name, source(None))[0] for name in ("parts", "whole")), 0)


def test_generators_that_the_model_draws_from_resume_too(tmp_path):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = torch.Generator().manual_seed(2)

        def forward(self, x):
            return x * random.random() + torch.rand(3, generator=self.own)

    options = {"net": lambda: model().append(Noisy())}
    attempt(tmp_path / "parts", data.loader(data.Plain()), 8, signal.SIGINT, **options)
    runs = [(tmp_path / "parts", 1), (tmp_path / "whole", 0)]
    assert_match(*(attempt(path, data.loader(data.Plain()), seed=seed, **options)[0] for path, seed in runs), 0)


def test_data_that_cannot_repeat_resumes_only_on_request(tmp_path):
    class Unseeded(data.Plain):
        def noise(self):
            return int.from_bytes(os.urandom(4)) / 2**32

    attempt(tmp_path, data.loader(Unseeded()), 8, signal.SIGINT)
    with pytest.raises(InputError, match="resume='inexact'"):
        attempt(tmp_path, data.loader(Unseeded()))
    assert attempt(tmp_path, data.loader(Unseeded()), resume="inexact")[1]["updates"] == [6, 12, 18]


def test_the_programs_own_handler_runs_after_the_checkpoint_and_no_thread_is_left(tmp_path):
    found, threads = [], set(threading.enumerate())
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: found.append((tmp_path / "last").exists()))
    try:
        attempt(tmp_path, SOURCES["loader"](), 2, signal.SIGTERM)
    finally:
        assert signal.signal(signal.SIGTERM, previous) is handler
    assert (found, set(threading.enumerate()) - threads) == ([True], set())


def test_a_long_epoch_is_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.engine.fitting.fit.CHECKPOINT_SECONDS", -1)
    attempt(tmp_path, BATCHES, 3)
    assert json.loads((tmp_path / "last/checkpoint.json").read_text())["content"]["position"]["updates"] == 2
