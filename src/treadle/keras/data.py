"""Turns the data arguments of `fit`, `evaluate` and `predict` into epochs of engine micro-batches."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import tree
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter, can_convert_arrays
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from torch import Tensor

from treadle.engine.data import ShardFilter, length_of, own_share
from treadle.errors import DimensionError, InputError

Batch = tuple[Any, tuple[Any, Any]]
"""(inputs, (target, sample weight))"""

_SMALL_BATCH_BYTES = 2**16
_SMALL_BATCHES_PER_GATHER = 64


class Feed:
    """Batches for one `fit`, `evaluate` or `predict`. Arrays are batched and shuffled here; other data comes batched.

    Args:
        steps: Batches per epoch. If given, each epoch resumes where the previous one stopped.
        transform: Applied to each batch.
        whole: For a model's own step. A batch's inputs are then all its data, as Keras would pass it to that step.

    Attributes:
        in_memory: Whether the data is NumPy arrays or tensors, so that reading it runs no user code.
        small_batches: Whether slicing a batch is cheaper than receiving it from a prefetch thread.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int,
        steps: int | None,
        shuffle: bool | str = False,
        class_weight: Mapping[int, float] | None = None,
        transform: Callable[[Batch], Batch] = lambda batch: batch,
        whole: bool = False,
    ) -> None:
        steps = None if steps == -1 else steps  # In Keras, both -1 and None mean all the data.
        if steps is not None and steps < 1:
            raise DimensionError(f"the number of steps is {steps}; use 1 or more, or None for all the data")
        self._steps = steps
        self._transform = transform
        self.whole = whole
        self._class_weight = None
        self._iterator: Iterator[Any] | None = None
        self._consumed = 0
        self._read_ahead = False
        self.in_memory = self.small_batches = False
        self._adapter = DataAdapter()
        self._py_dataset = x if isinstance(x, keras.utils.PyDataset) else None
        self._make_iterable: Callable[[], Iterable[Any]]
        if can_convert_arrays((x, y, sample_weight)):
            arrays = ArrayDataAdapter(x, y, sample_weight, batch_size, shuffle=shuffle, class_weight=class_weight)
            leaves = [leaf for leaf in tree.flatten(arrays._inputs) if leaf is not None]
            self.in_memory = all(isinstance(leaf, (np.ndarray, Tensor)) for leaf in leaves)
            if self.in_memory:
                self.small_batches = sum(leaf[:batch_size].nbytes for leaf in leaves) <= _SMALL_BATCH_BYTES
                per_gather = _SMALL_BATCHES_PER_GATHER if self.small_batches and shuffle != "batch" else 1
                self._adapter, self._make_iterable = _array_batches(
                    arrays, batch_size, shuffle, per_gather, lambda: self._read_ahead
                )
            else:
                self._adapter, self._make_iterable = arrays, arrays.get_torch_dataloader
            self._length = arrays.num_batches
            return
        if isinstance(x, (str, list, tuple, Mapping)) or can_convert_arrays(x):
            raise InputError("x, y or sample_weight holds something other than arrays; convert it to NumPy")
        if y is not None or sample_weight is not None:
            raise InputError(f"a {type(x).__name__} must yield its own targets and sample weights; leave out y")
        self._class_weight = class_weight
        if self._py_dataset is not None or data_adapters.is_tf_dataset(x) or not isinstance(x, Iterable):
            shuffled = shuffle and self._py_dataset is not None and x.num_batches is not None
            self._adapter = data_adapters.get_data_adapter(x, shuffle=shuffled)
            self._make_iterable, self._length = self._adapter.get_numpy_iterator, self._adapter.num_batches
        else:
            self._make_iterable, self._length = lambda: x, length_of(x)

    @property
    def num_batches(self) -> int | None:
        return self._steps or self._length

    @cached_property
    def first_batch(self) -> Batch:
        """The first batch, for building the model. It is not consumed: the first epoch yields it too."""
        # Index a PyDataset directly. Iterating would start workers, whose prefetched batches would leak into epoch 1.
        dataset = self._py_dataset
        source = self._make_iterable() if dataset is None else map(dataset.__getitem__, range(self._length != 0))
        for batch in itertools.islice(source, 1):
            if dataset is None and isinstance(source, Iterator) and source is self._make_iterable():
                self._iterator = itertools.chain([batch], source)
            self._adapter.on_epoch_end()  # As Keras does before its first epoch. This advances the shuffle order.
            return self._standardize(batch)
        raise DimensionError("the data is empty")

    @contextmanager
    def epoch(
        self, shard_filter: ShardFilter | None = None, replicas: int = 1, *, no_callbacks: bool = False
    ) -> Iterator[Iterator[Batch | None]]:
        """Yield an epoch's batches, None where another rank reads one. `no_callbacks`: no callback runs mid-epoch."""
        self._read_ahead = no_callbacks and self._steps is None
        # With `steps`, one iterator spans epochs, so a batch's index gives its rank only if `replicas` divides `steps`.
        shard_filter = None if (self._steps or 0) % replicas else shard_filter
        if shard_filter is not None and self._py_dataset is not None:
            self._adapter.py_dataset, self._adapter.enqueuer = _BatchIndices(self._py_dataset), None
        self._adapter.on_epoch_begin()
        try:
            yield (None if batch is None else self._standardize(batch) for batch in self._next_epoch(shard_filter))
        finally:
            self._adapter.on_epoch_end()
            if self._steps is None or self._consumed == self._length:
                self.rewind()

    def rewind(self) -> None:
        """Make the next epoch start from the first batch, if the data can be restarted."""
        if self._consumed:
            self._iterator, self._consumed = None, 0

    def _sharded(self, shard_filter: ShardFilter | None) -> Iterable[Any]:
        if shard_filter is None or (dataset := self._py_dataset) is None:
            return own_share(self._make_iterable(), shard_filter)
        indices = enumerate(self._adapter.get_numpy_iterator())
        return (dataset[int(index)] if shard_filter(step) else None for step, (index,) in indices)

    def _next_epoch(self, shard_filter: ShardFilter | None) -> Iterator[Any]:
        self._iterator = self._iterator or iter(self._sharded(shard_filter))
        count = 0
        for batch in itertools.islice(self._iterator, self._steps):
            count += 1
            self._consumed += 1
            yield batch
        if count < (self._steps or 1):
            self._iterator, self._consumed = None, 0
            warnings.warn(f"Your input ran out of data after {count} batches of this epoch.", stacklevel=1)

    def _standardize(self, batch: Any) -> Batch:
        if isinstance(batch, _ArrayBatch):
            x, y, sample_weight = batch
        else:
            batch = tree.map_structure(_as_array, dict(batch) if isinstance(batch, Mapping) else batch)
            if self.whole and self._class_weight is None:
                return batch, (None, None)
            x, y, sample_weight = unpack(batch, self._class_weight)
        if self.whole:
            return keras.utils.pack_x_y_sample_weight(x, y, sample_weight), (None, None)
        return self._transform((x, (y, sample_weight)))


