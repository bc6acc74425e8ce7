"""`tf.data.Dataset`, over data in memory and generators."""

import builtins
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import optree
import torch
from torch import Tensor

from treadle.compat import seeds
from treadle.compat.dtypes import TensorSpec
from treadle.compat.names import export, missing_message, provide
from treadle.compat.replicas.lockstep import current_replica
from treadle.compat.tensors import convert, convert_to_spec
from treadle.compat.tracing import Trace, activated
from treadle.errors import DimensionError, InputError
from treadle.ipu.pipeline_stage import IN_SCOPE

AUTOTUNE = provide(-1, "tf.data.AUTOTUNE", "tf.data.experimental.AUTOTUNE")
INFINITE = provide(-1, "tf.data.INFINITE_CARDINALITY", "tf.data.experimental.INFINITE_CARDINALITY")
UNKNOWN = provide(-2, "tf.data.UNKNOWN_CARDINALITY", "tf.data.experimental.UNKNOWN_CARDINALITY")

_END = object()


@export("tf.errors.OutOfRangeError")
class OutOfRangeError(Exception):
    pass


def _map_tensors(function: Callable[..., Any], *elements: Any) -> Any:
    """Map over the tensors of dataset elements. As in `tf.data`, tuples and dicts nest, but a list is one tensor."""
    return optree.tree_map(function, *elements, is_leaf=lambda part: isinstance(part, list))


def _call_with(function: Callable[..., Any], element: Any) -> Any:
    return function(*element) if type(element) is tuple else function(element)


class _DatasetMeta(type):
    """Gives missing class attributes, such as `Dataset.list_files`, an error that points to the porting guide."""

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(missing_message("tensorflow.data.Dataset", name, vars(cls)))


@export("tf.data.Iterator")
class DatasetIterator(Iterator[Any]):
    """Runs the input pipeline on the CPU, and moves each element to Keras's device."""

    def __init__(self, dataset: "Dataset", *, is_infeed: bool) -> None:
        self._elements = dataset._iterate()
        self._source = dataset if current_replica() else self
        """What the replicas must agree on. An iterator that each makes for itself stands for replica 0's."""
        self.is_infeed = is_infeed
        """An infeed gives each replica its own element. Any other iterator is read on the host, once for all."""

    def __next__(self) -> Any:
        if replica := current_replica():
            element = replica.collective("a dataset's next element", None, self._deal, id(self._source))
        else:
            element = self._read()
        if element is _END:
            raise StopIteration
        return element

    def get_next(self) -> Any:
        if (element := next(self, _END)) is _END:
            raise OutOfRangeError("the dataset has no more elements")
        return element

    def _deal(self, replicas: list[None]) -> list[Any]:
        """Return an element for each replica. The data ends for all as soon as it does not go round."""
        elements = [self._read() for _ in replicas] if self.is_infeed else [self._read()] * len(replicas)
        return [_END] * len(replicas) if elements[-1] is _END else elements

    def _read(self) -> Any:
        with keras.device("cpu"), seeds.graph_mode(), activated(None), torch.no_grad():
            element = next(self._elements, _END)
        return element if element is _END else _map_tensors(convert, element)


