import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.oracle import micro_batches, sgd, small_cnn
from tests.scale.scenarios import rank, scenario
from treadle import DimensionError, Plan, Trainer
from treadle.engine.distributed import collectives

PLAN = {"accumulation": 4, "replicas": 4, "precision": "64.64", "compile": "off", "updates_per_execution": 3}
TEN_UPDATES = [3] * 160
SPLIT = {"splits": ["2"]}
SCHEDULES = {name: ((2, 4), SPLIT | {"schedule": name}) for name in ("grouped", "interleaved", "sequential")}


def trainer_of(model, optimizer=sgd, clip_norm=None, **plan):
    metrics = {"accuracy": lambda output, target: output.argmax(1) == target}
    return Trainer(
        model, F.cross_entropy, optimizer(model), Plan(3, **PLAN | plan), metrics=metrics, clip_norm=clip_norm
    )


@scenario(groups_of_2=((2, 4), {"norm_group": 2}), **SCHEDULES)
def ten_updates(folder, **plan):
    model = small_cnn()
    outfeed = trainer_of(model, **plan).run(micro_batches(TEN_UPDATES), outfeed={"1": "all", "output": "last"})
    return {"model": model.state_dict(), "outfeed": outfeed}


class Skipping(nn.Module):
    """A tensor, a mask and an int skip stages. Stage 1 starts with an in-place layer. Two stages share a weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(2)
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.3))
        self.act, self.mix, self.norm = nn.ELU(inplace=True), nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.drop, self.again, self.head = nn.Dropout(0.2), nn.Linear(16, 16), nn.Linear(16, 3)
        self.unused = nn.Linear(1, 1)
        self.again.weight = self.mix.weight
        self.register_buffer("limit", torch.tensor([0.1, torch.inf]))

    def forward(self, x):
        size, bright = x.shape[0], x.flatten(1)[:, :16] > 0
        early = self.stem(x)
        skipped = early.flatten(1).sin()
        y = self.drop(self.norm(self.mix(self.act(early).reshape(size, -1))))
        return self.head(self.again(y).tanh() + skipped * bright).clamp(max=self.limit[1])


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


THREE = {"splits": ["act", "again"]}
FOUR = {"splits": ["act", "mix", "again"]}


@scenario(
    replicas=((2, 4), {}),
    one_group=((2, 4), {"norm_group": 4}),
    one_group_recomputed=((4,), THREE | {"norm_group": 4, "recompute": True, "device_mapping": [0, 0, 0]}),
    groups_in_pipelines=((2, 4), THREE | {"norm_group": 2, "device_mapping": [0, 0, 1]}),
    four_stages=((4,), FOUR | {"schedule": "interleaved", "loss_scale": 8}),
    too_short_to_interleave=((4,), FOUR | {"schedule": "interleaved", "replicas": 1, "accumulation": 2}),
    recomputed=((2, 4), THREE | {"recompute": True, "device_mapping": [0, 1, 1], "schedule": "interleaved"}),
    reversed=((2,), THREE | {"device_mapping": [1, 1, 0]}),
    back_to_device_0=((2, 4), THREE | {"device_mapping": [0, 1, 0]}),
    automatic=((2, 4), {"stages": 2, "compile": "auto"}),
)
def ragged(folder, **plan):
    """The data ends with a short micro-batch, in a short micro-step of a short update."""
    model = Skipping().double()
    if rank():
        nn.init.ones_(model.head.weight)  # Rank 0's weights must overwrite these.
    trainer, batches = trainer_of(model, adam, 0.2, seed=5, **plan), micro_batches([3] * 38 + [2])
    outfeeds = [trainer.run(batches, outfeed={"mix": 2, "output": "sum"}), trainer.run(iter(batches[:1]))]
    inputs = torch.cat([x for x, _ in batches[:6]])[1:]
    return model.state_dict(), outfeeds, trainer.evaluate(batches[-6:]), trainer.predict(inputs), trainer.updates


@scenario(sync_batch_norm=((2,), {"replicas": 2, "norm_group": 2}), pipeline=((2,), SPLIT | {"replicas": 1}))
def compiled(folder, **plan):
    model = small_cnn()
    # The last micro-batch is short, so one process of its norm group runs compiled, and the other eagerly.
    trainer = trainer_of(
        model, clip_norm=0.2, **plan | {"compile": "on" if collectives.world_group().size > 1 else "off"}
    )
    outfeed = trainer.run(micro_batches([3] * 15 + [2]), outfeed=["1"])
    assert trainer.compiled == (collectives.world_group().size > 1)
    return model.state_dict(), outfeed


@scenario(replicas=((2,), {}), pipeline=((2,), SPLIT))
def overflow(folder, **plan):
    """Only one micro-batch has an infinity, and it only reaches the gradients of the first stage."""
    model, batches = small_cnn(), micro_batches([3] * 48)
    batches[18][0][0, 0, 0, 0] = torch.inf
    model[1] = nn.Hardtanh()
    trainer = trainer_of(model, loss_scale="dynamic", **plan)
    trainer.run(batches)
    assert trainer.skipped_updates == 1
    return model.state_dict(), trainer.loss_scale


class SometimesDetaching(nn.Linear):
    def forward(self, x, side):
        return super().forward(x) + side if x[0, 0] > 0 else super().forward(x.detach())


class Branching(nn.Module):
    """The first layer works in place. Whether the loss depends on the first stage's weights changes with the data."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.act, self.stem = nn.ELU(inplace=True), nn.Linear(4, 4)
        self.side, self.head = nn.Linear(4, 3), SometimesDetaching(4, 3)

    def forward(self, x):
        x = self.act(x)
        side = self.side(x)
        return self.head(self.stem(x) * x, side)


