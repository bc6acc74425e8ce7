"""Torch modules cut at their submodules."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_match, micro_batches, plain_loop, sgd
from treadle import DimensionError, Plan, Trainer

ORDER = ["blocks.0", "blocks.0.1", "blocks.1", "head"]
BATCHES = micro_batches([4] * 8, shape=(5,))


class Skipping(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.stem = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ELU(inplace=True), nn.BatchNorm1d(5), nn.Dropout(dropout), nn.Linear(5, 5)) for _ in "ab"
        )
        self.head = nn.Linear(5, 3)
        self.double()

    def forward(self, inputs):
        x = self.stem(inputs)
        for block in self.blocks:
            x = block(x)
        return self.head(x + inputs)


def trained(model, **plan):
    plan = Plan(4, **{"replicas": 2, "accumulation": 2, "precision": "64.64", "compile": "off"} | plan)
    trainer = Trainer(model, F.cross_entropy, sgd(model), plan)
    trainer.run(BATCHES)
    assert trainer.compiled == (plan.compile == "on")
    return model


@settings(max_examples=12)
@given(st.sets(st.sampled_from(ORDER), min_size=1), st.booleans())
def test_a_split_module_matches_a_plain_loop(splits, recompute):
    expected = Skipping()
    plain_loop(expected, sgd(expected), BATCHES, replicas=2, accumulation=2)
    assert_match(trained(Skipping(), splits=sorted(splits, key=ORDER.index), recompute=recompute), expected)


@pytest.mark.parametrize("compile", ["off", "on"])
def test_recomputation_repeats_the_dropout_masks(compile):
    model = trained(Skipping(0.4), splits=["blocks.1", "head"], recompute=True, compile=compile)
    assert_match(model, trained(Skipping(0.4)))


@pytest.mark.parametrize(("recompute", "alive"), [(False, True), (True, False)])
def test_recomputation_frees_a_stages_activations(recompute, alive):
    model, made, found = Skipping(), [], set()
    model.blocks[0][1].register_forward_hook(lambda _, inputs, output: made.append(weakref.ref(output)))
    model.head.register_forward_hook(lambda *_: found.add(made[-1]() is not None))
    trained(model, splits=["head"], recompute=recompute)
    assert found == {alive}


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ({"splits": ["head", "blocks.1"]}, ValueError, "'blocks.1' is not after 'head'"),
        ({"splits": ["haed"]}, ValueError, "not a submodule; did you mean head"),
        ({"splits": "head"}, ValueError, "use a list of names"),
        ({"splits": ["head"], "device_mapping": [0]}, DimensionError, "1 entries for 2 stages"),
        ({"recompute": True}, ValueError, "needs splits"),
    ],
)
def test_a_bad_pipeline_is_named(plan, error, message):
    with pytest.raises(error, match=message):
        trained(Skipping(), **plan)


def test_a_forward_that_cannot_be_traced_is_named():
    class Branching(Skipping):
        def forward(self, inputs):
            return super().forward(inputs if inputs.sum() > 0 else -inputs)

    with pytest.raises(ValueError, match="cannot be split at head"):
        trained(Branching(), splits=["head"])
