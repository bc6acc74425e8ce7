import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.linalg import norm
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.oracle import assert_match, micro_batches, plain_loop
from treadle import Plan, Trainer
from treadle.engine.optim import functional
from treadle.engine.optim.rules import RULES

OPTIMIZERS = {
    "plain sgd": lambda w: optim.SGD(w, 0.1),
    "dampened sgd": lambda w: optim.SGD(w, 0.1, momentum=0.8, dampening=0.3, weight_decay=0.1, maximize=True),
    "nesterov": lambda w: optim.SGD(w, 0.1, momentum=0.8, nesterov=True),
    "adam": lambda w: optim.Adam(w, 0.01, betas=(0.8, 0.9), weight_decay=0.1, maximize=True),
    "amsgrad": lambda w: optim.Adam(w, 0.01, betas=(0.8, 0.5), amsgrad=True),
    "adamw": lambda w: optim.AdamW(w, 0.01, weight_decay=0.1),
    "fused adamw": lambda w: optim.AdamW(w, 0.01, fused=True),
    "rmsprop": lambda w: optim.RMSprop(w, 0.01, momentum=0.5),
}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "rmsprop"])
def test_alternating_a_rule_with_the_optimizers_step_matches_torch(name):
    ours, theirs = (torch.linspace(-1, 1, 5, dtype=torch.float64) for _ in range(2))
    optimizer, expected = OPTIMIZERS[name]([ours]), OPTIMIZERS[name]([theirs])
    rule = RULES[type(optimizer)]
    for step in range(8):
        ours.grad = torch.randn(5, dtype=torch.float64)
        theirs.grad = ours.grad.clone()
        expected.step()
        if step % 3 == 2:
            optimizer.step()
        else:
            slots, scalars, flags, _ = rule.prepare(optimizer.param_groups[0], ours, optimizer.state[ours])
            rule.apply(ours, ours.grad, slots, torch.tensor(scalars, dtype=torch.float64), *flags)
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("name", "compile"), [*((name, "off") for name in OPTIMIZERS), ("adamw", "on"), ("rmsprop", "on")]
)
def test_schedule_and_clipping_act_once_per_update_and_never_recompile(name, compile, caplog):
    def build():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)).double()
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[3].parameters()}]
        optimizer = OPTIMIZERS[name](groups)
        # OneCycleLR schedules the momentum as well as the learning rate.
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1], total_steps=8)

    caplog.set_level("INFO", "treadle")
    batches = micro_batches([4] * 22 + [2])
    model, optimizer, scheduler = build()
    plan = Plan(4, replicas=2, accumulation=2, precision="64.64", compile=compile)
    Trainer(model, F.cross_entropy, optimizer, plan, scheduler=scheduler, clip_norm=0.3).run(batches)
    expected, optimizer, scheduler = build()
    plain_loop(expected, optimizer, batches, replicas=2, accumulation=2, scheduler=scheduler, clip_norm=0.3)

    assert_match(model, expected)
    graphs = ["compiling the training step", "compiling the optimizer step"]
    assert caplog.messages == ([] if compile == "off" else graphs if name == "adamw" else graphs[:1])


FORMULAS = {
    "add_scaled": (lambda g, w, s: functional.add_scaled(g, s, w), lambda g, w, s: g + s * w),
    "add_l2": (functional.add_l2, lambda g, w, s: g + s * w),
    "momentum": (lambda g, w, s: functional.momentum(w, g, 0.9, s), lambda g, w, s: 0.9 * w + s * g),
    "moving_average": (functional.moving_average, lambda g, w, s: s * g + (1 - s) * w),
    "eps_outside": (lambda g, w, s: functional.rms_normalize(g, w * w, s), lambda g, w, s: g / (abs(w) + s)),
    "eps_inside": (lambda g, w, s: functional.rms_normalize(g, w * w, s, True), lambda g, w, s: g / (w * w + s) ** 0.5),
    "lars": (
        lambda g, w, s: functional.lars_update(g, w, s, 0.1, 0.01),
        lambda g, w, s: 0.1 * norm(w) / (norm(g) + s * norm(w) + 0.01) * (g + s * w),
    ),
    "lamb": (functional.lamb_trust_ratio, lambda g, w, s: min(norm(w), s) / norm(g) if s else 1),
}


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("scalar", [0.0, 0.3])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_matches_numpy_and_leaves_its_arguments_unchanged(name, scalar, as_tensor):
    formula, oracle = FORMULAS[name]
    tensors = torch.randn(2, 5, dtype=torch.float64)
    before = tensors.numpy().copy()
    result = formula(*tensors, torch.tensor(scalar, dtype=torch.float64) if as_tensor else scalar)
    np.testing.assert_allclose(result, oracle(*before, scalar), rtol=1e-12)
    np.testing.assert_array_equal(tensors, before)


def test_a_trust_ratio_is_one_if_either_norm_is_zero():
    zeros, ones = torch.zeros(3), torch.ones(3)
    for gradient, weight in ((zeros, ones), (ones, zeros)):
        assert functional.lamb_trust_ratio(gradient, weight, 10) == 1
        assert torch.equal(functional.lars_update(gradient, weight, 0.5, 0.1, 0), gradient + 0.5 * weight)


@pytest.mark.parametrize("value", [1.0, float("inf")])
def test_a_loss_scale_skips_an_update_whose_sparse_gradient_is_not_finite(value):
    model = nn.Embedding(3, 1, sparse=True)
    trainer = Trainer(model, F.l1_loss, optim.SGD(model.parameters(), 0.1), Plan(2, loss_scale=8, compile="off"))
    model.register_forward_hook(lambda module, inputs, output: output * value)
    before = model.weight.detach().clone()
    trainer.run([(torch.tensor([1, 1]), torch.zeros(2, 1))])
    assert torch.equal(model.weight, before) == (value != 1)
