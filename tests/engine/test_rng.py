import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import assert_match, micro_batches, sgd
from treadle import Plan, Trainer
from treadle.engine.core.rng import KeyedRNG, make_key

N = 100_000


def noisy_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 32), nn.Dropout(0.5), nn.Tanh(), nn.Linear(32, 3)).double()


def train(batches, **plan):
    model = noisy_model()
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, replicas=2, precision="64.64", **plan))
    return model, trainer.run(batches, outfeed=["1"])["1"] != 0, trainer


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: torch.rand(N), torch.distributions.Uniform(0, 1)),
        (lambda: torch.empty(N).uniform_(-2, 3), torch.distributions.Uniform(-2, 3)),
        (lambda: torch.randn_like(torch.empty(N)), torch.distributions.Normal(0, 1)),
        (lambda: torch.empty(N).normal_(1, 3), torch.distributions.Normal(1, 3)),
        (lambda: torch.empty(N).exponential_(2), torch.distributions.Exponential(2)),
    ],
)
def test_random_numbers_have_the_right_distribution_and_are_independent(draw, distribution):
    with KeyedRNG(make_key(0, 1)):
        first, second = draw(), draw()
    with KeyedRNG(make_key(0, 2)):
        other_key = draw()
    with KeyedRNG(make_key(0, 1)):
        assert torch.equal(draw(), first)

    # Kolmogorov-Smirnov, at the 0.1% level.
    assert (distribution.cdf(first.sort().values) - torch.arange(N) / N).abs().max() < 1.95 / N**0.5
    correlations = torch.corrcoef(torch.stack([first, second, other_key, first.roll(1), first.roll(256)]))
    assert correlations.triu(1).abs().max() < 4.5 / N**0.5


def test_dropout_keeps_the_stated_fraction_and_rescales():
    with KeyedRNG(make_key(0)):
        output = F.dropout(torch.ones(N), 0.2)
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean().item() == pytest.approx(1, abs=0.01)


def test_masks_differ_by_step_replica_and_seed_but_not_by_compiling():
    batches = micro_batches([4] * 6, shape=(5,))
    model, masks, _ = train(batches, seed=3, compile="off")
    compiled_model, compiled_masks, trainer = train(batches, seed=3, compile="on", updates_per_execution=1, prefetch=0)

    assert trainer.compiled
    assert torch.equal(masks, compiled_masks)
    assert_match(compiled_model, model)
    assert len(masks.flatten(0, 1).unique(dim=0)) == 6
    assert not torch.equal(masks, train(batches, seed=4)[1])


def test_training_leaves_the_global_generator_to_the_users_data():
    def stream():
        torch.manual_seed(5)
        for _ in range(20):
            yield torch.randn(4, 5, dtype=torch.float64), torch.randint(3, (4,))

    assert_match(train(stream(), seed=0)[0], train(list(stream()), seed=0)[0], tolerance=0)
