"""For each kind of data source, how to read an epoch, and how to return to a place in it."""

import copy
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from treadle.engine.data import ShardFilter, own_share
from treadle.engine.distributed import world_group
from treadle.engine.fitting.generators import Generators, States, pack, unpack

_STATELESS_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    data.DistributedSampler,
)
"""Their order depends only on a random number generator and on `set_epoch`."""


class Reader:
    """Reads any iterable. Nothing is known of its state, so a resume reads it again from the first epoch.

    Like `own_share`, its iterators may yield None for the micro-batches of other processes.
    """

    can_reread = False
    """Whether an epoch can still be read from its start after `seek` has been tried on it."""

    def __init__(self, batches: Any, reads: ShardFilter | None) -> None:
        self._batches, self._reads = batches, reads

    def open(self) -> Iterator[Any]:
        return iter(own_share(self._batches, self._reads))

    def position(self) -> Any:
        """Return what `seek` needs, besides the index and this process's generators, to return to the next batch."""
        return None

    def encode(self, position: Any) -> Any:
        """Convert a position to what a checkpoint holds, which is what `seek` and `replay` get."""
        return position

    def seek(self, index: int, position: Any) -> Iterator[Any]:
        """Open an epoch at batch `index`."""
        return advanced(self.open(), index)

    def needs_replay(self, first: bool) -> bool:
        """Whether reading an epoch leaves state behind, so that a resume in a later one must `replay` it."""
        loader = self._batches
        # Each epoch's workers read a fresh copy of the dataset.
        in_copies = _is_plain_loader(loader) and isinstance(loader.dataset, IterableDataset) and loader.num_workers
        return not in_copies or loader.persistent_workers

    def replay(self, position: Any) -> None:
        deque(self.open(), maxlen=0)


class _IndexReader(Reader):
    def seek(self, index: int, position: Any) -> Iterator[Any]:
        reads = self._reads or (lambda _: True)
        return advanced(iter(own_share(self._batches, lambda at: at >= index and reads(at))), index)

    def needs_replay(self, first: bool) -> bool:
        return False


class _StateDictReader(Reader):
    """Reads a source that saves its own place, such as torchdata's `StatefulDataLoader`."""

    def position(self) -> Any:
        return copy.deepcopy(self._batches.state_dict())

    def seek(self, index: int, position: Any) -> Iterator[Any]:
        self._batches.load_state_dict(position)
        reads = self._reads
        return iter(own_share(self._batches, reads and (lambda at: reads(at + index))))

    def needs_replay(self, first: bool) -> bool:
        return False


class _LoaderReader(Reader):
    """Reads a `DataLoader` over an indexable dataset, through a twin that can skip batches without loading them.

    The twin makes the same random draws. Its workers also return their generators' states with each batch.
    """

    can_reread = True

    def __init__(self, loader: DataLoader[Any], reads: ShardFilter | None, replicas: int) -> None:
        self._sampler, self._fetcher = _SkippingSampler(loader), _Fetcher(loader)
        shared = "num_workers", "pin_memory", "timeout", "multiprocessing_context", "generator", "prefetch_factor"
        options = {name: getattr(loader, name) for name in (*shared, "persistent_workers")}
        options |= {"collate_fn": _unchanged, "worker_init_fn": self._fetcher.start_worker}
        super().__init__(DataLoader(self._fetcher, None, sampler=self._sampler, **options), reads)
        self._persistent = loader.persistent_workers
        self._several_processes = world_group().size > 1  # Then `own_share` starts new workers in every epoch.
        self._period = max(loader.num_workers, 1) * (replicas if reads else 1)
        """After this many batches, the assignment of batches to processes and their workers repeats."""

    def open(self) -> Iterator[Any]:
        if self._several_processes or not self._persistent:
            self._fetcher.worker_states = {}
        return self._iterate(0, 0)

    def position(self) -> Any:
        return dict(self._fetcher.worker_states)

    def encode(self, position: Any) -> Any:
        return pack(position)

    def seek(self, index: int, position: Any) -> Iterator[Any]:
        if index < self._period and self._batches.num_workers and not self._persistent:
            # A worker's first batch would come out right even if its state were incomplete, and so would hide that.
            return super().seek(index, position)
        self._fetcher.worker_states = unpack(position)
        # Keep at least one placeholder, so that the sampler has made its first draws by the time that this returns.
        dropped = max(index - 1, 0) // self._period * self._period
        return advanced(self._iterate(dropped, index - dropped), index - dropped)

    def needs_replay(self, first: bool) -> bool:
        # Persistent workers draw their seed in the first epoch only. `own_share` also counts the later ones.
        starts_workers = self._persistent and (first or self._several_processes)
        return starts_workers or type(self._sampler.innermost) not in _STATELESS_SAMPLERS

    def replay(self, position: Any) -> None:
        """Run the sampler, but load nothing."""
        self._fetcher.worker_states = unpack(position)
        deque(self._iterate(None, 0), maxlen=0)

    def _iterate(self, dropped: int | None, placeholders: int) -> Iterator[Any]:
        self._sampler.dropped, self._sampler.placeholders = dropped, placeholders
        return map(self._unwrap, super().open())

    def _unwrap(self, fetched: Any) -> Any:
        batch, worker = fetched or (None, None)
        if worker:
            self._fetcher.worker_states[worker.id] = worker.states
        return batch


