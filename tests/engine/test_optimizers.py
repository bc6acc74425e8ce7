import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.oracle import assert_match, micro_batches, plain_loop
from treadle import Plan, Trainer
from treadle.engine.optim.functional import RULES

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
def test_a_rule_takes_turns_with_the_optimizers_own_step(name):
    ours, theirs = (torch.linspace(-1, 1, 5, dtype=torch.float64) for _ in range(2))
    optimizer, expected = OPTIMIZERS[name]([ours]), OPTIMIZERS[name]([theirs])
    rule = RULES[type(optimizer)]
    for turn in range(8):
        ours.grad = torch.randn(5, dtype=torch.float64)
        theirs.grad = ours.grad.clone()
        expected.step()
        if turn % 3 == 2:
            optimizer.step()
        else:
            slots, scalars, switches, _ = rule.prepare(optimizer.param_groups[0], ours, optimizer.state[ours])
            rule.apply(ours, ours.grad, slots, torch.tensor(scalars, dtype=torch.float64), *switches)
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
        # It moves the momentum as well as the rate.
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
