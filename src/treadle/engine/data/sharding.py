"""Lets a process pass over the micro-batches of other processes without reading them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from treadle.engine.distributed import world_group
from treadle.errors import InputError

ShardFilter = Callable[[int], bool]
"""Takes a micro-batch's place in the data, and returns whether this process needs it."""

_KEPT_BY_LOADER = (
    *("collate_fn", "multiprocessing_context", "num_workers", "pin_memory", "prefetch_factor"),
    *("timeout", "worker_init_fn"),
)


def own_share(batches: Any, reads: ShardFilter | None) -> Iterable[Any]:
    """Return the same data, but with None for unwanted micro-batches if it has a way to skip them.

    A process that `reads` them all may still have others beside it, and takes a loader's order from the first.
    """
    if hasattr(batches, "own_share"):
        return batches if reads is None else batches.own_share(reads)
    if isinstance(batches, DataLoader) and world_group().size > 1:
        return _of_loader(batches, reads or (lambda _: True))
    if reads is None:
        return batches
    if isinstance(batches, Sequence) or (isinstance(batches, Sized) and not isinstance(batches, (Iterable, Mapping))):
        return (batches[place] if reads(place) else None for place in range(len(batches)))  # type: ignore[index]
    return batches


class Unlabelled:
    """Inputs as micro-batches with no target, which can be skipped wherever the inputs can."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs = inputs

    def __iter__(self) -> Iterator[Any]:
        return ((part, None) for part in self._inputs)

    def own_share(self, reads: ShardFilter) -> Iterator[Any]:
        return ((part, None) for part in own_share(self._inputs, reads))


def _of_loader(loader: DataLoader[Any], reads: ShardFilter) -> Iterable[Any]:
    """The first process draws the order and the workers' seed, so that all agree on them whatever their seeds are."""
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
    # A loader draws its workers' seed before its order.
    drawn = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    seed, order = world_group().from_rank_zero(lambda: (drawn, list(sampler)))
    own = {place: indices for place, indices in enumerate(order) if reads(place)}
    options = {key: getattr(loader, key) for key in _KEPT_BY_LOADER}
    options |= {"batch_sampler": [*own.values()]} if batched else {"sampler": [*own.values()], "batch_size": None}
    generator = torch.Generator().manual_seed(seed ^ min(own, default=0))
    loaded = iter(DataLoader(loader.dataset, generator=generator, **options))
    return (next(loaded) if place in own else None for place in range(len(order)))
