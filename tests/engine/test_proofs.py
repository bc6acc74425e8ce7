"""A proof stops holding after any change that alters what the code computes, and impure code gets no proof."""

import collections
import functools
import os
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from treadle.engine.compile.dynamo import Impure, Proof

GAIN = 1.0
X = torch.linspace(-1, 1, 6).view(2, 3)
settings = types.ModuleType("settings")
settings.gain = 1.0


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * GAIN


class Base(nn.Module):
    def helper(self, x):
        return x + 1


class Net(Base):
    gain = 1.0

    def __init__(self, read):
        super().__init__()
        self.linear, self.activation, self.read = nn.Linear(3, 3), nn.Tanh(), read
        self.chosen, self.table, self.long, self.recent = {0}, {"other": 1}, [1.0] * 2000, collections.deque([1.0], 1)
        self.tensor, self.scalar, self.array, self.seen, self.calls = torch.ones(()), np.sqrt(4), np.ones(3), [], 0

    @property
    def global_gain(self):
        return GAIN

    def forward(self, x):
        return self.read(self, self.helper(self.activation(self.linear(x))))


def tensor_hook(net, x):
    x.register_hook(lambda gradient: gradient * GAIN)
    return x * 2


def or_default(read):
    def forward(net, x):
        try:
            return x * read(net)
        except (KeyError, AttributeError):
            return x

    return forward


def set_global(net, patch):
    patch.setitem(globals(), "GAIN", 2.0)


def unchanged(net, x):
    return x


def force_gain(net, x):
    net.calls = 0
    return x


CHANGES = {
    "a global in a backward": (lambda net, x: ScaleGradient.apply(x), set_global),
    "a global in a tensor hook": (tensor_hook, set_global),
    "a global in a property": (lambda net, x: x * net.global_gain, set_global),
    "a global in a checkpoint": (lambda net, x: checkpoint(lambda x: x * GAIN, x, use_reentrant=False), set_global),
    "a class attribute": (lambda net, x: x * net.gain, lambda net, patch: patch.setattr(Net, "gain", 2.0)),
    "a module's attribute": (lambda net, x: x * settings.gain, lambda net, patch: patch.setattr(settings, "gain", 2.0)),
    "a module's new attribute": (
        lambda net, x: x * getattr(settings, "extra", 1),
        lambda net, patch: patch.setattr(settings, "extra", 2, raising=False),
    ),
    "a set": (lambda net, x: x * (1 in net.chosen), lambda net, _: net.chosen.symmetric_difference_update({0, 1})),
    "a long list": (lambda net, x: x * net.long[1500], lambda net, _: net.long.__setitem__(1500, 2.0)),
    "a deque": (lambda net, x: x * net.recent[-1], lambda net, _: net.recent.append(2.0)),
    "a new key": (or_default(lambda net: net.table["gain"]), lambda net, _: net.table.update(gain=2)),
    "a new attribute": (or_default(lambda net: net.extra), lambda net, _: setattr(net, "extra", 2)),
    "the environment": (
        lambda net, x: x * float(os.getenv("TREADLE_TEST_GAIN", "1")),
        lambda net, patch: patch.setenv("TREADLE_TEST_GAIN", "2"),
    ),
    "a rebound tensor": (lambda net, x: x * net.tensor, lambda net, _: setattr(net, "tensor", torch.zeros(()))),
    "a numpy scalar": (lambda net, x: x / net.scalar / np.sqrt(2), lambda net, _: setattr(net, "scalar", np.sqrt(9))),
    "a swapped activation": (unchanged, lambda net, _: setattr(net, "activation", nn.ReLU())),
    "a patched forward": (unchanged, lambda net, patch: patch.setattr(nn.Tanh, "forward", lambda _, x: x)),
    "a patched function": (unchanged, lambda net, patch: patch.setattr(F, "linear", lambda x, *_: x)),
    "a new override": (unchanged, lambda net, patch: patch.setattr(Net, "helper", unchanged, raising=False)),
    "an instance's forward": (unchanged, lambda net, _: setattr(net.linear, "forward", torch.neg)),
    "a hook": (unchanged, lambda net, _: net.linear.register_forward_hook(lambda *given: -given[2])),
    "a global hook": (unchanged, lambda net, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, min)),
    "an attribute that the code resets": (force_gain, lambda net, _: setattr(net, "calls", 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_proof_stops_holding_after_a_change_to(name, monkeypatch):
    read, change = CHANGES[name]
    net = Net(read)
    proof = Proof(lambda: [net(X)])
    proven = proof.prove()
    net.tensor.add_(1)
    monkeypatch.setitem(globals(), "UNRELATED", 1)
    assert proof.check() == proven
    change(net, monkeypatch)
    assert proof.check() != proven


@functools.cache
def cached_gain():
    return GAIN


@torch.compiler.allow_in_graph
def hidden(x):
    return x * GAIN


def count(net, x):
    net.calls += 1
    return x * 2


def warm_up(net, x):
    first, net.calls = net.calls == 0, 1
    return x * (1 if first else 2)


GENERATOR = random.Random(0)
IMPURE = {
    "depend on the values of tensors": lambda net, x: x * net.tensor.item(),
    "numpy array": lambda net, x: x * torch.from_numpy(net.array),
    "calls numpy": lambda net, x: x * torch.from_numpy(X.numpy()),
    "random numbers from Python": lambda net, x: x * GENERATOR.random(),
    "Dynamo cannot trace it at .*test_proofs.py": lambda net, x: x * time.time(),
    "cached_gain, whose cache": lambda net, x: x * cached_gain(),
    "hidden, which Dynamo does not look into": lambda net, x: hidden(x),
    "calls is_compiling": lambda net, x: x * (1 if torch.compiler.is_compiling() else GAIN),
    "Python value seen": lambda net, x: net.seen.append(x) or x,
    "Python value calls": count,
    "changes the Python value calls": warm_up,
}


@pytest.mark.parametrize("reason", IMPURE)
def test_impure_code_is_refused_without_being_run(reason):
    net, state = Net(IMPURE[reason]), GENERATOR.getstate()
    with pytest.raises(Impure, match=reason):
        Proof(lambda: [net(X)]).prove()
    assert (net.calls, net.seen, GENERATOR.getstate(), cached_gain.cache_info().currsize) == (0, [], state, 0)


def test_an_attribute_that_only_the_first_call_sets_is_set_at_once():
    def infer_kind(net, x):
        if not hasattr(net, "kind"):
            net.kind = "regression"
        return x * len(net.kind)

    net = Net(infer_kind)
    proof = Proof(lambda: [net(X)])
    assert proof.prove() == proof.check()
    assert net.kind == "regression"