@scenario(2)
def a_weight_without_a_gradient_does_not_decay(folder):
    model = Branching().double()
    trainer_of(model, adam, splits=["head"], replicas=1, accumulation=2).run(micro_batches([3] * 16, (4,)))
    return model.state_dict()


@scenario(2)
def saved_after_an_error(folder):
    def failing():
        yield from micro_batches([3] * 5)
        raise KeyError

    model, path = small_cnn(), folder / f"cut-short-on-{collectives.world_group().size}"
    trainer = trainer_of(small_cnn(), **SPLIT, replicas=1)
    with pytest.raises(KeyError):
        trainer.run(failing())
    trainer.save(path)
    trainer_of(model).load(path)
    return model.state_dict()


@scenario(2)
def stochastic_rounding(folder):
    model = nn.Sequential(*(layer for layer in small_cnn().float() if not isinstance(layer, nn.BatchNorm2d)))
    options = {"precision": "16.16", "stochastic_rounding": True, "replicas": 1, "seed": 1}
    trainer_of(model, **SPLIT | options).run(micro_batches([3] * 12))
    return model.state_dict()


@scenario(2)
def sparse_gradients(folder):
    torch.manual_seed(0)
    model = nn.EmbeddingBag(9, 3, sparse=True).double()
    batches = [(torch.randint(9, (3, 2)), torch.randint(3, (3,))) for _ in range(17)]
    trainer_of(model, lambda model: torch.optim.SparseAdam(model.parameters())).run(batches)
    return model.state_dict()


@scenario(written=((2,), {}), written_by_a_pipeline=((2,), SPLIT))
def first_half(folder, **plan):
    trainer = trainer_of(small_cnn(), adam, **plan)
    trainer.run(micro_batches(TEN_UPDATES)[:80])
    path = folder / f"{'pipeline' if plan else 'replicas'}-on-{collectives.world_group().size}"
    trainer.save(path, extra="half")
    return trainer_of(small_cnn(), adam).load(path)


