import copy
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd, small_cnn
from treadle import DimensionError, Plan, Trainer

GRID = [
    {"replicas": replicas, "accumulation": accumulation, "norm_group": group}
    for replicas, group in [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4)]
    for accumulation in (1, 3)
]


def trainer_for(model, loss=F.cross_entropy, **plan):
    return Trainer(model, loss, sgd(model), Plan(4, **{"precision": "64.64", "compile": "off"} | plan), device="cpu")


@pytest.mark.parametrize("compile", ["off", "on"])
@pytest.mark.parametrize("layout", GRID, ids=lambda layout: "r{}-g{}-k{}".format(*layout.values()))
def test_weights_statistics_and_losses_match_a_plain_loop(layout, compile):
    batches = micro_batches([4] * 5 * layout["replicas"] * layout["accumulation"])
    model, expected = small_cnn(), small_cnn()
    trainer = trainer_for(model, compile=compile, **layout)

    out = trainer.run(batches)
    losses = plain_loop(expected, sgd(expected), batches, **layout)

    assert (trainer.compiled, trainer.updates) == (compile == "on", 5)
    assert_match(model, expected)
    np.testing.assert_allclose(out["loss"], np.reshape(losses, (-1, layout["replicas"])), atol=1e-9)


@given(
    groups=st.integers(1, 3),
    group=st.integers(1, 3),
    accumulation=st.integers(1, 3),
    full=st.integers(0, 20),
    last=st.integers(1, 4),
    execution=st.integers(1, 4),
    prefetch=st.integers(0, 3),
)
def test_any_length_of_data_matches_a_plain_loop(groups, group, accumulation, full, last, execution, prefetch):
    layout = {"replicas": groups * group, "accumulation": accumulation, "norm_group": group}
    batches = micro_batches([4] * full + [last])
    model, expected = small_cnn(), small_cnn()

    out = trainer_for(model, updates_per_execution=execution, prefetch=prefetch, **layout).run(iter(batches))
    losses = plain_loop(expected, sgd(expected), batches, **layout)

    assert_match(model, expected)
    absent = [np.nan] * (-len(batches) % layout["replicas"])
    np.testing.assert_allclose(out["loss"].flatten(), losses + absent, atol=1e-9)


def test_a_compiled_run_handles_a_short_last_update():
    layout = {"replicas": 4, "accumulation": 3, "norm_group": 2}
    batches = micro_batches([4] * 18 + [3])
    model, expected = small_cnn(), small_cnn()
    trainer_for(model, compile="on", **layout).run(batches)
    plain_loop(expected, sgd(expected), batches, **layout)
    assert_match(model, expected)


def test_a_norm_group_acts_as_one_larger_batch_unlike_separate_replicas():
    batches = micro_batches([4] * 6)
    grouped, apart, expected = small_cnn(), small_cnn(), small_cnn()
    trainer_for(grouped, replicas=2, norm_group=2).run(batches)
    trainer_for(apart, replicas=2).run(batches)
    doubled = [tuple(map(torch.cat, zip(*batches[i : i + 2], strict=True))) for i in (0, 2, 4)]
    plain_loop(expected, sgd(expected), doubled)

    assert_match(grouped, expected)
    assert (grouped[4].weight - apart[4].weight).abs().max() > 1e-3


@pytest.mark.parametrize(("precision", "least", "most"), [("32.32", 0, 1e-5), ("bf16.32", 1e-5, 2e-2)])
def test_lower_precisions_stay_close_and_keep_float32_weights(precision, least, most):
    batches = micro_batches([4] * 6)
    model, expected = small_cnn().float(), small_cnn()
    trainer_for(model, replicas=2, precision=precision).run(batches)
    plain_loop(expected, sgd(expected), batches, replicas=2)

    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert least < (model[4].weight - expected[4].weight).abs().max() < most


def test_a_failed_update_leaves_the_model_at_the_previous_update():
    def broken():
        yield from batches
        raise OSError("disk gone")

    batches = micro_batches([4] * 5)
    model, expected = small_cnn(), small_cnn()
    with pytest.raises(OSError, match="disk gone"):
        trainer_for(model, accumulation=3).run(broken())
    plain_loop(expected, sgd(expected), batches[:3], accumulation=3)
    assert_match(model, expected)


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6), replicas=st.integers(1, 3))
def test_evaluation_counts_each_sample_once_and_changes_nothing(sizes, replicas):
    batches, model = micro_batches(sizes), small_cnn()
    before = copy.deepcopy(model)
    plan = Plan(4, replicas=replicas, precision="64.64")
    metrics = {"accuracy": lambda output, target: output.argmax(1) == target}
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan, metrics=metrics)
    x, y = map(torch.cat, zip(*batches, strict=True))
    output = before.eval()(x).detach()

    expected = {
        "loss": F.cross_entropy(output, y).item(),
        "accuracy": (output.argmax(1) == y).double().mean().item(),
        "samples": len(y),
    }
    assert trainer.evaluate(batches) == pytest.approx(expected, abs=1e-12)
    torch.testing.assert_close(trainer.predict(x.numpy()), output)
    torch.testing.assert_close(trainer.predict([x for x, _ in batches]), output)
    assert model.training
    assert_match(model, before, tolerance=0)


