"""Modes, gradient hooks and random numbers behave as in a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.plain_code import BATCHES, joined, mlp, plain, plan
from tests.oracle import assert_match, micro_batches, sgd
from treadle import Trainer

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


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_backward_hook_sees_the_true_gradient_in_a_short_update(accumulation):
    model, expected, batches = mlp(), mlp(), micro_batches([4, 4, 4, 1], shape=(5,))
    for each in (model, expected):
        each[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0].clamp(-0.01, 0.01),))
    Trainer(model, F.cross_entropy, sgd(model), plan(accumulation=accumulation)).run(batches)
    plain(expected, joined(batches, accumulation), sgd(expected))
    assert_match(model, expected)