@scenario(
    replicas=((4,), {"source": "replicas"}),
    pipeline=((2, 4), SPLIT | {"source": "replicas"}),
    replicas_after_a_pipeline=((4,), {"source": "pipeline"}),
)
def second_half(folder, source, **plan):
    model = small_cnn()
    trainer = trainer_of(model, adam, **plan)
    trainer.load(folder / f"{source}-on-2")
    trainer.run(micro_batches(TEN_UPDATES)[80:])
    return model.state_dict()


@scenario(2)
def a_pipeline_rank_keeps_only_its_stages_optimizer_state(folder):
    model = small_cnn()
    optimizer = adam(model)
    trainer = trainer_of(model, lambda _: optimizer, **SPLIT)
    trainer.load(folder / "replicas-on-2")
    trainer.run(micro_batches([3]))
    kept = {name[0] for name, weight in model.named_parameters() if weight in optimizer.state}
    assert kept == ({"0", "1", "4"} if collectives.world_group().size == 1 else [{"0", "1"}, {"4"}][rank()])
    return model.state_dict()


class Counting:
    def __init__(self, items):
        self.items, self.read = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        self.read += 1
        return item


@scenario(indexed=((2, 4), {}), loader=((2, 4), {"loader": True}))
def each_process_reads_only_its_shard(folder, loader=False):
    model, batches = small_cnn(), micro_batches([3] * 16)
    data = Counting([sample for batch in batches for sample in zip(*batch, strict=True)] if loader else batches)
    generator = torch.Generator().manual_seed(rank())
    trainer_of(model).run(DataLoader(data, 3, shuffle=True, generator=generator) if loader else data)
    assert data.read == len(data) // collectives.world_group().size
    return model.state_dict()


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


@scenario(pipeline=((2,), SPLIT), replicas=((2,), {}))
def loaders(folder, **plan):
    model, batches = small_cnn(), micro_batches([3] * 4)
    samples = [sample for batch in batches for sample in zip(*batch, strict=True)]
    trainer, generator = trainer_of(model, **plan), torch.Generator().manual_seed(rank())
    trainer.run(DataLoader(samples, 3, shuffle=True, generator=generator))
    trainer.run(DataLoader(batches, None, shuffle=True, generator=generator))
    trainer.run(Doubling(samples, 3))
    return model.state_dict()


@scenario(2)
def all_ranks_wait_for_a_write_and_raise_if_it_fails(folder):
    path = folder / f"written-on-{collectives.world_group().size}"
    if rank() == 0:
        collectives.write_on_rank_zero(lambda: None)
    trainer_of(small_cnn()).run(micro_batches([3]))
    collectives.write_on_rank_zero(lambda: (time.sleep(0.1), path.write_text("complete")))
    text = path.read_text()
    with pytest.raises(OSError, match="Not a directory"):
        collectives.write_on_rank_zero((path / "below").mkdir)
    return text


@scenario(2)
def refusals(folder):
    if collectives.world_group().size == 1:
        return
    with pytest.raises(DimensionError, match="2 processes do not fit a plan with replicas=3; use 1 or 3"):
        trainer_of(small_cnn(), replicas=3)
    with pytest.raises(ValueError, match="not a checkpoint"):
        trainer_of(small_cnn()).load(folder / "absent")
    norm = nn.BatchNorm2d(2)
    twice = nn.Sequential(nn.Sequential(norm), nn.Tanh(), nn.Sequential(norm), small_cnn()).double()
    with pytest.raises(ValueError, match=r"share 0\.0\.num_batches_tracked"):
        trainer_of(twice, splits=["1"]).run(micro_batches([3]))
    with pytest.raises(ValueError, match=r"processes 0 and 1 .* different targets"):
        trainer_of(small_cnn(), **SPLIT).run(micro_batches([3] * 4, seed=rank()))
    with pytest.raises(ValueError, match="a DistributedSampler gives 1/2 of the data"):
        trainer_of(small_cnn()).run(DataLoader(range(6), 3, sampler=DistributedSampler(range(6))))
