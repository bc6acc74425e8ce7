import math

import numpy as np
import pytest
import torch

from treadle import Plan, Trainer
from treadle.engine import checkpoint
from treadle.vision.job import make_job
from treadle.vision.training import optimizers
from treadle.vision.training.lr_schedule import learning_rate


def job(**options):
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return make_job({"synthetic-data": "host", "lr-warmup-params": None} | named, lambda: "32.32")


def rates(updates, **options):
    scheduled = job(micro_batch_size=4, num_replicas=2, weight_updates_per_epoch=9, num_epochs=5, **options)
    return {update: learning_rate(scheduled, update) for update in updates}


def cosine(fraction):
    return (1 + math.cos(math.pi * fraction)) / 2


DECAY = {"initial_learning_rate": 1 / 8, "epochs_to_total_decay": 3}
SHIFT, MASK = ({"warmup_mode": mode, "warmup_epochs": 1} for mode in ("shift", "mask"))
STEPS = {"lr_schedule": "stepped", "lr_schedule_params": {"boundaries": [1, 2.5], "values": [3, 2, 1]}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr_warmup_params": SHIFT}, {0: 0.1, 4: 0.5, 9: 1, 18: cosine(9 / 27), 36: 0, 44: 0}),
        ({"lr_warmup_params": MASK}, {0: 0.1, 4: 0.5 * cosine(4 / 27), 9: cosine(9 / 27), 27: 0}),
        ({"lr_warmup_params": MASK, "lr_staircase": True}, {0: 0.1, 8: 0.1, 9: cosine(1 / 3), 17: cosine(1 / 3)}),
        (
            {"lr_schedule": "polynomial", "lr_schedule_params": DECAY | {"power": 3, "end_learning_rate_ratio": 0.2}},
            {0: 1, 9: 0.8 * 8 / 27 + 0.2, 27: 0.2, 40: 0.2},
        ),
        (STEPS, {0: 3, 9: 3, 10: 2, 22: 2, 23: 1}),
        (STEPS | {"lr_warmup_params": SHIFT}, {4: 1.5, 18: 3, 19: 2}),
        ({"lr_schedule": "const"}, {0: 1, 44: 1}),
    ],
)
def test_a_schedule_gives_the_rates_of_its_formula(options, expected):
    assert rates(expected, **{"lr_schedule_params": DECAY} | options) == pytest.approx(expected)


def test_an_absolute_rate_ignores_the_batch_and_the_default_decay_spans_the_run():
    scheduled = job(learning_rate=2, num_replicas=4, weight_updates_per_epoch=50, lr_warmup_params={})
    assert [learning_rate(scheduled, update) for update in (0, 10, 30, 50)] == pytest.approx([2 / 11, 2, 1, 0])


def sgd(w, g, state, rate):
    state["v"] = 0.9 * state.get("v", 0) - rate * g
    return w - rate * 0.2 * w + state["v"]


def lars(w, g, state, rate):
    w_norm, g_norm = np.linalg.norm(w), np.linalg.norm(g)
    step = 0.01 * w_norm / (g_norm + 0.2 * w_norm + 1e-7) * (g + 0.2 * w) if w.ndim > 1 else g
    state["v"] = 0.9 * state.get("v", 0) + rate * step
    return w - state["v"]


def rmsprop(w, g, state, rate):
    rho = 1 - 8 * 2**-5
    state["s"] = rho * state.get("s", 0) + (1 - rho) * g**2
    state["v"] = 0.9 * state.get("v", 0) + rate * g / np.sqrt(state["s"] + 0.01)
    return w - rate * 0.2 * w - state["v"]


