"""`Trainer.fit` against the plain epoch loop, and what it refuses."""

import copy
import csv
import json
import math
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests import fit_data as data
from tests.fit_data import BATCHES, SOURCES, WITH_WORKERS, X, Y, adam, model, plain_epochs, seed_all, trainer
from tests.oracle import assert_match, plain_loop
from treadle import InputError, files

NOISE = [(X, Y.roll(1))]  # Wrong labels, whose loss rises as the model learns.
QUICK = ["list", "loader", "own generator", "stream"]
KINDS = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in SOURCES | WITH_WORKERS]


@pytest.mark.parametrize("saves", [False, True], ids=["unsaved", "saved"])
@pytest.mark.parametrize("kind", KINDS)
def test_fit_equals_the_plain_epoch_loop(kind, saves, tmp_path):
    source, ours, plain = (SOURCES | WITH_WORKERS)[kind], model(), model()
    seed_all(0)
    expected = list(plain_epochs(plain, adam(plain), source(), 3, source(), accumulation=2, replicas=2))
    after = torch.rand(())
    seed_all(0)
    fitter = trainer(ours, plan={"accumulation": 2, "replicas": 2})
    history = fitter.fit(source(), epochs=3, validation=source(), directory=tmp_path if saves else None)
    assert_match(ours, plain)
    torch.testing.assert_close(list(zip(history["loss"], history["validation_loss"], strict=True)), expected)
    assert (history["epoch"], history.stopped_early, torch.rand(())) == ([1, 2, 3], False, after)


def test_set_epoch_is_called_as_a_plain_loop_would():
    ours, plain, sampler = model(), model(), DistributedSampler(X, num_replicas=1, rank=0)
    batches, optimizer = DataLoader(data.Plain(), 4, sampler=sampler), adam(plain)
    trainer(ours).fit(batches, epochs=2)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        plain_loop(plain, optimizer, list(batches))
    assert_match(ours, plain)


@pytest.mark.parametrize("saves", [False, True], ids=["unsaved", "saved"])
def test_early_stopping_ends_with_the_best_epoch(saves, tmp_path):
    ours, plain, scores, weights = model(), model(), [], []
    for _, score in plain_epochs(plain, adam(plain), BATCHES, 20, NOISE):
        scores.append(score)
        weights.append(copy.deepcopy(plain))
        if len(scores) - 1 - (best := scores.index(min(scores))) == 2:
            break
    history = trainer(ours).fit(BATCHES, 20, validation=NOISE, patience=2, directory=tmp_path if saves else None)
    assert (len(history.epochs), history.best["epoch"], history.stopped_early) == (len(scores), best + 1, True)
    assert_match(ours, weights[best])
    if saves:
        loaded = model()
        assert trainer(loaded).load(tmp_path / "best") == history.best
        assert_match(loaded, weights[best])


def test_a_metric_is_monitored_in_the_direction_that_its_name_or_mode_gives():
    highest = trainer(model()).fit(BATCHES, 4, validation=BATCHES, monitor="validation_accuracy")
    lowest = trainer(model()).fit(BATCHES, 4, validation=BATCHES, monitor="validation_accuracy", mode="min")
    scores = highest["validation_accuracy"]
    assert highest.best["validation_accuracy"] == max(scores) > min(scores) == lowest.best["validation_accuracy"]


def test_weight_averaging_validates_and_ends_with_the_average_but_trains_the_raw_weights():
    ours, plain, average = model(), model(), None
    optimizer = adam(plain)
    for update, batch in enumerate(BATCHES * 2, 1):
        plain_loop(plain, optimizer, [batch])
        now, decay = copy.deepcopy(plain.state_dict()), min(0.6, update / (update + 9))
        average = {k: decay * (average or now)[k] + (1 - decay) * x if x.ndim else x for k, x in now.items()}
    plain.load_state_dict(average)
    ours.register_buffer("mask", torch.tensor(-math.inf), persistent=True)
    history = trainer(ours).fit(BATCHES, 2, validation=NOISE, weight_averaging=0.6)
    assert ours.mask == -math.inf
    del ours.mask
    assert_match(ours, plain)
    assert history["validation_loss"][-1] == pytest.approx(nn.CrossEntropyLoss()(plain.eval()(X), NOISE[0][1]).item())


