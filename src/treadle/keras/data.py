"""The data that `fit`, `evaluate` and `predict` take, as epochs of engine micro-batches."""

import itertools
import math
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

_LIGHT_BYTES = 2**16
_LIGHT_BATCHES = 64


class Feed:
    """Arrays are cut into batches of `batch_size`, and shuffled as Keras would. Any other data brings its own.

    Args:
        steps: Batches in an epoch. The next epoch then goes on where this one stopped.
        adapt: Applied to each batch.

    Attributes:
        in_memory: Whether the data is NumPy arrays or tensors, so that reading it runs none of the user's code.
        light: Whether cutting a batch costs less than taking it from another thread.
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
        adapt: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> None:
        steps = None if steps == -1 else steps  # Keras takes either for all the data.
        if steps is not None and steps < 1:
            raise DimensionError(f"the number of steps is {steps}; use 1 or more, or None for all the data")
        self._steps = steps
        self._adapt = adapt
        self._class_weight = None
        self._current: Iterator[Any] | None = None
        self._taken = 0
        self._ahead = False
        self.in_memory = self.light = False
        self._hooks = DataAdapter()
        self._indexed = x if isinstance(x, keras.utils.PyDataset) else None
        self._open: Callable[[], Iterable[Any]]
        if can_convert_arrays((x, y, sample_weight)):
            arrays = ArrayDataAdapter(x, y, sample_weight, batch_size, shuffle=shuffle, class_weight=class_weight)
            leaves = [leaf for leaf in tree.flatten(arrays._inputs) if leaf is not None]
            self.in_memory = all(isinstance(leaf, (np.ndarray, Tensor)) for leaf in leaves)
            if self.in_memory:
                self.light = sum(leaf[:batch_size].nbytes for leaf in leaves) <= _LIGHT_BYTES
                together = _LIGHT_BATCHES if self.light and shuffle != "batch" else 1
                self._hooks, self._open = _array_batches(arrays, batch_size, shuffle, together, lambda: self._ahead)
            else:
                self._hooks, self._open = arrays, arrays.get_torch_dataloader
            self._length = arrays.num_batches
            return
        if isinstance(x, (str, list, tuple, Mapping)) or can_convert_arrays(x):
            raise InputError("x, y or sample_weight holds something other than arrays; convert it to NumPy")
        if y is not None or sample_weight is not None:
            raise InputError(f"a {type(x).__name__} must yield its own targets and sample weights; leave out y")
        self._class_weight = class_weight
        if self._indexed is not None or data_adapters.is_tf_dataset(x) or not isinstance(x, Iterable):
            shuffled = shuffle and self._indexed is not None and x.num_batches is not None
            self._hooks = data_adapters.get_data_adapter(x, shuffle=shuffled)
            self._open, self._length = self._hooks.get_numpy_iterator, self._hooks.num_batches
        else:
            self._open, self._length = lambda: x, length_of(x)

    @property
    def batches(self) -> int | None:
        """Batches in an epoch, if that is known."""
        return self._steps or self._length

    @cached_property
    def first(self) -> Batch:
        """A batch to take the shapes from. The first epoch still yields it."""
        # A PyDataset's workers would keep what they read ahead, and start the first epoch with it.
        source = self._open() if self._indexed is None else map(self._indexed.__getitem__, range(self._length != 0))
        for batch in itertools.islice(source, 1):
            if self._indexed is None and isinstance(source, Iterator) and source is self._open():
                self._current = itertools.chain([batch], source)
            self._hooks.on_epoch_end()  # Keras does so too before its first epoch, and it moves the shuffle on.
            return self._standard(batch)
        raise DimensionError("the data is empty")

    @contextmanager
    def epoch(
        self, reads: ShardFilter | None = None, replicas: int = 1, *, undisturbed: bool = False
    ) -> Iterator[Iterator[Batch | None]]:
        """A batch that is for another process may come as None. An `undisturbed` epoch runs no callback's code."""
        self._ahead = undisturbed and self._steps is None
        # A pass over the data that runs on into the next epoch would change hands, unless epochs are whole micro-steps.
        reads = None if (self._steps or 0) % replicas else reads
        if reads is not None and self._indexed is not None:
            self._hooks.py_dataset, self._hooks.enqueuer = _Numbers(self._indexed), None
        self._hooks.on_epoch_begin()
        try:
            yield (None if batch is None else self._standard(batch) for batch in self._read_epoch(reads))
        finally:
            self._hooks.on_epoch_end()
            if self._steps is None or self._taken == self._length:
                self.rewind()

    def rewind(self) -> None:
        """Have the next epoch start at the beginning, if the data can."""
        if self._taken:
            self._current, self._taken = None, 0

    def _open_share(self, reads: ShardFilter | None) -> Iterable[Any]:
        if reads is None or (indexed := self._indexed) is None:
            return own_share(self._open(), reads)
        numbers = enumerate(self._hooks.get_numpy_iterator())
        return (indexed[int(number)] if reads(place) else None for place, (number,) in numbers)

    def _read_epoch(self, reads: ShardFilter | None) -> Iterator[Any]:
        self._current = self._current or iter(self._open_share(reads))
        count = 0
        for batch in itertools.islice(self._current, self._steps):
            count += 1
            self._taken += 1
            yield batch
        if count < (self._steps or 1):
            self._current, self._taken = None, 0
            warnings.warn(f"Your input ran out of data after {count} batches of this epoch.", stacklevel=1)

    def _standard(self, batch: Any) -> Batch:
        if isinstance(batch, _Sliced):
            x, y, sample_weight = batch
        else:
            batch = tree.map_structure(_as_array, dict(batch) if isinstance(batch, Mapping) else batch)
            x, y, sample_weight = unpack(batch, self._class_weight)
        return self._adapt((x, (y, sample_weight)))


