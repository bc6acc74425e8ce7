"""Data sources for `Trainer.fit`, each random in its own way, and the plain epoch loop over them."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, get_worker_info

from tests.oracle import plain_loop
from treadle import Plan, Trainer

SIZE = 4
SAMPLES = 42  # 11 micro-batches, of which the last is short.
_GENERATOR = torch.Generator().manual_seed(5)
X = torch.randn(SAMPLES, 5, generator=_GENERATOR, dtype=torch.float64)
Y = torch.randint(3, (SAMPLES,), generator=_GENERATOR)
BATCHES = list(zip(X.split(SIZE), Y.split(SIZE), strict=True))
MODULE_RNG = np.random.default_rng(0)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    MODULE_RNG.bit_generator.state = np.random.default_rng(seed).bit_generator.state


class Plain(Dataset):
    def __init__(self):
        self.loads = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loads += 1
        return X[index] + self.noise() / 10, Y[index]

    def noise(self):
        return 0


class Augmented(Plain):
    """Draws from each global generator, from one of its own, and from a module's."""

    def __init__(self):
        super().__init__()
        self.own = random.Random(3)

    def noise(self):
        return torch.rand(()).item() + np.random.normal() + random.random() + self.own.random() + MODULE_RNG.random()


class LazilySeeded(Plain):
    rng = None

    def noise(self):
        self.rng = self.rng or np.random.default_rng(info.seed if (info := get_worker_info()) else 0)
        return self.rng.random()


def seed_worker(worker):
    dataset = get_worker_info().dataset
    assert type(dataset) is Augmented
    dataset.own = random.Random(torch.initial_seed())


class ShufflesInPlace:
    """A batch sampler whose order depends on all earlier epochs."""

    def __init__(self):
        self.order = list(range(SAMPLES))

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        random.shuffle(self.order)
        return iter([self.order[start : start + SIZE] for start in range(0, SAMPLES, SIZE)])


class Stream:
    """Has no length, counts its epochs, and refills one buffer."""

    def __init__(self):
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        buffer = torch.empty(SIZE, 5, dtype=torch.float64)
        for x, y in random.Random(self.epochs).sample(BATCHES, len(BATCHES)):
            yield buffer[: len(x)].copy_(x + random.random()), y


class Samples(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return ((X[i] + random.random(), Y[i]) for i in range(info.id, SAMPLES - 2, info.num_workers))


class KeepsItsPlace:
    def __init__(self):
        self.place, self.loads = {"epoch": 0, "batch": 0}, 0

    def __iter__(self):
        while (index := self.place["batch"]) < len(BATCHES):
            self.place["batch"] += 1
            self.loads += 1
            yield BATCHES[index][0] + self.place["epoch"] / 10, BATCHES[index][1]
        self.place = {"epoch": self.place["epoch"] + 1, "batch": 0}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = dict(state)


class Indexed:
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index][0] + random.random(), BATCHES[index][1]


def loader(dataset, **options):
    return DataLoader(dataset, SIZE, shuffle=True, **options)


SOURCES = {
    "list": lambda: BATCHES,
    "indexed": Indexed,
    "stream": Stream,
    "state_dict": KeepsItsPlace,
    "loader": lambda: loader(Augmented()),
    "own generator": lambda: loader(Augmented(), generator=torch.Generator().manual_seed(1)),
    "late generator": lambda: loader(LazilySeeded()),
    "own sampler": lambda: DataLoader(Augmented(), batch_sampler=ShufflesInPlace()),
    "unbatched": lambda: DataLoader(Augmented(), None, sampler=BatchSampler(RandomSampler(X), SIZE, False)),
}
WITH_WORKERS = {
    "workers": lambda: loader(Augmented(), num_workers=2, worker_init_fn=seed_worker),
    "persistent": lambda: loader(Augmented(), num_workers=2, persistent_workers=True),
    "lazily seeded": lambda: loader(LazilySeeded(), num_workers=2),
    "iterable dataset": lambda: DataLoader(Samples(), SIZE, num_workers=2),
}


def model():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()


def adam(net, rate=0.05):
    return torch.optim.Adam(net.parameters(), rate, eps=1e-3)


def trainer(net, optimizer=None, plan=(), loss=None, **options):
    plan = Plan(SIZE, **{"precision": "64.64", "compile": "off"} | dict(plan))
    options.setdefault("metrics", {"accuracy": lambda output, target: output.argmax(1) == target})
    return Trainer(net, loss or nn.CrossEntropyLoss(), optimizer or adam(net), plan, **options)


def read(batches):
    return [(x.clone(), y) for x, y in batches]


def mean_by_samples(losses, batches):
    return sum(loss * len(y) for loss, (_, y) in zip(losses, batches, strict=True)) / sum(len(y) for _, y in batches)


def plain_epochs(net, optimizer, batches, epochs, validation=None, **options):
    """Yield each epoch's mean training loss, and its validation loss."""
    for _ in range(epochs):
        epoch = read(batches)
        losses, score = plain_loop(net.train(), optimizer, epoch, **options), None
        if validation is not None:
            x, y = map(torch.cat, zip(*read(validation), strict=True))
            score = nn.functional.cross_entropy(net.eval()(x), y).item()
        yield mean_by_samples(losses, epoch), score


def untimed(history):
    return [{k: v for k, v in record.items() if "second" not in k} for record in history.epochs]
