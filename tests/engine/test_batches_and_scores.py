"""The forms that batches, outputs, losses and metrics may take."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from tests.engine.plain_code import BATCHES, joined, mlp, plain, plan
from tests.oracle import assert_match, chunks, micro_batches, sgd
from treadle import Trainer

# Batches and outputs


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, sets):
        return torch.stack([self.body(points).mean(0) for points in sets])


@pytest.mark.parametrize("options", [{"accumulation": 3}, {"replicas": 3, "norm_group": 3}], ids=str)
def test_a_list_with_an_item_for_each_sample(options):
    sets = [torch.randn(n, 5, dtype=torch.float64) for n in (1, 2, 3, 9, 2, 2, 2, 2, 4, 4)]
    y, model, expected = torch.randint(3, (10,)), Pooled(), Pooled()
    batches = [((part,), labels) for part, labels in zip(chunks(sets, 4), y.split(4), strict=True)]
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan(**options))
    trainer.run(batches)
    plain(expected, [((sets,), y)], sgd(expected))
    assert_match(model, expected)
    assert trainer.evaluate(batches)["samples"] == 10
    torch.testing.assert_close(trainer.predict((sets,)), expected(sets))


def test_bags_of_words_are_counted_by_their_targets():
    model = nn.EmbeddingBag(7, 3).double()
    words, y, expected = torch.randint(7, (12,)), torch.randint(3, (6,)), copy.deepcopy(model)
    batches = [((words[:9], torch.tensor([0, 1, 5, 6])), y[:4]), ((words[9:], torch.tensor([0, 2])), y[4:])]
    each = lambda output, y: F.cross_entropy(output, y, reduction="none")  # noqa: E731
    Trainer(model, each, sgd(model), plan(accumulation=2)).run(batches)
    plain(expected, [((words, torch.tensor([0, 1, 5, 6, 9, 11])), y)], sgd(expected))
    assert_match(model, expected)
    with pytest.raises(treadle.DimensionError, match="norm_group=1"):
        Trainer(model, each, sgd(model), plan(replicas=2, norm_group=2)).run(batches)


@pytest.mark.parametrize("target_has_time", [False, True])
def test_sequences_with_time_first(target_has_time):
    def loss_fn(output, y):
        return (output[..., 0] - y).square().mean()

    model, expected, x = mlp(), mlp(), torch.randn(7, 6, 5, dtype=torch.float64)
    y = x.sum(2) if target_has_time else x.sum((0, 2))
    batches = list(zip(x.split(4, 1), y.split(4, -1), strict=True))
    trainer = Trainer(model, loss_fn, sgd(model), plan(accumulation=2))
    trainer.run(batches)
    plain(expected, [(x, y)], sgd(expected), loss_fn=loss_fn)
    assert_match(model, expected)
    assert trainer.evaluate(batches) == pytest.approx({"loss": loss_fn(model(x), y).item(), "samples": 6})


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    logits: torch.Tensor


class Attributes(collections.OrderedDict):
    logits = property(lambda self: self["logits"])


@pytest.mark.parametrize("kind", [Record, Attributes, types.SimpleNamespace])
def test_inputs_and_outputs_keep_their_class(kind):
    class Boxed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, box):
            return kind(logits=self.body(box.logits))

    model, expected, x = Boxed(), mlp(), BATCHES[0][0].repeat(3, 1)
    trainer = Trainer(model, lambda out, y: F.cross_entropy(out.logits, y), sgd(model), plan(replicas=2, norm_group=2))
    assert trainer.run([((kind(logits=x),), y) for x, y in BATCHES], outfeed=["output"])["output"].shape == (3, 2, 4, 3)
    plain(expected, joined(BATCHES, 2), sgd(expected))
    predicted = trainer.predict((kind(logits=x),))
    assert type(predicted) is kind
    torch.testing.assert_close(predicted.logits, expected(x))


def test_predictions_of_varying_length_are_padded_with_nan():
    model, batches = mlp(), [torch.randn(2, length, 5, dtype=torch.float64) for length in (3, 1)]
    predicted = Trainer(model, None, None, plan()).predict(batches)
    torch.testing.assert_close([predicted[:2], predicted[2:, :1]], [model(x) for x in batches])
    assert predicted[2:, 1:].isnan().all()


# Losses and metrics


@pytest.mark.parametrize("has_total", [False, True])
def test_a_loss_that_returns_a_dict_reports_each_part(has_total):
    def parts(output, y):
        values = {"class_loss": F.cross_entropy(output, y), "size_loss": output.square().mean()}
        return values | {"loss": sum(values.values())} if has_total else values

    model, expected = mlp(), mlp()
    trainer = Trainer(model, parts, sgd(model), plan(replicas=2, updates_per_execution=2))
    out = trainer.run(BATCHES)
    plain(expected, joined(BATCHES, 2), sgd(expected), loss_fn=lambda o, y: F.cross_entropy(o, y) + o.square().mean())
    assert_match(model, expected)
    torch.testing.assert_close(out["class_loss"] + out["size_loss"], out["loss"])
    [(x, _)] = joined(BATCHES, 6)
    assert trainer.evaluate(BATCHES)["size_loss"] == pytest.approx(model(x).square().mean().item())


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda o, y: {"entropy": o.mean(), "accuracy": o.max()}, "under the key 'loss'"),
        (lambda o, y: {"loss": o.mean(), "samples": o.max()}, "'samples', which is taken"),
        (lambda o, y: o.mean().item(), "no gradient"),
        (None, "output has no loss"),
    ],
)
def test_a_loss_that_cannot_be_minimised_is_refused(loss_fn, message):
    model = mlp()
    with pytest.raises(treadle.InputError, match=message):
        Trainer(model, loss_fn, sgd(model), plan()).run(BATCHES)


class Median(nn.Module):
    """Has the methods of a metric from torchmetrics, and cannot be averaged over batches."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.seen = []

    def update(self, output, y):
        self.seen.append(output)

    def compute(self):
        return torch.cat(self.seen).median()

    def forward(self, output, y):
        self.update(output, y)
        return output.median()


