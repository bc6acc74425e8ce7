"""A loss that divides by a count of its own gives the whole batch's update and score, however the batch is cut."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
from tests.oracle import assert_match, chunks, sgd
from treadle import Plan, Trainer

CLASS_WEIGHTS = torch.tensor([0.3, 7.0, 1.0, 0.0], dtype=torch.float64)


def sequences(samples=22):
    """Padded to different lengths, and the third and fourth are all padding."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(samples, 5, 3, generator=generator, dtype=torch.float64)
    y = torch.randint(4, (samples, 5), generator=generator)
    y[torch.arange(5) >= torch.randint(1, 6, (samples, 1), generator=generator)] = -100
    y[2:4] = -100
    return x, y


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def cut(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def plain(model, loss_fn, batches):
    optimizer, losses = sgd(model), []
    for x, y in batches:
        optimizer.zero_grad()
        losses.append(loss_fn(model(x), y))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def tokens(output, y, **options):
    return F.cross_entropy(output.flatten(0, 1), y.view(y.shape[0] * y.shape[1]), **options)


def by_hand(output, y):
    kept = y >= 0
    return treadle.batch_mean(((output[..., 0] - y) ** 2 * kept).sum(), kept.sum())


def in_place(output, y):
    y = y.clone()
    y[y == 1] = -100
    loss = output.square().mean()
    loss += 0.3 * tokens(output, y)
    return loss


def skips_empty_batches(output, y):
    return output.square().mean() + (tokens(output, y) if (y >= 0).any() else 0)


def two_branches(output, y):
    if (y < 0).sum() > 4:
        return tokens(output, y)
    return tokens(output, y, ignore_index=-100)


FLOOR = 1.1
"""Some micro-batches' losses are above it, and some below."""
LOSSES = {
    "ignore_index": tokens,
    "class weights": lambda output, y: tokens(output, y, weight=CLASS_WEIGHTS),
    "label smoothing": lambda output, y: tokens(output, y, weight=CLASS_WEIGHTS, label_smoothing=0.2),
    "nll_loss": lambda output, y: F.nll_loss(output.log_softmax(-1).transpose(1, 2), y),
    "two counts and a penalty": lambda o, y: tokens(o, y) - tokens(o, y.abs() % 4, weight=CLASS_WEIGHTS) / 3 + o.mean(),
    "a boolean mask": lambda o, y: F.binary_cross_entropy_with_logits(o[y >= 0][:, 0], y[y >= 0].double() / 3),
    "a loop over time": lambda o, y: sum(F.cross_entropy(o[:, t], y[:, t].abs() % 4, CLASS_WEIGHTS) for t in range(2)),
    "a loop over samples": lambda output, y: torch.stack(
        [F.cross_entropy(o, t.abs() % 3, CLASS_WEIGHTS) for o, t in zip(output, y, strict=True)]
    ).mean(),
    "labels from the model": lambda o, y: tokens(o, o.argmax(-1).masked_fill(o.amax(-1) < 0.4, -100)),
    "by hand": by_hand,
    "by hand, guarded": lambda o, y: treadle.batch_mean((o[..., 0] * (y >= 0)).sum(), (y >= 0).sum().clamp(min=1)),
    "two on a line": lambda o, y: tokens(o, y) + tokens(o, o.argmax(-1).masked_fill(o.amax(-1) < 0.4, -100)),
    "in place": in_place,
    "a skipped term": skips_empty_batches,
    "two branches": two_branches,
    "a sum over a count": lambda o, y: tokens(o, y, reduction="sum") / (y >= 0).sum().clamp(min=1),
    "a masked sum": lambda o, y: -(o[..., 0] * (y >= 0)).sum() * 2 / (y >= 0).double().sum(),
    "weighted by its count": lambda o, y: tokens(o, y).nan_to_num() * (y >= 0).sum() / len(y),
    "a root": lambda o, y: F.mse_loss(o[y >= 0], torch.ones_like(o)[y >= 0]).sqrt() + o.mean(),
    "a floor": lambda o, y: tokens(o, y).clamp(min=FLOOR),
    "the larger of two": lambda o, y: torch.maximum(tokens(o, y), tokens(-o, y)),
    "a choice": lambda o, y: torch.where((mean := tokens(o, y)) > FLOOR, mean, mean / 4),
    "focal": lambda o, y: (1 - (-(mean := tokens(o, y))).exp()) ** 2 * mean,
    "samples by chunk": lambda o, y: torch.stack(
        [tokens(a, b.abs() % 3, weight=CLASS_WEIGHTS) for a, b in zip(o.chunk(len(o)), y.chunk(len(y)), strict=True)]
    ).mean(),
    "samples with targets made here": lambda o, y: torch.stack(
        [
            F.l1_loss(o[i, :n], torch.ones(n, 4).double())
            for i, n in enumerate(((y >= 0).sum(1) + 1).clamp(max=5).tolist())
        ]
    ).mean(),
    "vmap": lambda o, y: torch.vmap(F.cross_entropy)(o, y.abs() % 4).mean(),
}


@pytest.mark.parametrize("loss_fn", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize(
    "options", [{"accumulation": 4}, {"accumulation": 2, "replicas": 2}, {"replicas": 4, "norm_group": 2}], ids=str
)
def test_the_update_and_its_loss_are_those_of_the_whole_batch(loss_fn, options):
    (x, y), model, expected = sequences(), tagger(), tagger()
    out = Trainer(model, loss_fn, sgd(model), Plan(2, precision="64.64", **options)).run(cut(x, y, 2))
    losses = plain(expected, loss_fn, cut(x, y, 8))
    assert_match(model, expected)
    assert [part.nanmean().item() for part in out["loss"].flatten().split(4)] == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize("loss_fn", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_score_is_that_of_all_the_data_as_one_batch(loss_fn, size):
    (x, y), model = sequences(), tagger()
    trainer = Trainer(model, loss_fn, None, Plan(2, precision="64.64"), metrics={"again": loss_fn})
    with torch.inference_mode(size == 5):
        scores = trainer.evaluate(cut(x, y, size))
    whole = loss_fn(model(x), y).item()
    assert scores == pytest.approx({"loss": whole, "again": whole, "samples": 22}, abs=1e-9)


class OwnLoss(nn.Module):
    """Predicts the next token, and computes its loss, as a Hugging Face model does."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.body, self.calls, self.reentrant = tagger(), 0, reentrant

    def forward(self, x, labels):
        self.calls += 1
        logits, shifted = self.body(x), F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous()
        if self.reentrant is None:
            return {"loss": tokens(logits, shifted), "logits": logits}
        return {"loss": checkpoint(tokens, logits, shifted, use_reentrant=self.reentrant)}


@pytest.mark.parametrize(
    ("options", "reentrant", "calls"),
    [({"accumulation": 4}, None, 11), ({"accumulation": 4}, False, 11), ({"replicas": 4, "norm_group": 2}, None, 6)],
)
def test_a_models_own_loss_on_batches_of_varying_length_costs_no_further_pass(options, reentrant, calls):
    (x, y), model, expected = sequences(), OwnLoss(reentrant), OwnLoss()
    lengths = [int((part >= 0).sum(1).max().clamp(min=2)) if "accumulation" in options else 5 for part in y.split(2)]
    batches = [{"x": a[:, :n], "labels": b[:, :n]} for (a, b), n in zip(cut(x, y, 2), lengths, strict=True)]
    Trainer(model, None, sgd(model), Plan(2, precision="64.64", **options)).run(batches)
    optimizer = sgd(expected)
    for batch in cut(x, y, 8):
        optimizer.zero_grad()
        expected(*batch)["loss"].backward()
        optimizer.step()
    assert_match(model, expected)
    assert model.calls == calls


def test_a_loss_in_a_reentrant_checkpoint_is_refused_before_any_change():
    model = OwnLoss(reentrant=True)
    trainer = Trainer(model, None, sgd(model), Plan(2, accumulation=4, precision="64.64"))
    with pytest.raises(treadle.UnsupportedError, match="use_reentrant=False"):
        trainer.run([{"x": x, "labels": y} for x, y in cut(*sequences(), 2)])
    assert_match(model, OwnLoss(), 0)


def test_an_update_that_runs_twice_sees_unchanged_data_and_moves_batch_norm_once():
    class Doubling(nn.Module):
        def forward(self, x):
            return x.mul_(2)

    model = nn.Sequential(Doubling(), nn.BatchNorm1d(5).double(), tagger())
    (x, y), expected, loss_fn = sequences(4), copy.deepcopy(model), LOSSES["labels from the model"]
    Trainer(model, loss_fn, sgd(model), Plan(2, accumulation=2, precision="64.64")).run(cut(x, y, 2))
    optimizer = sgd(expected)
    loss_fn(torch.cat([expected(part.clone()) for part in x.split(2)]), y).backward()
    optimizer.step()
    assert_match(model, expected)


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_run_with_class_weights_resumes_to_the_bit(compile, tmp_path):
    def start():
        model, plan = tagger(), Plan(2, accumulation=2, precision="64.64", compile=compile)
        return model, Trainer(model, nn.CrossEntropyLoss(CLASS_WEIGHTS), sgd(model), plan)

    x, y = sequences(20)
    x, y = x[:, 0], y[:, 0]
    (model, trainer), (resumed, again), (first, rest) = start(), start(), chunks(cut(x, y, 2), 6)
    trainer.run(first)
    trainer.save(tmp_path)
    trainer.run(rest)
    again.load(tmp_path)
    again.run(rest)
    assert_match(resumed, model, 0)
    assert trainer.compiled == (compile == "on")
    plain(expected := tagger(), nn.CrossEntropyLoss(CLASS_WEIGHTS), cut(x, y, 4))
    assert_match(model, expected)


def test_a_loop_over_time_that_takes_its_own_average_is_averaged_by_samples():
    def loss_fn(output, y):
        return sum(F.cross_entropy(output[:, t], y[:, t]) for t in range(y.shape[1])) / y.shape[1]

    (x, y), model = sequences(4), tagger()
    batches = [(x[:2, :2], y[:2, :2].abs() % 4), (x[2:], y[2:].abs() % 4)]
    expected = sum(loss_fn(model(x), y).item() for x, y in batches) / 2
    trainer = Trainer(model, loss_fn, sgd(model), Plan(2, accumulation=2, precision="64.64"))
    assert [trainer.evaluate(batches)["loss"], trainer.run(batches)["loss"].mean()] == pytest.approx([expected] * 2)


def test_a_perplexity_and_a_python_float_are_those_of_all_the_data():
    metrics = {
        "perplexity": lambda o, y: tokens(o, y).exp(),
        "float": lambda o, y: tokens(o, y).item(),
        "again": lambda o, y: tokens(-o, y).item(),
    }
    (x, y), model = sequences(), tagger()
    scores = Trainer(model, tokens, None, Plan(2, precision="64.64"), metrics=metrics).evaluate(cut(x, y, 2))
    assert [scores[name] for name in metrics] == pytest.approx(
        [float(f(model(x).detach(), y)) for f in metrics.values()]
    )


@pytest.mark.parametrize("name", ["ignore_index", "labels from the model", "a root"])
def test_python_side_effects_happen_once_even_if_an_update_runs_again(name):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.calls, self.random = tagger(), 0, random.Random(0)

        def forward(self, x):
            self.calls += 1
            return self.body(x) * self.random.uniform(1, 2) / self.calls**0.1

    (x, y), model, expected = sequences(12), Noisy(), Noisy()
    y[:4] = 1  # The first update's counts are equal.
    Trainer(model, LOSSES[name], sgd(model), Plan(2, replicas=2, norm_group=2, precision="64.64")).run(cut(x, y, 2))
    plain(expected, LOSSES[name], cut(x, y, 4))
    assert_match(model, expected)


def test_a_summed_loss_needs_a_plan_that_sums():
    (x, y), model, expected, loss_fn = sequences(8), tagger(), tagger(), nn.CrossEntropyLoss(reduction="sum")
    with pytest.raises(treadle.InputError, match=r"Plan\(reduction='sum'\)"):
        Trainer(model, loss_fn, sgd(model), Plan(2, accumulation=4, precision="64.64"))
    trainer = Trainer(model, lambda o, y: loss_fn(o, y), sgd(model), Plan(2, accumulation=4, precision="64.64"))
    with pytest.raises(treadle.InputError, match=r"Plan\(reduction='sum'\)"):
        trainer.run(cut(x[:, 0], y[:, 0], 2))
    plan = Plan(2, accumulation=4, precision="64.64", reduction="sum")
    Trainer(model, loss_fn, sgd(model), plan).run(cut(x[:, 0], y[:, 0], 2))
    plain(expected, loss_fn, [(x[:, 0], y[:, 0])])
    assert_match(model, expected)
