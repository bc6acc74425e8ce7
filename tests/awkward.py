"""Small models made of awkward parts, random plans for them, and the plain loop that each must equal."""

import math
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle

WIDTH = 4
GAIN = 1.0
settings = types.ModuleType("settings")


class Config:
    gain = 1.0


def scaled_by_global(x):
    return x * GAIN


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * GAIN


class Changing(nn.Module):
    """Reads a value that `Case.change` sets, in one of many ways."""

    def __init__(self, read):
        super().__init__()
        self.read, self.inner = read, nn.Linear(WIDTH, WIDTH)
        self.array, self.tensor, self.flags, self.nested = np.ones(1), torch.ones(()), set(), {"a": [1.0] * 2000}
        self.gain, self.act = 1.0, nn.Tanh()

    def forward(self, x):
        return self.read(self, self.inner(x))

    def change(self, value):
        self.gain = self.array[0] = self.nested["a"][-1] = value
        self.tensor.fill_(value)
        self.flags ^= {"double"}
        self.act = nn.Sigmoid() if isinstance(self.act, nn.Tanh) else nn.Tanh()


def without_gradient(self, x):
    with torch.no_grad():
        offset = self.inner(x)
    return x + offset * self.gain


READS = {
    "attribute": lambda self, x: x * self.gain,
    "numpy": lambda self, x: x * float(self.array[0]),
    "item": lambda self, x: x * self.tensor.item(),
    "tensor": lambda self, x: x * self.tensor,
    "global in a helper": lambda self, x: scaled_by_global(x),
    "global in a backward": lambda self, x: ScaledGradient.apply(x),
    "class attribute": lambda self, x: x * Config.gain,
    "module attribute": lambda self, x: x * settings.gain,
    "set": lambda self, x: x * 2 if "double" in self.flags else x,
    "long list": lambda self, x: x * self.nested["a"][-1],
    "swapped activation": lambda self, x: self.act(x),
    "no_grad": without_gradient,
    "checkpoint": lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(self.inner, x, use_reentrant=x.requires_grad),
}


def hooked(register):
    layer = nn.Linear(WIDTH, WIDTH)
    register(layer)
    return layer


def prune(weight):
    weight.grad[::2] = 0


def frozen_norm():
    norm = nn.BatchNorm1d(WIDTH).eval()
    norm.running_mean.normal_()
    return norm


PARTS = {name: lambda read=read: Changing(read) for name, read in READS.items()} | {
    "stock": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True)),
    "forward hook": lambda: hooked(lambda layer: layer.register_forward_hook(lambda _, x, y: y * Config.gain)),
    "gradient hook": lambda: hooked(lambda layer: layer.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))),
    "post-accumulate hook": lambda: hooked(lambda layer: layer.weight.register_post_accumulate_grad_hook(prune)),
    "frozen batch norm": frozen_norm,
    "dropout in eval mode": lambda: nn.Dropout().eval(),
    "frozen weights": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
}
CLASS_WEIGHTS = torch.tensor([0.2, 5.0, 1.0, 2.0], dtype=torch.float64)


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(frozen_norm(), nn.Dropout()).double().requires_grad_(False).eval()

    def forward(self, output, y):
        return F.cross_entropy(output, y) + F.mse_loss(output, self.teacher(output.detach()))


def by_hand(output, y):
    return treadle.batch_mean((output[:, 0].square() * (y > 0)).sum(), (y > 0).sum()) + output.square().mean()


LOSSES = {
    "masked": lambda case: nn.CrossEntropyLoss(),
    "weighted": lambda case: nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1),
    "two terms": lambda case: lambda o, y: F.cross_entropy(o, y, CLASS_WEIGHTS) + o.square().mean() * Config.gain,
    "by hand": lambda case: by_hand,
    "teacher": lambda case: Distillation(),
    "warm-up": lambda case: lambda o, y: F.cross_entropy(o / (1 + case.updates()), y),
}


class Case:
    """One model, loss, plan and dataset. Two cases with the same seed are equal, and share no object."""

    def __init__(self, seed, **plan):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        self.parts, self.loss_name = choose.choices(list(PARTS), k=choose.randint(1, 3)), choose.choice(list(LOSSES))
        layers = [nn.Linear(WIDTH, WIDTH), *(PARTS[name]() for name in self.parts), nn.Linear(WIDTH, WIDTH)]
        if choose.random() < 0.3:
            layers[-1].weight = layers[0].weight
        self.model, self.loss_fn = nn.Sequential(*layers).double(), LOSSES[self.loss_name](self)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(trained, 0.05, momentum=0.5)
        self.changes_each_update = choose.random() < 0.3
        replicas = choose.choice([1, 1, 2, 4])
        splits = sorted(choose.sample(range(1, len(layers)), choose.randint(0, 2)))
        options = {
            "accumulation": choose.choice([1, 1, 2, 3]),
            "replicas": replicas,
            "norm_group": choose.choice([1, replicas]),
            "splits": [str(index) for index in splits],
            "recompute": bool(splits) and choose.random() < 0.5,
            "compile": choose.choice(["on", "on", "off"]),
            "updates_per_execution": choose.choice([1, 32]),
        }
        self.plan = treadle.Plan(choose.randint(1, 3), precision="64.64", **options | plan)
        size = self.plan.global_batch
        self.x = torch.randn(3 * size - choose.randrange(size), WIDTH, dtype=torch.float64)
        self.y = torch.randint(WIDTH, (len(self.x),)).masked_fill(torch.rand(len(self.x)) < 0.4, -100)
        self.y[::size] = 1  # So that no whole batch is all padding.
        self.updates = int

    def __repr__(self):
        return f"{self.parts}, loss {self.loss_name!r}, changes each update: {self.changes_each_update}, {self.plan}"

    def change(self, value):
        globals()["GAIN"] = Config.gain = settings.gain = value
        for layer in self.model:
            if isinstance(layer, Changing):
                layer.change(value)

    def step(self):
        """This makes a case its own scheduler."""
        self.change(1 + math.sin(GAIN * 7) / 2)

    def batches(self, size):
        return list(zip(self.x.split(size), self.y.split(size), strict=True))

    def trainer(self):
        scheduler = self if self.changes_each_update else None
        trainer = treadle.Trainer(self.model, self.loss_fn, self.optimizer, self.plan, scheduler=scheduler)
        self.updates = lambda: trainer.updates
        return trainer

    def train(self, trainer):
        for value in (1.0, 1.7):
            self.change(value)
            trainer.run(self.batches(self.plan.micro_batch))
        return trainer.evaluate(self.batches(3))["loss"]

    def train_plainly(self):
        done = []
        self.updates = done.__len__
        for value in (1.0, 1.7):
            self.change(value)
            for x, y in self.batches(self.plan.global_batch):
                self.optimizer.zero_grad()
                self.loss_fn(self.model(x), y).backward()
                self.optimizer.step()
                done.append(None)
                if self.changes_each_update:
                    self.step()
        return self.loss_fn(self.model.eval()(self.x), self.y).item()
