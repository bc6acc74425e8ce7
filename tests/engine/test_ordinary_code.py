"""What people write around a plain loop gives the plain loop's result."""

import collections
import copy
import dataclasses
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
from tests.oracle import assert_match, chunks, micro_batches, sgd
from treadle import Plan, Trainer

BATCHES = micro_batches([4] * 6, shape=(5,))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def plan(**options):
    return Plan(4, precision="64.64", **options)


def joined(batches, count):
    return [tuple(map(torch.cat, zip(*update, strict=True))) for update in chunks(batches, count)]


def plain(model, batches, *optimizers, loss_fn=F.cross_entropy, after=lambda: None):
    for x, y in batches:
        model.zero_grad()
        loss_fn(model(*x) if isinstance(x, tuple) else model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
        after()


# Modes


def test_training_leaves_a_teacher_in_the_loss_in_eval_mode():
    class Distillation(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), mlp()).double().requires_grad_(False).eval()

        def forward(self, output, x):
            return F.mse_loss(output, self.teacher(x))

    model, expected, batches = mlp().eval(), mlp(), [(x, x) for x, _ in BATCHES]
    trainer = Trainer(model, Distillation(), sgd(model), plan())
    trainer.evaluate(batches)
    trainer.run(batches)
    plain(expected, batches, sgd(expected), loss_fn=Distillation())
    assert_match(model, expected)
    assert not model.training


def test_evaluation_switches_modes_once_and_back_through_train():
    class Switching(nn.Identity):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    calls, model = [], nn.Sequential(mlp(), Switching(), nn.Dropout().eval())
    Trainer(model, F.cross_entropy, None, plan()).evaluate(BATCHES)
    assert calls == [False, True]
    assert [layer.training for layer in model] == [True, True, False]


# Gradients


@pytest.mark.parametrize("options", [{}, {"accumulation": 3, "loss_scale": 64}], ids=str)
def test_gradient_hooks_run_once_on_the_whole_batchs_gradient(options):
    def hooked():
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        model[0].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad.sign()))
        own = torch.optim.Adam([model[2].bias], 0.1)  # Steps inside the backward pass, and is unknown to the trainer.
        model[2].bias.register_post_accumulate_grad_hook(lambda _: own.step() or own.zero_grad())
        return model, torch.optim.SGD(list(model.parameters())[:3], 0.1)

    (model, optimizer), (expected, its_optimizer) = hooked(), hooked()
    Trainer(model, F.cross_entropy, optimizer, plan(**options)).run(BATCHES)
    plain(expected, joined(BATCHES, options.get("accumulation", 1)), its_optimizer)
    assert_match(model, expected)


@pytest.mark.parametrize("options", [{"compile": "on"}, {"accumulation": 4}], ids=str)
def test_a_callback_reads_the_clipped_gradients_and_their_norm_before_clipping(options):
    def callback(_):
        seen.append((model[0].weight.grad.clone(), torch.tensor(trainer.grad_norm, dtype=torch.float64)))

    model, expected, seen, wanted = mlp(), mlp(), [], []
    settings = plan(updates_per_execution=1, **options)
    trainer = Trainer(model, F.cross_entropy, sgd(model), settings, clip_norm=0.1, callback=callback)
    trainer.run(BATCHES)
    optimizer = sgd(expected)

    def clip_and_step():
        norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        wanted.append((expected[0].weight.grad.clone(), norm))
        optimizer.step()

    plain(expected, joined(BATCHES, settings.accumulation), after=clip_and_step)
    torch.testing.assert_close(seen, wanted, atol=1e-9, rtol=0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.blocks = mlp(), nn.ModuleList(nn.Sequential(nn.Dropout(), nn.Linear(3, 3)) for _ in "ab")
        self.reentrant = reentrant
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.dropout(x, 0.2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_repeats_dropout_and_leaves_the_global_generator_alone(reentrant):
    models, original = [Checkpointed(reentrant), Checkpointed(None)], torch.get_rng_state
    state = torch.get_rng_state()
    for model in models:
        Trainer(model, F.cross_entropy, sgd(model), plan(accumulation=2, seed=3)).run(BATCHES)
    assert_match(*models)
    assert torch.get_rng_state is original
    assert torch.equal(torch.get_rng_state(), state)


def test_noise_from_a_fixed_seed_is_torchs_own():
    def loss_fn(output, y):
        with torch.random.fork_rng([]):
            torch.manual_seed(7)
            return F.cross_entropy(output + torch.randn_like(output), y)

    model, expected = mlp(), mlp()
    Trainer(model, loss_fn, sgd(model), plan()).run(BATCHES)
    plain(expected, BATCHES, sgd(expected), loss_fn=loss_fn)
    assert_match(model, expected)


def test_predictions_draw_afresh_and_repeat_for_a_seed():
    class AlwaysDropout(nn.Module):
        def forward(self, x):
            return F.dropout(x, training=True)

    trainers = [Trainer(AlwaysDropout(), None, None, plan(seed=1)) for _ in "ab"]
    first, second = ([trainer.predict(torch.ones(8, 9)) for _ in "ab"] for trainer in trainers)
    assert not torch.equal(*first)
    torch.testing.assert_close(first, second)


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


# Optimizers and schedulers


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


def test_a_first_prediction_chooses_the_splits_without_a_target():
    model, x = mlp(), BATCHES[0][0]
    torch.testing.assert_close(Trainer(model, F.cross_entropy, None, plan(stages=2)).predict(x), model(x))


def test_an_overridden_train_freezes_its_batch_norm_as_in_a_plain_loop():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    model, expected = (Frozen(nn.BatchNorm1d(5).double(), nn.Dropout().eval(), mlp()) for _ in "ab")
    Trainer(model, F.cross_entropy, sgd(model), plan()).run(BATCHES)
    expected.train()[1].eval()
    plain(expected, BATCHES, sgd(expected))
    assert_match(model, expected)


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


@pytest.mark.parametrize(("mode", "monitor"), [("max", None), ("min", "validation_accuracy")])
def test_fit_steps_a_plateau_scheduler_on_a_score_of_its_own_direction(mode, monitor):
    optimizer = sgd(model := mlp())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode)
    metrics = {"accuracy": lambda output, y: output.argmax(1) == y}
    trainer = Trainer(model, F.cross_entropy, optimizer, plan(), scheduler=scheduler, metrics=metrics)
    history = trainer.fit(BATCHES, validation=BATCHES, monitor=monitor)
    assert [scheduler.best] == history["validation_accuracy" if mode == "max" else "validation_loss"]


def test_fit_averages_the_training_loss_by_samples():
    model, batches = mlp(), micro_batches([4, 2, 4, 1], shape=(5,))
    trainer = Trainer(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0), plan(replicas=3))
    assert trainer.fit(batches)["loss"] == pytest.approx([trainer.evaluate(batches)["loss"]])


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_backward_hook_sees_the_true_gradient_in_a_short_update(accumulation):
    model, expected, batches = mlp(), mlp(), micro_batches([4, 4, 4, 1], shape=(5,))
    for each in (model, expected):
        each[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0].clamp(-0.01, 0.01),))
    Trainer(model, F.cross_entropy, sgd(model), plan(accumulation=accumulation)).run(batches)
    plain(expected, joined(batches, accumulation), sgd(expected))
    assert_match(model, expected)