class _SkippingSampler:
    """A loader's indices, without the first `dropped` batches (None drops all), and then None for `placeholders`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._indices: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.sampler = getattr(self._indices, "sampler", self._indices)  # `own_share` checks its type.
        self.innermost = self.sampler if type(self._indices) is data.BatchSampler else self._indices
        self.dropped: int | None = 0
        self.placeholders = 0

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        return self._skip(iter(self._indices))  # Call `iter` at once, since a sampler may shuffle in it.

    def _skip(self, indices: Iterator[Any]) -> Iterator[Any]:
        deque(itertools.islice(indices, self.dropped), maxlen=0)
        yield from (None for _ in itertools.islice(indices, self.placeholders))
        yield from indices


@dataclass
class _WorkerState:
    id: str
    states: States


class _Fetcher(data.Dataset[Any]):
    """A dataset whose item is a whole batch of a loader's dataset, fetched and collated as that loader would."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._worker: tuple[str, Generators] | None = None
        self.worker_states: dict[str, States] = {}
        """By worker, its generators' states after its last batch. A new worker continues from them."""

    def __getitem__(self, index: Any) -> Any:
        if index is None:
            return None
        if not self._batched:
            samples = self._dataset[index]
        elif get_items := getattr(self._dataset, "__getitems__", None):
            samples = get_items(index)
        else:
            samples = [self._dataset[each] for each in index]
        batch = self._collate(samples)
        return batch, self._worker and _WorkerState(self._worker[0], self._worker[1].states())

    def start_worker(self, worker: int) -> None:
        _leave_process_group()
        object.__setattr__(data.get_worker_info(), "dataset", self._dataset)  # User code expects its own dataset there.
        if self._init:
            self._init(worker)
        self._worker = str(worker), Generators((self._dataset, self._collate))
        self._worker[1].restore(self.worker_states.get(str(worker), {}))


def _leave_process_group() -> None:
    """Shield this worker from signals to the whole group, as from torchrun, and make it exit with its parent instead.

    When a signal kills a worker, torch raises an error in the parent, which then could not save its checkpoint.
    """

    def exit_with_parent(parent: Any) -> None:
        parent.join()
        os._exit(0)

    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    else:  # Windows sends Ctrl-C to every process of the console.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()


def _unchanged(batch: Any) -> Any:
    return batch


def advanced(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    deque(itertools.islice(iterator, count), maxlen=0)
    return iterator


def _is_plain_loader(batches: object) -> bool:
    return isinstance(batches, DataLoader) and type(batches).__iter__ is DataLoader.__iter__


def resumable_reader(batches: Any, reads: ShardFilter | None, replicas: int) -> Reader:
    if hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict"):
        return _StateDictReader(batches, reads)
    if _is_plain_loader(batches) and not isinstance(batches.dataset, IterableDataset):
        indices = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
        return _LoaderReader(batches, reads, replicas) if isinstance(indices, Sized) else Reader(batches, reads)
    by_index = not isinstance(batches, (Iterable, Mapping)) or type(batches).__iter__ is Sequence.__iter__
    return (_IndexReader if by_index and isinstance(batches, Sized) else Reader)(batches, reads)
