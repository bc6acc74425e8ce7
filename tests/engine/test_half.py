"""Float16, loss scaling, stochastic rounding and floating-point checks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import Plan, Trainer
from treadle.engine.core.rounding import round_stochastically

ONE = torch.ones(1, 1)


def scalar(start, rate, loss=F.mse_loss, **plan):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, start)
    return model.weight, Trainer(model, loss, torch.optim.SGD(model.parameters(), rate), Plan(1, **plan))


@pytest.mark.parametrize("precision", ["16.32", "16.16"])
@pytest.mark.parametrize(("scale", "expected"), [(None, 0), (9000, 2e-3), ("dynamic", 2e-3)])
def test_loss_scaling_recovers_a_gradient_that_would_underflow(precision, scale, expected):
    weight, trainer = scalar(0, 1e5, precision=precision, loss_scale=scale)
    out = trainer.run([(ONE, ONE * 1e-8)])
    assert weight.item() == pytest.approx(expected, rel=2e-3, abs=0)
    assert out["loss"].item() == pytest.approx(1e-16, rel=1e-3, abs=0)


def test_loss_scaling_skips_a_non_finite_update_and_changes_nothing_else():
    batches, model, expected = micro_batches([4] * 12), small_cnn(), small_cnn()
    batches[5][0][0] = torch.inf
    plan = Plan(4, replicas=2, accumulation=2, precision="64.64", loss_scale="dynamic")
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan, clip_norm=0.5)
    trainer.run(batches)
    plain_loop(expected, sgd(expected), batches[:4] + batches[8:], replicas=2, accumulation=2, clip_norm=0.5)
    assert_match(model, expected)
    assert (trainer.updates, trainer.skipped_updates, trainer.loss_scale) == (3, 1, 2**14)


def test_a_float16_run_resumes_bit_for_bit(tmp_path):
    def make():
        model = small_cnn().float()
        plan = Plan(4, precision="16.16", loss_scale="dynamic", stochastic_rounding=True, seed=1)
        return model, Trainer(model, F.cross_entropy, torch.optim.Adam(model.parameters(), 1e-3), plan)

    batches, (expected, whole), (model, resumed) = micro_batches([4] * 8), make(), make()
    batches[0][0][0] = torch.inf
    whole.run(batches[:4])
    whole.save(tmp_path / "half")
    resumed.load(tmp_path / "half")
    for trainer in (whole, resumed):
        trainer.run(batches[4:])
    assert_match(model, expected, 0)
    assert resumed.loss_scale == whole.loss_scale < 2**15
    assert resumed.skipped_updates < 4


@pytest.mark.parametrize(
    ("plan", "expected", "spread"),
    [
        ({"precision": "16.32"}, 980, 0.01),
        ({"precision": "16.16"}, 1000, 0),
        ({"precision": "16.16", "stochastic_rounding": True}, 980, 10),
    ],
)
def test_small_updates_survive_in_float32_or_with_stochastic_rounding(plan, expected, spread):
    weight, trainer = scalar(1000, 0.1, lambda output, _: output, **plan)
    trainer.run([(ONE, ONE)] * 200)
    assert weight.item() == pytest.approx(expected, abs=spread)


@given(st.floats(-60000, 60000, width=32))
def test_stochastic_rounding_picks_a_neighbour_without_bias(value):
    uniform = (torch.arange(1000) + 0.5) / 1000
    rounded = round_stochastically(torch.full((1000,), value), torch.float16, uniform).double()
    gap = float(np.spacing(np.float16(abs(value))))
    assert (rounded - value).abs().max() <= gap
    assert abs(rounded.mean() - value) <= gap / 1000


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x - 99).log(), r"a NaN began in 1\.0$"),
        (lambda x: (x * 0 + 65504).half() * 10, r"float16 overflow.* began in 1\.0$"),
        (lambda x: (x * 0).sqrt(), r"began in the gradient of 1\.0$"),
    ],
)
def test_check_numerics_names_the_layer_where_a_non_finite_value_began(function, message):
    model = nn.Sequential(nn.Linear(5, 5), nn.Sequential(Apply(function), nn.Tanh()), nn.Linear(5, 3))
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, check_numerics=True))
    with pytest.raises(FloatingPointError, match=message):
        trainer.run(micro_batches([4], shape=(5,)))


def test_running_statistics_beyond_the_range_of_float16_stay_correct():
    model, expected = nn.Sequential(nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(16, 3)), nn.BatchNorm1d(2)
    batches = [(x * 1000, y) for x, y in micro_batches([4] * 4, shape=(2, 8), dtype=torch.float32)]
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="16.16", check_numerics=True))
    trainer.run(batches)
    for x, _ in batches:
        expected(x)
    torch.testing.assert_close(model[0].running_var.cpu(), expected.running_var, rtol=1e-3, atol=0)
    assert model[2].weight.dtype == torch.float16
    assert len(trainer.predict(batches[0][0]).unique(dim=0)) == 4


def test_check_numerics_reports_a_buffer_that_overflows_but_not_an_infinite_constant():
    model = nn.Sequential(nn.Linear(1, 1), Apply(lambda x: (model.total.add_(40000), x)[1]))
    model.register_buffer("floor", torch.tensor(-torch.inf))
    model.register_buffer("total", torch.zeros(()))
    trainer = Trainer(model, F.mse_loss, sgd(model), Plan(1, precision="16.16", check_numerics=True))
    with pytest.raises(FloatingPointError, match=r"float16 overflow.* began in the new value of total$"):
        trainer.run([(ONE, ONE)] * 2)
    assert model.total == 40000