def unpack(batch: Any, class_weight: Mapping[int, float] | None) -> tuple[Any, Any, Any]:
    """Return a batch's inputs, target and sample weights."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if class_weight is None:
        return x, y, sample_weight
    if sample_weight is not None or tree.is_nested(y):
        raise InputError("class_weight needs batches with one target and no sample weights")
    return x, y, class_weight_to_sample_weights(y, class_weight)


class _Numbers(keras.utils.PyDataset):
    """Stands in for a PyDataset, so that Keras gives the order and calls the hooks, but reads no batch."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset
        self.on_epoch_begin, self.on_epoch_end = dataset.on_epoch_begin, dataset.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> Any:
        return np.array(index)


class _Sliced(tuple[Any, ...]):
    """Inputs, target and sample weights that are known to hold nothing but arrays."""


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor) or not hasattr(leaf, "__array__") else np.asarray(leaf)


def _array_batches(
    arrays: Any, size: int, shuffle: bool | str, together: int, ahead: Callable[[], bool]
) -> tuple[Any, Callable[[], Iterable[Any]]]:
    """Return the adapter that counts the epochs, and a function that opens one.

    While nothing can change the arrays `ahead` of their use, `together` batches are gathered in one go.
    """
    # Only the order is left to Keras. Its loader costs as much as a small model's step, and narrows float64.
    order = ArrayDataAdapter(np.empty((arrays._num_samples, 0), "float32"), batch_size=size * together, shuffle=shuffle)
    parts = keras.utils.unpack_x_y_sample_weight(arrays._inputs)

    def take(part: Any, rows: Any) -> Any:
        if type(part) is np.ndarray and part.flags.c_contiguous and not isinstance(rows, slice):
            return part.take(rows, 0)  # Several times as fast as indexing, for short rows.
        if isinstance(part, (np.ndarray, Tensor)):
            return part[rows]
        return part and tree.map_structure(lambda leaf: take(leaf, rows), part)

    def pieces(part: Any, cuts: list[slice]) -> Iterable[Any]:
        if part is None:
            return [None] * len(cuts)
        return map(part.__getitem__ if isinstance(part, np.ndarray) else partial(take, part), cuts)

    def batches() -> Iterator[Any]:
        for indices in order.get_torch_dataloader().batch_sampler:
            rows = np.array(indices)
            cuts = [slice(start, start + size) for start in range(0, len(rows), size)]
            if ahead():
                yield from map(_Sliced, zip(*(pieces(take(part, rows), cuts) for part in parts), strict=True))
            else:
                yield from (_Sliced(take(part, rows[cut]) for part in parts) for cut in cuts)

    return order, batches


def micro_steps(batches: int | None, replicas: int) -> int | None:
    return None if batches is None else math.ceil(batches / replicas)