def test_metrics_may_return_floats_or_keep_state():
    model, median, [(x, y)] = mlp(), Median(), joined(BATCHES, 6)
    metrics = {"accuracy": lambda output, y: (output.argmax(1) == y).double().mean().item(), "median": median}
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan(replicas=2), metrics=metrics)
    out = trainer.run(BATCHES, outfeed=["output"])
    torch.testing.assert_close(out["median"], out["output"].flatten(2).median(2).values)
    scores = trainer.evaluate(BATCHES)
    assert scores["median"] == pytest.approx(model(x).median().item())
    assert scores["accuracy"] == pytest.approx(metrics["accuracy"](model(x), y))
    assert median.compute() == out["output"].median()


def test_a_first_prediction_chooses_the_splits_without_a_target():
    model, x = mlp(), BATCHES[0][0]
    torch.testing.assert_close(Trainer(model, F.cross_entropy, None, plan(stages=2)).predict(x), model(x))


def test_a_returned_weight_is_not_cut_among_a_norm_groups_replicas():
    class Prototypes(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight

    def loss_fn(output, y):
        return F.cross_entropy(output[0], y) + output[1].square().sum()

    expected = copy.deepcopy(model := Prototypes(5, 8).double())
    Trainer(model, loss_fn, sgd(model), plan(replicas=2, norm_group=2)).run(BATCHES)
    plain(expected, joined(BATCHES, 2), sgd(expected), loss_fn=loss_fn)
    assert_match(model, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_rnns_outputs_and_states_are_joined_along_their_batch_axes(axis):
    model, x = (
        nn.LSTM(5, 3, 2, batch_first=not axis).double(),
        torch.randn(10, 4, 5, dtype=torch.float64).movedim(0, axis),
    )
    trainer = Trainer(model, lambda output, _: output[0].mean(), None, plan(), batch_axis=axis or None)
    torch.testing.assert_close([trainer.predict(x), trainer.predict(list(x.split(3, axis)))], [model(x)] * 2)
    scores = trainer.evaluate([(part, part) for part in x.split(7, axis)])
    assert scores == pytest.approx({"loss": model(x)[0].mean().item(), "samples": 10})


def test_fit_averages_the_training_loss_by_samples():
    model, batches = mlp(), micro_batches([4, 2, 4, 1], shape=(5,))
    trainer = Trainer(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0), plan(replicas=3))
    assert trainer.fit(batches)["loss"] == pytest.approx([trainer.evaluate(batches)["loss"]])
