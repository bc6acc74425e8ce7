"""Shards the data over processes: each skips the other processes' micro-batches without loading them."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from treadle.engine.distributed import world_group
from treadle.errors import InputError

ShardFilter = Callable[[int], bool]
"""Takes a micro-batch's index in the data, and returns whether this process needs it."""

_LOADER_OPTIONS = (
    *("collate_fn", "multiprocessing_context", "num_workers", "pin_memory", "prefetch_factor"),
    *("timeout", "worker_init_fn"),
)
_LATER_SEEDS = WeakKeyDictionary[DataLoader[Any], Iterator[int]]()
"""A loader with persistent workers draws their seed in its first epoch only. These are the seeds of its later ones."""
_PAUSE_BEFORE_FORK = 0.05
"""Seconds for gloo's thread to free a collective's tensors. For that it takes the interpreter's lock on thread states,
and under Python 3.11 a worker that is forked meanwhile waits for that lock forever."""


def own_share(batches: Any, reads: ShardFilter | None) -> Iterable[Any]:
    """Return `batches` with None for each micro-batch that `reads` rejects, if the source supports skipping.

    `reads=None` keeps all. Even then a DataLoader is shuffled by rank 0, because a pipeline's ranks need one order.
    """
    if hasattr(batches, "own_share"):
        return batches if reads is None else batches.own_share(reads)
    if isinstance(batches, DataLoader) and world_group().size > 1:
        return _shard_loader(batches, reads or (lambda _: True))
    if reads is None:
        return batches
    if isinstance(batches, Sequence) or (isinstance(batches, Sized) and not isinstance(batches, (Iterable, Mapping))):
        return (batches[index] if reads(index) else None for index in range(len(batches)))  # type: ignore[index]
    return batches


class Unlabelled:
    """Pairs each batch of inputs with a target of None, and keeps the inputs' support for sharding."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs = inputs

    def __iter__(self) -> Iterator[Any]:
        return ((part, None) for part in self._inputs)

    def own_share(self, reads: ShardFilter) -> Iterator[Any]:
        return ((part, None) for part in own_share(self._inputs, reads))


def _shard_loader(loader: DataLoader[Any], reads: ShardFilter) -> Iterable[Any]:
    """Load only this process's batches. Rank 0 picks the order and the workers' seed, so that all ranks agree."""
    batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if batched else loader.sampler
    if isinstance(inner := getattr(sampler, "sampler", sampler), DistributedSampler) and inner.num_replicas > 1:
        raise InputError(
            f"a DistributedSampler gives 1/{inner.num_replicas} of the data, but each process needs all of it, "
            "and picks its own share; use shuffle=True instead"
        )
    own_iteration = type(loader).__iter__ is not DataLoader.__iter__
    if own_iteration or isinstance(loader.dataset, IterableDataset) or not hasattr(sampler, "__len__"):
        return loader
    # Draw the workers' seed before the order, as a DataLoader does, so that a seeded loader shuffles the same way.
    if loader in _LATER_SEEDS:
        local_seed = next(_LATER_SEEDS[loader])
    else:
        local_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if loader.persistent_workers:
            _LATER_SEEDS[loader] = itertools.count(local_seed + (1 << 32), 1 << 32)
    seed, order = world_group().from_rank_zero(lambda: (local_seed, list(sampler)))
    local = {index: indices for index, indices in enumerate(order) if reads(index)}
    options = {key: getattr(loader, key) for key in _LOADER_OPTIONS}
    options |= {"batch_sampler": [*local.values()]} if batched else {"sampler": [*local.values()], "batch_size": None}
    generator = torch.Generator().manual_seed(seed ^ min(local, default=0))
    time.sleep(_PAUSE_BEFORE_FORK * bool(loader.num_workers))
    loaded = iter(DataLoader(loader.dataset, generator=generator, **options))
    return (next(loaded) if index in local else None for index in range(len(order)))
