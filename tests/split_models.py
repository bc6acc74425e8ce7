"""Modules whose `forward` a tracer would get wrong. They are split on one process and on two."""

import dataclasses
import random

import numpy as np
import torch
from torch import nn


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class ScaleGradients(torch.autograd.Function):
    @staticmethod
    def forward(x, y, factor=3.0):
        return x + y, x - y

    @staticmethod
    def setup_context(context, inputs, output):
        context.factor = float(inputs[2])

    @staticmethod
    def backward(context, first, second):
        return context.factor * first, second, None


class Halve(Reverse):
    @classmethod
    def apply(cls, x):
        return super().apply(x / 2)

    @staticmethod
    def backward(context, gradient):
        return gradient / 4


class Counting(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("moved", torch.zeros(()), persistent)
        self.register_buffer("replaced", torch.zeros(()), persistent)

    def forward(self, x):
        self.moved += 1
        self.replaced = self.replaced + 1
        return (x * (self.moved + self.replaced) / 8).tanh()


class Around(nn.Module):
    """Runs `body` between two layers. Splits at `act` and `head` make it part of two recomputed stages."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.stem, self.inner, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.same, self.act = nn.Identity(), nn.ELU(inplace=True)
        self.pool = nn.AdaptiveMaxPool1d(5, return_indices=True)
        self.saved, self.unsaved = Counting(True), Counting(False)
        self.register_buffer("mean", torch.zeros(5))
        self.lstm = nn.LSTM(5, 5)
        self.body = body
        self.double()

    def forward(self, x):
        return self.head(self.body(self, self.stem(x)))


def without_gradients(model, x):
    with torch.no_grad():
        fixed = model.inner(x)
    return model.act(x + fixed)


def in_inference_mode(model, x):
    with torch.inference_mode():
        fixed = model.inner(x)
    return model.act(x + fixed)


def adding_in_place(model, x):
    alias = x
    x += model.act(model.inner(x.tanh()))
    x[:, 0] = 0
    return x * alias


def filling_a_new_tensor(model, x):
    total = torch.zeros(4, 5, dtype=torch.float64)
    total += x
    return model.act(total * 2)


def changing_an_alias(model, x):
    alias = model.same(x)
    return model.act(x) * alias


def changing_a_buffer_later(model, x):
    mean = model.mean
    x = model.act(x - mean)
    mean.lerp_(x.detach().mean(0), 0.5)
    return x


def reading_a_replaced_buffer(model, x):
    return model.act(model.saved(x + model.saved.replaced) * 2) * model.saved.replaced


def reading_the_parameters(model, x):
    return model.act(x) * sum(weight.square().mean() for weight in model.inner.parameters())


def with_a_custom_backward(model, x, reverse=Reverse.apply):
    return model.act(reverse(x) * 2)


def with_a_custom_backward_and_a_context(model, x):
    first, second = ScaleGradients.apply(x, x.sin(), 2.0)
    return model.act(first * ScaleGradients.apply(second, x)[0])


def with_an_inherited_forward(model, x):
    with torch.no_grad():
        fixed = Halve.apply(x)
    return model.act(Halve.apply(x) * fixed + Reverse.forward(None, x))


def with_a_custom_backward_of_a_parameter(model, x):
    return model.act(x) * Reverse.apply(next(model.inner.parameters())).mean()


def asking_for_types(model, x):
    right = isinstance(x, torch.Tensor) and torch.is_tensor(x) and not isinstance(x, tuple) and not hasattr(x, "logits")
    return model.act(x * 2 if right else x)


def counting_in_buffers(model, x):
    return model.unsaved(model.act(model.saved(model.unsaved(x)) * 2))


def assigning_a_buffer(model, x):
    model.mean = model.mean + 1
    return model.act(x * model.mean)


def assigning_data(model, x):
    x = x.sin()
    x.data = x.data.sign()
    return model.act(x * 2)


def asking_about_a_tuple(model, x):
    x = model.pool(x)
    match x:
        case (values, _) if type(values) is torch.Tensor and values.grad_fn is not None:
            return model.act(values * 2)


def changing_one_of_two_views(model, x):
    view = x[:, :1]
    return model.act(x) * view


def branching_on_values(model, x):
    x = model.inner(x).tanh() if x.sum() > 0 else x.sin() * x[x > 0].mean()
    return model.act(x * x.max().item()) * (2 if x.sum() > 1 else 3)


def editing_through_numpy(model, x):
    mask = (x > 0).double()
    y = (x * mask).sin()
    other = (x > 1).double()
    other.numpy()[0] = 2
    return model.act(y + (x * other.cos()).sin())


def changing_a_constant_afterwards(model, x):
    y = (x + model.unsaved.moved).sin()
    y = model.act(y * 2)
    model.unsaved.moved += 1
    return y


def with_a_hook_on_a_tensor(model, x):
    x = model.inner(x).sin()
    x.register_hook(lambda gradient: gradient * 3)
    return model.act(x * 2)


def with_an_lstm(model, x):
    return model.act(model.lstm(x[None])[0][0] * 2)


BODIES = [
    without_gradients,
    in_inference_mode,
    adding_in_place,
    filling_a_new_tensor,
    changing_an_alias,
    changing_a_buffer_later,
    reading_a_replaced_buffer,
    reading_the_parameters,
    with_a_custom_backward,
    with_a_custom_backward_and_a_context,
    with_an_inherited_forward,
    with_a_custom_backward_of_a_parameter,
    asking_for_types,
    counting_in_buffers,
    assigning_a_buffer,
    assigning_data,
    asking_about_a_tuple,
    changing_one_of_two_views,
    branching_on_values,
    editing_through_numpy,
    changing_a_constant_afterwards,
    with_a_hook_on_a_tensor,
    with_an_lstm,
]


CALLS = 0


class Noisy(nn.Linear):
    """Counts its calls in four places, and draws from five generators."""

    instances_called = 0

    def __init__(self):
        super().__init__(5, 5, dtype=torch.float64)
        self.calls, self.log = 0, []
        self.own = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)

    def forward(self, x):
        global CALLS
        CALLS += 1
        Noisy.instances_called += 1
        self.calls += 1
        self.log.append(random.random() + np.random.rand() + self.own[1].random() + self.own[2].random())
        noise = torch.rand(x.shape, generator=self.own[0]).to(x) + torch.from_numpy(np.random.rand(5)).to(x)
        noise = noise * torch.empty(x.shape).bernoulli_(0.8, generator=self.own[0]).to(x)
        return (super().forward(x) * self.log[-1] * noise + (CALLS + Noisy.instances_called + self.calls) / 50).sin()


def noisy_model():
    global CALLS
    CALLS = Noisy.instances_called = 0
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return nn.Sequential(Noisy(), Noisy(), Noisy(), nn.Linear(5, 3).double())


@dataclasses.dataclass
class Record:
    logits: torch.Tensor


class Fields(dict):
    logits = property(lambda self: self["logits"])