def test_frozen_parts_stay_frozen():
    batches, model = micro_batches([4] * 3), small_cnn()
    model[0].requires_grad_(False)
    model[1].eval()
    expected = copy.deepcopy(model)
    trainer = trainer_for(model)
    trainer.evaluate(batches)
    trainer.run(batches)
    plain_loop(expected, sgd(expected), batches)
    assert_match(model, expected)
    assert model[1].num_batches_tracked == 0


def test_a_model_left_in_eval_mode_still_trains_its_batch_norm():
    batches, model, expected = micro_batches([4] * 3), small_cnn().eval(), small_cnn()
    trainer_for(model).run(batches)
    plain_loop(expected, sgd(expected), batches)
    assert_match(model, expected)
    assert not model.training


class Awkward(nn.Module):
    """A `view` after a convolution, tied and unused weights, and an infinite constant buffer."""

    def __init__(self):
        super().__init__()
        self.conv, self.unused = nn.Conv2d(2, 3, 3), nn.Linear(2, 2)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.a, self.b = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
        self.register_buffer("floor", torch.full((3,), -torch.inf))

    def forward(self, x):
        x = self.second(self.first(self.conv(x).view(len(x), -1)).tanh())
        return torch.maximum(x[:, :3] + (self.a + self.b), self.floor)


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_module_with_a_view_and_tied_and_unused_weights_matches_a_plain_loop(compile):
    batches, model = micro_batches([4] * 6), Awkward().double()
    expected = copy.deepcopy(model)
    trainer = trainer_for(model, replicas=3, compile=compile)
    trainer.run(batches)
    plain_loop(expected, sgd(expected), batches, replicas=3)
    assert_match(model, expected)
    assert trainer.compiled == (compile == "on")
    assert model.conv.weight.is_contiguous()


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: UserDict(input2=b, input1=a)])
def test_several_inputs_are_positional_or_keyword_arguments(pack):
    a, b, y = torch.randn(8, 2).double(), torch.randn(8, 5).double(), torch.arange(8) % 3
    model = nn.Bilinear(2, 5, 3).double()
    expected = copy.deepcopy(model)
    trainer = trainer_for(model, replicas=2, norm_group=2)
    trainer.run([(pack(a[:4], b[:4]), y[:4]), (pack(a[4:], b[4:]), y[4:])])
    F.cross_entropy(expected(a, b), y).backward()
    sgd(expected).step()
    torch.testing.assert_close(trainer.predict(pack(a, b)), expected(a, b).detach())


def test_the_parameters_of_a_loss_module_train():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

        def forward(self, output, target):
            return F.cross_entropy(output / self.temperature, target)

    (x, y), model, loss = micro_batches([4])[0], small_cnn(), Tempered()
    (slope,) = torch.autograd.grad(loss(small_cnn()(x), y), loss.temperature)
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], 0.1)
    Trainer(model, loss, optimizer, Plan(4, precision="64.64")).run([(x, y)])
    assert loss.temperature.item() == pytest.approx(2 - 0.1 * slope.item(), abs=1e-12)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replicas": 8, "norm_group": 3}, DimensionError, "norm_group=3 does not divide replicas=8; use 1, 2, 4 or 8"),
        ({"accumulation": 0}, DimensionError, "accumulation=0"),
        ({"replicas": 2.0}, DimensionError, "replicas=2.0"),
        ({"replicas": True}, DimensionError, "replicas=True"),
        ({"precision": "32.16"}, ValueError, "precision='32.16' is not supported"),
        ({"compile": True}, ValueError, "compile=True"),
    ],
)
def test_an_impossible_plan_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Plan(4, **options)