@export("tf.data.Dataset")
class Dataset(metaclass=_DatasetMeta):
    """A lazy pipeline that runs on the thread that iterates over it, which in `fit` is the infeed's thread.

    So `num_parallel_calls`, `deterministic` and `prefetch` are accepted, and have no effect.

    Args:
        size: The number of elements: `math.inf` for an endless dataset, and NaN if it is unknown.
    """

    def __init__(self, make_iterable: Callable[[], Iterable[Any]], size: float) -> None:
        self._make_iterable = make_iterable
        self._size = size

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(missing_message("tensorflow.data.Dataset", name, vars(Dataset)))

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self, is_infeed=IN_SCOPE.get())

    def __len__(self) -> int:
        if not math.isfinite(self._size):
            raise TypeError(f"the dataset's length is {'infinite' if math.isinf(self._size) else 'unknown'}")
        return int(self._size)

    def __bool__(self) -> bool:
        return True

    def cardinality(self) -> Tensor:
        size = self._size
        return convert(UNKNOWN if math.isnan(size) else INFINITE if math.isinf(size) else int(size), "int64")

    def as_numpy_iterator(self) -> Iterator[Any]:
        return (_map_tensors(lambda tensor: np.array(tensor)[()], element) for element in self)

    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        element = _on_host(tensors)
        return Dataset(lambda: [element], 1)

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        batched = _on_host(tensors)
        return Dataset(lambda: _slices(batched), _count_slices(batched))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Iterable[Any] | None = None,
        output_signature: Any = None,
    ) -> "Dataset":
        if not callable(generator) or (output_types is None) == (output_signature is None):
            raise TypeError("from_generator takes a function, and either output_signature or output_types")
        if output_signature is None:
            types, structure = optree.tree_flatten(output_types)
            shapes = [None] * len(types) if output_shapes is None else structure.flatten_up_to(output_shapes)
            output_signature = structure.unflatten(builtins.map(TensorSpec, shapes, types))
        values = [np.array(convert(x)) if isinstance(x, Tensor) else x for x in args or ()]

        def convert_element(element: Any) -> Any:
            element = tuple(element) if isinstance(output_signature, tuple) and type(element) is list else element
            return optree.tree_map(lambda spec, value: convert_to_spec(value, spec), output_signature, element)

        return Dataset(lambda: builtins.map(convert_element, generator(*values)), math.nan)

    @staticmethod
    def range(*args: Any, output_type: Any = "int64") -> "Dataset":
        numbers = builtins.range(*args)
        return Dataset(lambda: (convert(number, output_type) for number in numbers), len(numbers))

    @staticmethod
    def zip(datasets: Any) -> "Dataset":
        parts, structure = optree.tree_flatten(datasets)
        sizes = [part._size for part in parts]

        def generate() -> Iterator[Any]:
            return builtins.map(structure.unflatten, builtins.zip(*(part._iterate() for part in parts), strict=False))

        return Dataset(generate, math.nan if any(builtins.map(math.isnan, sizes)) else min(sizes))

    def map(self, map_func: Callable[..., Any], num_parallel_calls: Any = None, deterministic: Any = None) -> "Dataset":
        traced = Trace(map_func, "Dataset.map")

        def apply(element: Any) -> Any:
            result = _call_with(traced, element)
            return _map_tensors(convert, tuple(result) if isinstance(result, list) else result)

        return Dataset(lambda: builtins.map(apply, self._iterate()), self._size)

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        traced = Trace(predicate, "Dataset.filter")
        return Dataset(lambda: (element for element in self._iterate() if _call_with(traced, element)), math.nan)

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        traced = Trace(map_func, "Dataset.flat_map")
        return Dataset(
            lambda: (x for element in self._iterate() for x in _call_with(traced, element)._iterate()), math.nan
        )

    def batch(
        self, batch_size: int, drop_remainder: bool = False, num_parallel_calls: Any = None, deterministic: Any = None
    ) -> "Dataset":
        size = _positive(batch_size, "batch_size")

        def generate() -> Iterator[Any]:
            elements = self._iterate()
            while (chunk := list(itertools.islice(elements, size))) and not (drop_remainder and len(chunk) < size):
                yield _map_tensors(_stack, *chunk)

        return Dataset(generate, float((np.floor if drop_remainder else np.ceil)(self._size / size)))

    def unbatch(self) -> "Dataset":
        return Dataset(lambda: itertools.chain.from_iterable(builtins.map(_slices, self._iterate())), math.nan)

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: Any = None) -> "Dataset":
        size = _positive(buffer_size, "buffer_size")
        streams = seeds.shuffle_streams(seed, reshuffle=reshuffle_each_iteration is not False)

        def generate() -> Iterator[Any]:
            words, elements = next(streams).each_word(), self._iterate()
            buffer, start = list(itertools.islice(elements, size)), 0
            while start < len(buffer):
                index = start + next(words) % (len(buffer) - start)
                chosen, buffer[index], buffer[start] = buffer[index], buffer[start], None
                if (start := start + 1) == size:  # Drop the used places in bulk, because a deque is slow to index.
                    buffer, start = buffer[size:], 0
                yield chosen
                buffer.extend(itertools.islice(elements, 1))

        return Dataset(generate, self._size)

    def repeat(self, count: int | None = None) -> "Dataset":
        times = math.inf if count is None or count < 0 else int(count)

        def generate() -> Iterator[Any]:
            for _ in itertools.takewhile(lambda done: done < times, itertools.count()):
                element = _END
                for element in self._iterate():
                    yield element
                if element is _END:
                    return

        if 0 in (times, self._size):
            return Dataset(generate, 0)
        return Dataset(generate, times if math.isinf(times) else times * self._size)

    def take(self, count: int) -> "Dataset":
        if count < 0:
            return self
        return Dataset(lambda: itertools.islice(self._iterate(), int(count)), float(np.minimum(self._size, int(count))))

    def skip(self, count: int) -> "Dataset":
        if count < 0:
            return Dataset(tuple, 0)
        size = float(np.maximum(self._size - int(count), 0))
        return Dataset(lambda: itertools.islice(self._iterate(), int(count), None), size)

    def shard(self, num_shards: int, index: int) -> "Dataset":
        if not 0 <= index < num_shards:
            raise InputError(f"shard has index={index}; use 0 to {num_shards - 1}")
        size = float(np.ceil((self._size - index) / num_shards))
        return Dataset(lambda: itertools.islice(self._iterate(), index, None, num_shards), size)

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        size = math.inf if math.inf in (self._size, dataset._size) else self._size + dataset._size
        return Dataset(lambda: itertools.chain(self._iterate(), dataset._iterate()), size)

    def enumerate(self, start: int = 0) -> "Dataset":
        numbers = Dataset(lambda: (convert(number, "int64") for number in itertools.count(start)), math.inf)
        return Dataset.zip((numbers, self))

    def cache(self, filename: str = "") -> "Dataset":
        """Cache the elements in memory, ignoring `filename`. An iteration that stops early caches nothing."""
        complete: list[list[Any]] = []

        def fill() -> Iterator[Any]:
            seen = []
            for element in self._iterate():
                seen.append(element)
                yield element
            complete[:] = [seen]

        return Dataset(lambda: complete[0] if complete else fill(), self._size)

    def prefetch(self, buffer_size: int) -> "Dataset":
        return self

    def apply(self, transformation_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        return transformation_func(self)

    @functools.cached_property
    def element_spec(self) -> Any:
        """The shapes and dtypes of the first element. Finding them runs the pipeline for that one element."""
        first = DatasetIterator(self, is_infeed=False).get_next()
        return _map_tensors(lambda tensor: TensorSpec(tensor.shape, tensor.dtype), first)

    def _iterate(self) -> Iterator[Any]:
        return iter(self._make_iterable())


provide(Dataset.cardinality, "tf.data.experimental.cardinality")


def _on_host(tensors: Any) -> Any:
    with keras.device("cpu"):
        return _map_tensors(convert, tensors)


def _count_slices(batched: Any) -> int:
    shapes = [tuple(leaf.shape) for leaf in optree.tree_leaves(batched)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise DimensionError(f"tensors to slice need a first axis of one size; found the shapes {shapes}")
    return shapes[0][0]


def _slices(batched: Any) -> Iterator[Any]:
    leaves, structure = optree.tree_flatten(batched)
    return (structure.unflatten([leaf[row] for leaf in leaves]) for row in range(_count_slices(batched)))


def _stack(*tensors: Tensor) -> Tensor:
    try:
        return torch.stack(tensors)
    except RuntimeError as error:
        raise DimensionError(f"the elements of a batch need one shape: {error}") from None


def _positive(value: Any, name: str) -> int:
    if value < 1:
        raise InputError(f"{name}={value} is not valid; use 1 or more")
    return int(value)