def adamw(w, g, state, rate):
    weight = state.setdefault("w", torch.tensor(w))
    adam = state.setdefault("adam", torch.optim.AdamW([weight], betas=(0.8, 0.999), weight_decay=0.2 * (w.ndim > 1)))
    adam.param_groups[0]["lr"], weight.grad = rate, torch.tensor(g)
    adam.step()
    return weight.numpy().copy()


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize(
    ("formula", "params"),
    [
        (sgd, {"momentum": 0.9}),
        (lars, {"momentum": 0.9, "eeta": 0.01}),
        (rmsprop, {"momentum": 0.9, "base_decay_exponent": -5, "epsilon": 0.01}),
        (adamw, {"beta_1": 0.8}),
    ],
)
def test_an_optimizer_follows_its_formula(formula, params, shape):
    options = {"optimizer_params": params, "weight_decay": 0.2, "l2_regularization": 0.05, "micro_batch_size": 8}
    weight, expected, state = torch.ones(shape, dtype=torch.float64), np.ones(shape), {}
    optimizer = optimizers.build(job(optimizer=formula.__name__, **options), [weight], [])
    for rate in (0.1, 0.3, 0.02):
        optimizer.param_groups[0]["lr"], weight.grad = rate, torch.randn_like(weight)
        expected = formula(expected, weight.grad.numpy() + 0.05 * expected, state, rate)
        optimizer.step()
    np.testing.assert_allclose(weight, expected, rtol=1e-10)


def test_a_checkpoint_that_names_sgdw_loads_into_sgd_and_no_other_optimizer(tmp_path):
    def trainer(name):
        model = torch.nn.Linear(2, 1)
        optimizer = optimizers.build(job(optimizer=name), list(model.parameters()), [])
        return Trainer(model, torch.nn.functional.mse_loss, optimizer, Plan(2, compile="off")), optimizer

    saved, before = trainer("sgd")
    saved.run([(torch.randn(2, 2), torch.randn(2, 1))])
    saved.save(tmp_path / "new")
    content = checkpoint.read(tmp_path / "new")
    assert content["optimizer_class"] == "MomentumSGD"
    checkpoint.write(tmp_path / "old", content | {"optimizer_class": "SGDW"})

    resumed, after = trainer("sgd")
    resumed.load(tmp_path / "old")
    torch.testing.assert_close(after.state_dict()["state"], before.state_dict()["state"], atol=0, rtol=0)
    with pytest.raises(ValueError, match="optimizer is SGDW, but this trainer's is LARS"):
        trainer("lars")[0].load(tmp_path / "old")


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 6)])
@pytest.mark.parametrize("outputs_last", [False, True])
def test_muon_is_torchs_for_hidden_weights_and_adamw_for_the_rest(shape, outputs_last):
    def stored(tensor):
        return (tensor.movedim(0, -1) if outputs_last else tensor).clone()

    ours = [stored(torch.zeros(shape)), torch.ones(3), torch.ones(2, 3)]
    theirs = [torch.zeros(shape).flatten(1), torch.ones(3), torch.ones(2, 3)]
    options = job(optimizer="muon", weight_decay=0.2, optimizer_params={"momentum": 0.8})
    steps = [
        optimizers.build(options, ours[:2], ours[2:], outputs_last=outputs_last),
        torch.optim.Muon(theirs[:1], 1.0, 0.2, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": theirs[1:2], "weight_decay": 0}, {"params": theirs[2:]}], 1.0, weight_decay=0.2),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = stored(other.grad.view(shape)) if mine is ours[0] else other.grad.clone()
        for optimizer in steps:
            optimizer.step()
    torch.testing.assert_close(ours[1:], theirs[1:])
    assert (ours[0] - stored(theirs[0].view(shape))).norm() < 0.03 * theirs[0].norm()  # torch iterates in bfloat16.


@pytest.mark.long
def test_muon_compiles():
    def trained(mode):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        optimizer = optimizers.build(job(optimizer="muon"), [*model[0].parameters()], [*model[2].parameters()])
        trainer = Trainer(model.double(), torch.nn.MSELoss(), optimizer, Plan(16, precision="64.64", compile=mode))
        trainer.run([(torch.randn(16, 6), torch.randn(16, 2)) for _ in range(3)])
        return trainer.compiled, model.state_dict()

    (compiled, ours), (_, plain) = trained("on"), trained("off")
    assert compiled
    torch.testing.assert_close(ours, plain, atol=1e-9, rtol=0)