def unpack(batch: Any, class_weight: Mapping[int, float] | None) -> tuple[Any, Any, Any]:
    """Return a batch's inputs, target and sample weights, with `class_weight` converted to sample weights."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if class_weight is None:
        return x, y, sample_weight
    if sample_weight is not None or tree.is_nested(y):
        raise InputError("class_weight needs batches with one target and no sample weights")
    return x, y, class_weight_to_sample_weights(y, class_weight)


class _BatchIndices(keras.utils.PyDataset):
    """Wraps a PyDataset and returns batch indices, so that Keras shuffles and calls the hooks but loads no batch."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset
        self.on_epoch_begin, self.on_epoch_end = dataset.on_epoch_begin, dataset.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        return np.array(index)


class _ArrayBatch(tuple[Any, ...]):
    """(inputs, target, sample weights) sliced from in-memory arrays. The type tells `Feed` to skip converting it."""


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor) or not hasattr(leaf, "__array__") else np.asarray(leaf)


def _array_batches(
    arrays: Any, size: int, shuffle: bool | str, per_gather: int, read_ahead: Callable[[], bool]
) -> tuple[Any, Callable[[], Iterable[Any]]]:
    """Return the Keras adapter that tracks the shuffle order, and a function that returns one epoch's batches.

    While `read_ahead()` is true, no callback can edit the arrays, so `per_gather` batches are gathered at once.
    """
    # Take only indices from Keras, because its loader is as slow as a small model's step and casts float64 to float32.
    placeholder = np.empty((arrays._num_samples, 0), "float32")
    order = ArrayDataAdapter(placeholder, batch_size=size * per_gather, shuffle=shuffle)
    parts = keras.utils.unpack_x_y_sample_weight(arrays._inputs)

    def take(part: Any, rows: Any) -> Any:
        if type(part) is np.ndarray and part.flags.c_contiguous and not isinstance(rows, slice):
            return part.take(rows, 0)  # Several times as fast as fancy indexing when rows are short.
        if isinstance(part, (np.ndarray, Tensor)):
            return part[rows]
        return part and tree.map_structure(lambda leaf: take(leaf, rows), part)

    def split(part: Any, slices: list[slice]) -> Iterable[Any]:
        if part is None:
            return [None] * len(slices)
        return map(part.__getitem__ if isinstance(part, np.ndarray) else partial(take, part), slices)

    def batches() -> Iterator[Any]:
        for indices in order.get_torch_dataloader().batch_sampler:
            rows = np.array(indices)
            slices = [slice(start, start + size) for start in range(0, len(rows), size)]
            if read_ahead():
                yield from map(_ArrayBatch, zip(*(split(take(part, rows), slices) for part in parts), strict=True))
            else:
                yield from (_ArrayBatch(take(part, rows[span]) for part in parts) for span in slices)

    return order, batches