def test_reduce_on_plateau_follows_the_monitored_score_and_the_gradient_norm_is_the_last_updates():
    ours, plain, rates, norms = model(), model(), [], []
    optimizers = adam(ours), adam(plain)
    first, second = (torch.optim.lr_scheduler.ReduceLROnPlateau(each, patience=0, threshold=0.2) for each in optimizers)
    for _, score in plain_epochs(plain, optimizers[1], BATCHES, 4, NOISE):
        rates.append(optimizers[1].param_groups[0]["lr"])
        norms.append(torch.cat([weight.grad.flatten() for weight in plain.parameters()]).norm().item())
        second.step(score)
    history = trainer(ours, optimizers[0], scheduler=first).fit(BATCHES, 4, validation=NOISE)
    assert history["learning_rate"] == rates != [0.05] * 4
    assert history["grad_norm"] == pytest.approx(norms)
    assert_match(ours, plain)


def test_the_callback_sees_the_executions_that_run_gives():
    seen = [], []
    first, second = (trainer(model(), plan={"updates_per_execution": 4}, callback=each.append) for each in seen)
    first.fit(BATCHES, 2, weight_averaging=0.5)
    second.run(BATCHES)
    second.run(BATCHES)
    torch.testing.assert_close(*([vars(execution) for execution in each] for each in seen))


def test_auto_compiling_plans_for_all_epochs():
    with mock.patch("treadle.engine.compile.policy.repays", return_value=False) as asked:
        trainer(model(), plan={"compile": "auto"}).fit(data.loader(data.Plain()), 3)
    assert {call.args[2] for call in asked.call_args_list} == {33}


def parts(output, target):
    loss = nn.functional.cross_entropy(output, target)
    return {"loss": loss, "spread": output.std()}


