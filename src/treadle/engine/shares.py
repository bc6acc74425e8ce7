"""Lets a process pass over the micro-batches of other processes without reading them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle.engine import cluster

Reads = Callable[[int], bool]
"""Takes a micro-batch's place in the data, and returns whether this process needs it."""

_KEPT_BY_LOADER = (
    *("collate_fn", "multiprocessing_context", "num_workers", "pin_memory", "prefetch_factor"),
    *("timeout", "worker_init_fn"),
)


def own_share(batches: Any, reads: Reads) -> Iterable[Any]:
    """Return the same data, but with None for unwanted micro-batches if it has a way to skip them."""
    if hasattr(batches, "own_share"):
        return batches.own_share(reads)
    if isinstance(batches, DataLoader):
        indexed = not isinstance(batches.dataset, IterableDataset) and isinstance(batches.batch_sampler, Sized)
        return _of_loader(batches, reads) if indexed else batches
    if isinstance(batches, Sequence) or (isinstance(batches, Sized) and not isinstance(batches, (Iterable, Mapping))):
        return (batches[place] if reads(place) else None for place in range(len(batches)))  # type: ignore[index]
    return batches


class Unlabelled:
    """Inputs as micro-batches with no target, which can be skipped wherever the inputs can."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs = inputs

    def __iter__(self) -> Iterator[Any]:
        return ((part, None) for part in self._inputs)

    def own_share(self, reads: Reads) -> Iterator[Any]:
        return ((part, None) for part in own_share(self._inputs, reads))


def _of_loader(loader: DataLoader[Any], reads: Reads) -> Iterator[Any]:
    """The first process draws the order, so that all agree on it whatever their seeds are."""
    # A loader draws its workers' seed before its order.
    seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    order = cluster.world().from_first(lambda: list(loader.batch_sampler or ()))
    own = {place: indices for place, indices in enumerate(order) if reads(place)}
    generator = torch.Generator().manual_seed(seed ^ min(own, default=0))
    options = {key: getattr(loader, key) for key in _KEPT_BY_LOADER}
    loaded = iter(DataLoader(loader.dataset, batch_sampler=list(own.values()), generator=generator, **options))
    return (next(loaded) if place in own else None for place in range(len(order)))