def test_misuse_raises_an_error_that_names_the_cause():
    model, plan = small_cnn(), Plan(4, precision="64.64")
    with pytest.raises(DimensionError, match="5 samples, but micro_batch=4"):
        trainer_for(model).run(micro_batches([5]))
    with pytest.raises(ValueError, match=r"\(inputs, target\) pair or a dict; found Tensor"):
        trainer_for(model).run([torch.zeros(2, 2, 4, 4)])
    with pytest.raises(ValueError, match=r"is float64; use precision='64\.64'"):
        trainer_for(model, precision="32.32")
    with pytest.raises(ValueError, match="not a parameter of the model"):
        Trainer(model, F.cross_entropy, sgd(small_cnn()), plan).run(micro_batches([4]))
    with pytest.raises(DimensionError, match="samples along their first axis"):
        trainer_for(nn.Sequential(nn.Linear(2, 3), nn.Flatten(0))).predict(torch.zeros(8, 2))
    with pytest.raises(DimensionError, match="no data to evaluate"):
        trainer_for(model).evaluate([])
    with pytest.raises(TypeError, match=r"2 items of a batch's inputs .* leave any target out"):
        trainer_for(model).predict(micro_batches([4]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss_fn": nn.CrossEntropyLoss}, "loss_fn must be a function .* but is the class CrossEntropyLoss"),
        ({"optimizer": torch.optim.SGD}, "optimizer must be a torch optimizer .* but is the class SGD"),
        ({"plan": 8}, "plan must be a treadle.Plan, but is of type int"),
        ({"metrics": ["accuracy"]}, "metrics must be a dict"),
        ({"metrics": {"top": "accuracy"}}, "the metric 'top' must be a function"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named_in_the_error(mistake, message):
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=message):
        Trainer(model, **{"loss_fn": F.cross_entropy, "optimizer": sgd(model), "plan": Plan(4)} | mistake)


def test_a_run_on_an_exhausted_iterator_warns(warned):
    model, batches = small_cnn(), iter(micro_batches([4]))
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64"))
    trainer.run(batches)
    assert warned() == []
    trainer.run(batches)
    assert "used up" in warned()[0]


class NeedsContiguous(nn.Module):
    """Like a custom kernel. It fails on a batch of zeros for another reason."""

    def __init__(self):
        super().__init__()
        self.conv, self.head, self.layouts = nn.Conv2d(2, 3, 3), nn.Linear(3, 3), []

    def forward(self, x):
        y = self.conv(x)
        self.layouts.append(not y.is_contiguous(memory_format=torch.channels_last))
        if not x.any():
            raise ValueError("a blank batch")
        if self.strict and not y.is_contiguous():
            raise RuntimeError("the input must be contiguous")
        return self.head(y.mean((2, 3)))


@pytest.mark.parametrize("stages", [None, 2])
def test_a_model_that_fails_in_channels_last_trains_without_it(stages):
    class Strict(NeedsContiguous):
        strict = True

    model = nn.Sequential(Strict(), nn.Tanh()).double()
    batches, expected = micro_batches([4] * 2, (2, 5, 5)), copy.deepcopy(model)
    Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", stages=stages)).run(batches)
    plain_loop(expected, sgd(expected), batches)
    assert_match(model, expected)


@pytest.mark.parametrize("splits", [[], ["2"]])
def test_the_retry_without_channels_last_starts_from_unchanged_inputs(splits):
    class View(nn.Module):
        def forward(self, x):
            return x.flatten(1) if self.training else x.view(len(x), -1)

    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Conv2d(2, 3, 3), View()).double()
    [(x, y)] = micro_batches([4], (2, 5, 5))
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", splits=splits))
    trainer.run([(x, y)])
    torch.testing.assert_close(trainer.predict(x), model(x.clone()))


def test_an_error_with_another_cause_is_raised_and_leaves_channels_last_on():
    model, [(x, y)] = NeedsContiguous().double(), micro_batches([4], (2, 5, 5))
    model.strict = False
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64"))
    with pytest.raises(ValueError, match="a blank batch"):
        trainer.run([(x * 0, y)])
    trainer.run([(x, y)])
    assert model.layouts[-1] is False


def test_a_models_own_error_is_raised_even_if_it_does_not_recur():
    def flaky(module, inputs):
        if remaining:
            raise remaining.pop()

    model, remaining = NeedsContiguous().double(), [RuntimeError("the sensor is offline")]
    model.strict = False
    model.head.register_forward_pre_hook(flaky)
    batches = micro_batches([4], (2, 5, 5))
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64"))
    with pytest.raises(RuntimeError, match="the sensor is offline"):
        trainer.run(batches)
    assert trainer.updates == 0
    trainer.run(batches)
    assert (trainer.updates, model.layouts[-1]) == (1, False)
