"""Scenarios for code that people write around a plain loop. See `tests/awkward.py`."""

import torch
from torch import nn

import treadle
from tests.awkward import Case
from tests.engine.test_batches_and_scores import Median
from tests.engine.test_whole_batch_losses import LOSSES, cut, sequences, tagger
from tests.oracle import assert_match, sgd
from tests.scale.scenarios import scenario

REPLICAS = {"replicas": 2, "norm_group": 1, "splits": [], "recompute": False}
PIPELINE = {"replicas": 1, "norm_group": 1, "splits": ["2"]}


@scenario(replicas=((2,), REPLICAS), synchronised=((2,), REPLICAS | {"norm_group": 2}), pipeline=((2,), PIPELINE))
def awkward_models(folder, **plan):
    """Each process compares with the plain loop by itself."""
    refusals = []
    for seed in range(20):
        case, expected = (Case(seed, compile="off", **plan) for _ in "ab")
        try:
            loss = case.train(case.trainer())
        except treadle.UnsupportedError as error:
            refusals.append(f"{case}: {error}")
            assert_match(case.model, expected.model, 0)
        else:
            assert abs(loss - expected.train_plainly()) < 1e-9, case
            assert_match(case.model, expected.model)
    assert len(refusals) <= (3 if plan["splits"] else 0), refusals
    return {}


@scenario(replicas=((2, 4), {"replicas": 4}), pipeline=((2, 4), {"replicas": 2, "accumulation": 2, "splits": ["2"]}))
def counted_losses(folder, **plan):
    results, batches = {}, cut(*sequences(), 2)
    for name, loss_fn in LOSSES.items():
        model, settings = tagger(), treadle.Plan(2, precision="64.64", compile="off", **plan)
        trainer = treadle.Trainer(model, loss_fn, sgd(model), settings, metrics={"median": Median()})
        out = trainer.run(batches)
        results[name] = out, model.state_dict(), trainer.evaluate(batches), trainer.grad_norm
    return results


@scenario(2)
def lbfgs(folder):
    model, (x, y) = tagger(), sequences()
    optimizer, plan = (
        torch.optim.LBFGS(model.parameters(), max_iter=3),
        treadle.Plan(2, replicas=2, accumulation=2, precision="64.64"),
    )
    out = treadle.Trainer(model, nn.CrossEntropyLoss(), optimizer, plan).run(cut(x[:, 0], y[:, 0], 2)[:9])
    return out, model.state_dict()
