"""Convolutions run in channels_last, and the model's code must not notice."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.oracle import assert_match, micro_batches, plain_loop, sgd
from treadle import Plan, Trainer

BATCHES = micro_batches([4] * 2, (2, 4, 4))


class Convolving(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.head, self.flatten = nn.Conv2d(2, 3, 3), nn.Linear(12, 3), flatten
        self.calls, self.kept_layout = 0, None
        self.double()

    def forward(self, x):
        self.calls += 1
        x = self.conv(x.mul_(0.5))
        self.kept_layout = not x.transpose(1, 3).transpose(1, 2).is_contiguous()
        return self.head(self.flatten(x) * self.calls)


def changing_the_view(x):
    x.view(len(x), -1)[:, :5].mul_(2)
    return x.sin().view(len(x), -1)


def changing_the_base(x):
    flat = x.view(len(x), -1)
    x[:, 1] = 0
    return flat


def asserting(x):
    assert x.is_contiguous()
    return x.flatten(1)


@torch.library.custom_op("tests::needs_contiguous", mutates_args=())
def needs_contiguous(x: torch.Tensor) -> torch.Tensor:
    return x.view(len(x), -1).clone()


def compare(flatten):
    model, expected, calls = Convolving(flatten), Convolving(flatten), iter(range(99))
    model.register_forward_pre_hook(lambda _, inputs: (next(calls), inputs)[1])  # No snapshot can rewind this.
    Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64"), device="cpu").run(copy.deepcopy(BATCHES))
    plain_loop(expected, sgd(expected), copy.deepcopy(BATCHES))
    assert_match(model, expected)
    assert model.calls == len(BATCHES)
    return model, next(calls)


@pytest.mark.parametrize(
    "flatten",
    [
        lambda x: x.view(len(x), -1),
        lambda x: x.flatten(2).view_as(torch.empty(4, 12)),
        lambda x: x.as_strided((4, 12), (12, 1)),
        lambda x: needs_contiguous(x.detach()) * x.mean(),
        changing_the_view,
        changing_the_base,
        asserting,
    ],
)
def test_code_that_assumes_the_usual_layout_runs_once_and_keeps_channels_last(flatten):
    model, calls = compare(flatten)
    assert (calls, model.kept_layout) == (len(BATCHES), False)


def like_a_native_kernel(x):
    with torch._C.DisableTorchFunction():
        return x.view(4, -1).sin()


@pytest.mark.parametrize(
    "flatten", [like_a_native_kernel, lambda x: checkpoint(lambda x: x.view(4, -1).sin(), x, use_reentrant=False)]
)
def test_code_out_of_a_modes_reach_runs_again_without_channels_last_from_the_same_python_state(flatten):
    assert compare(flatten)[0].kept_layout


def test_a_loss_can_view_the_output():
    def loss(output, target):
        return F.cross_entropy(output.view(len(output), -1), target)

    model = nn.Conv2d(2, 3, 3).double()
    expected = nn.Sequential(copy.deepcopy(model), nn.Flatten())
    Trainer(model, loss, sgd(model), Plan(4, precision="64.64")).run(BATCHES)
    plain_loop(expected, sgd(expected), BATCHES)
    assert_match(model, expected[0])


def test_a_model_that_views_its_features_compiles():
    class Viewing(Convolving):
        def forward(self, x):
            return self.head(self.conv(x).view(len(x), -1))

    model, expected = Viewing(None), Viewing(None)
    trainer = Trainer(model, F.cross_entropy, sgd(model), Plan(4, precision="64.64", compile="on"))
    trainer.run(BATCHES)
    plain_loop(expected, sgd(expected), BATCHES)
    assert trainer.compiled
    assert_match(model, expected)
