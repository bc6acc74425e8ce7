"""A small model, its data and a plain loop, for the tests of ordinary PyTorch code."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import chunks, micro_batches
from treadle import Plan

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
