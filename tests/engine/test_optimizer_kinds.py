"""Several optimizers, LBFGS and each kind of scheduler give the plain loop's result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from tests.engine.plain_code import BATCHES, joined, mlp, plain, plan
from tests.oracle import assert_match, chunks, sgd
from treadle import Trainer


def test_several_optimizers_and_schedulers_train_and_resume(tmp_path):
    def build():
        model = mlp()
        optimizers = [sgd(model[0]), torch.optim.Adam(model[2].parameters(), 0.01)]
        return model, optimizers, [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]

    for batches in chunks(BATCHES, 3):
        model, optimizers, schedulers = build()
        trainer = Trainer(model, F.cross_entropy, optimizers, plan(), scheduler=schedulers)
        if any(tmp_path.iterdir()):
            trainer.load(tmp_path)
        trainer.run(batches)
        trainer.save(tmp_path)
    expected, optimizers, schedulers = build()
    plain(expected, BATCHES, *optimizers, after=lambda: [scheduler.step() for scheduler in schedulers])
    assert_match(model, expected)

    evaluating = Trainer(model := mlp(), F.cross_entropy, None, plan())
    evaluating.load(tmp_path)
    assert_match(model, expected)
    with pytest.raises(treadle.InputError, match="needs an optimizer"):
        evaluating.run(BATCHES)


def test_a_new_head_between_runs_is_cast_and_trained():
    def train(model, run):
        optimizer = sgd(model)
        run = run(optimizer)
        run()
        torch.manual_seed(5)
        model[2] = nn.Sequential(nn.Linear(6, 3))
        optimizer.param_groups[0]["params"] = list(model.parameters())
        run()

    def with_trainer(optimizer):
        trainer = Trainer(model, F.cross_entropy, optimizer, plan())
        return lambda: trainer.run(BATCHES)

    train(model := mlp(), with_trainer)
    train(expected := mlp(), lambda optimizer: lambda: plain(expected.double(), BATCHES, optimizer))
    assert_match(model, expected)


def test_reduce_on_plateau_steps_on_the_first_evaluation_after_training():
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
    trainer = Trainer(model, F.cross_entropy, optimizer, plan(), scheduler=scheduler)
    losses = []
    for _ in range(3):
        trainer.run(BATCHES)
        losses.append(trainer.evaluate(BATCHES)["loss"])
        trainer.evaluate(BATCHES[:1])
    assert scheduler.best == losses[0]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_scheduler_like_timms_is_told_of_updates_and_epochs():
    class Recording:
        def step(self, epoch, metric=None):
            calls.append(f"epoch {epoch}")

        def step_update(self, num_updates, metric=None):
            calls.append(num_updates)

    calls, model = [], mlp()
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan(accumulation=3), scheduler=Recording())
    trainer.run(BATCHES)
    trainer.run(BATCHES)
    assert calls == [1, 2, "epoch 1", 3, 4, "epoch 2"]


@pytest.mark.parametrize("options", [{}, {"accumulation": 2, "replicas": 2}], ids=str)
def test_lbfgs_evaluates_the_whole_batch_as_often_as_it_needs(options):
    def build():
        model = mlp()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    (model, optimizer), (expected, its_optimizer) = build(), build()
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1, 2, 0.5], dtype=torch.float64))
    out = Trainer(model, loss_fn, optimizer, plan(**options)).run(BATCHES)
    for x, y in joined(BATCHES, math.prod(options.values())):

        def closure(x=x, y=y):
            its_optimizer.zero_grad()
            (loss := loss_fn(expected(x), y)).backward()
            return loss

        its_optimizer.step(closure)
    assert_match(model, expected, 1e-7)
    assert out["loss"].numel() == len(BATCHES)
    with pytest.raises(treadle.UnsupportedError, match="LBFGS cannot skip"):
        Trainer(model, loss_fn, optimizer, plan(loss_scale="dynamic"))


@pytest.mark.parametrize(("mode", "monitor"), [("max", None), ("min", "validation_accuracy")])
def test_fit_steps_a_plateau_scheduler_on_a_score_of_its_own_direction(mode, monitor):
    optimizer = sgd(model := mlp())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode)
    metrics = {"accuracy": lambda output, y: output.argmax(1) == y}
    trainer = Trainer(model, F.cross_entropy, optimizer, plan(), scheduler=scheduler, metrics=metrics)
    history = trainer.fit(BATCHES, validation=BATCHES, monitor=monitor)
    assert [scheduler.best] == history["validation_accuracy" if mode == "max" else "validation_loss"]