def test_a_name_from_the_loss_can_be_monitored_without_losing_a_batch():
    ours, plain = model(), model()
    seed_all(0)
    list(plain_epochs(plain, adam(plain), data.Stream(), 2))
    seed_all(0)
    history = trainer(ours, loss=parts).fit(data.Stream(), 2, monitor="training_spread", mode="min")
    assert history.best["training_spread"] == min(history["training_spread"])
    assert_match(ours, plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": iter(BATCHES), "epochs": 2}, "batches is a list_iterator, which can be read only once"),
        ({"batches": iter(DataLoader(data.Plain(), 4)), "epochs": 2}, "only once"),
        ({"validation": (batch for batch in BATCHES), "epochs": 2}, "validation is a generator"),
        ({"batches": iter([])}, "batches is empty in epoch 1"),
        ({"validation": []}, "validation is empty"),
        ({"validation": (X, Y)}, "pass [(inputs, target)]"),
        ({"validation": BATCHES, "monitor": "val_loss"}, "did you mean validation_loss"),
        ({"monitor": "validation_loss"}, "pass `validation=`"),
        ({"monitor": "training_spread"}, "mode='min' or mode='max'"),
        ({"epochs": 0}, "epochs=0"),
        ({"patience": True}, "patience=True"),
        ({"weight_averaging": 1}, "weight_averaging=1"),
        ({"resume": True}, "pass `directory=`"),
        ({"loggers": "tensorbord"}, "no logger 'tensorbord'"),
    ],
)
def test_bad_arguments_are_refused_before_any_weight_changes(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        trainer(ours := model(), loss=parts).fit(**{"batches": BATCHES} | options)
    assert_match(ours, model(), 0)


def test_data_that_turns_out_to_be_used_up_is_an_error():
    class Once:
        rest = iter(BATCHES)

        def __iter__(self):
            return self.rest

    with pytest.raises(InputError, match="validation is empty in epoch 2"):
        trainer(model()).fit(BATCHES, 2, validation=Once())
    assert trainer(model()).fit(iter(BATCHES))["updates"] == [11]


def test_a_nan_score_is_never_the_best_and_is_logged_as_null(tmp_path, warned):
    class Spoiled:
        factors = iter([math.nan, 1, math.nan, math.nan, 1])

        def __iter__(self):
            return iter([(X * next(self.factors), Y)])

    history = trainer(model()).fit(BATCHES, 5, validation=Spoiled(), patience=2, directory=tmp_path)
    assert (history["epoch"], history.best["epoch"], len(warned())) == ([1, 2, 3, 4], 2, 3)
    assert '"validation_loss": null' in (tmp_path / "metrics.jsonl").read_text()
    assert trainer(model()).fit(BATCHES, 5, validation=[(X * math.nan, Y)], patience=1).best is None


def test_divergence_raises_and_keeps_the_last_good_checkpoint(tmp_path):
    batches = [*BATCHES[:5], (X[:4] * math.nan, Y[:4]), *BATCHES[5:]]
    with pytest.raises(FloatingPointError, match="the loss became NaN at update 6"):
        trainer(model()).fit(batches, directory=tmp_path, checkpoint_every=2)
    (loaded := trainer(model())).load(tmp_path / "last")
    assert loaded.updates == 4
    history = trainer(model(), plan={"loss_scale": "dynamic"}).fit(batches)  # That update is skipped.
    assert math.isfinite(history["loss"][0])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_folder_with_other_files_or_another_run_is_refused_untouched(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/best").write_text("notes")
    trainer(model()).fit(data.loader(data.Plain()), 2, directory=tmp_path / "run")
    before = contents(tmp_path)

    class Other(data.Plain):
        def noise(self):
            return 1

    def refused(message, batches=None, rate=0.05, plan=(), **options):
        options = {"epochs": 3, "directory": tmp_path / "run", "resume": True} | options
        with pytest.raises(InputError, match=message):
            trainer(net := model(), adam(net, rate), plan).fit(batches or data.loader(data.Plain()), **options)
        assert_match(net, model(), 0)
        assert contents(tmp_path) == before

    refused("neither empty nor", directory=tmp_path / "mine")
    refused("neither empty nor", directory=tmp_path / "mine/best")
    refused("already holds a run", resume=False)
    refused("another run: it has optimizers", rate=0.1)
    refused("another run: it has accumulation=1", plan={"accumulation": 2})
    refused("another run: it has batches", BATCHES)
    refused("does not repeat the last batch", data.loader(Other()))
    refused("has reached epoch 2", epochs=1)
    with files.locked(tmp_path / "run"):
        refused("another run is writing")


def test_a_corrected_script_may_reuse_the_folder_of_a_run_that_failed_at_once(tmp_path):
    with pytest.raises(RuntimeError):
        trainer(model()).fit([(X[:4, :2], Y[:4])], directory=tmp_path)
    trainer(model()).fit(BATCHES, directory=tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"best", "last", "fit.json", "metrics.jsonl"}


def test_every_logger_gets_the_lines_of_metrics_jsonl(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=mock.Mock()))
    plain, loggers = model(), ["csv", "tensorboard", "wandb"]
    losses = plain_loop(plain, adam(plain), BATCHES * 2)
    history = trainer(model()).fit(BATCHES, 2, directory=tmp_path, log_every=10, loggers=loggers)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert lines[1::2] == history.epochs
    expected = [data.mean_by_samples(losses[n : n + 10], (BATCHES * 2)[n : n + 10]) for n in (0, 10)]
    assert [line["step_loss"] for line in lines[::2]] == pytest.approx(expected)
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert [{name: float(cell) for name, cell in row.items() if cell} for row in rows] == lines
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    assert {each.step: each.value for each in scalars} == pytest.approx({x["updates"]: x["grad_norm"] for x in lines})
    assert [call.args[0] for call in wandb.init().log.call_args_list] == lines


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_progress_is_shown_only_on_a_terminal(kind, capsys, monkeypatch):
    trainer(model()).fit(SOURCES[kind](), 2)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    trainer(model()).fit(SOURCES[kind](), 2, progress=False)
    assert capsys.readouterr() == ("", "")
    history = trainer(model()).fit(SOURCES[kind](), 2)
    assert f"epoch 2/2  loss {history['loss'][1]:.4g}  training_accuracy" in capsys.readouterr().out
