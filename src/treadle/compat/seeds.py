"""`tf.random.set_seed`: which stream each random operation reads, and so which weights a seed gives."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.torch.ops.core import get_device
from keras.src.initializers import random_initializers
from keras.src.random import seed_generator
from torch import Tensor

from treadle.compat.dtypes import to_torch
from treadle.compat.names import export, provide
from treadle.compat.philox import BLOCKS_PER_VALUE, Stream
from treadle.compat.tensors import convert
from treadle.engine.core import active_frame
from treadle.engine.distributed import world_group

_LARGEST = 2**31 - 1
_DEFAULT_SEED = 87654321  # TensorFlow's, for an operation that has a seed when the program has none.
_TRACED = ContextVar("in code that TensorFlow would trace", default=False)


@dataclass
class _Seeded:
    seed: int | None = None
    operations: random.Random = field(default_factory=random.Random)
    layers: random.Random = field(default_factory=random.Random)
    used: Counter[object] = field(default_factory=Counter)
    """The blocks that the operations with a seed of their own have passed."""


_state = _Seeded()
_unseeded = random.Random()


def agree() -> None:
    """Have all processes of a job shuffle alike when no seed is set, since each takes its share by place."""
    _unseeded.seed(world_group().from_rank_zero(lambda: _unseeded.getrandbits(64)))


def shuffle_key(own: int | None) -> object:
    return next_seeds(own) or _unseeded.getrandbits(64)


@export("tf.random.set_seed")
def set_seed(seed: int | None) -> None:
    """As in TensorFlow, the generators of Python and NumPy are left alone."""
    global _state
    seed = None if seed is None else int(seed)
    _state = _Seeded(seed, random.Random(seed), random.Random(seed))
    torch.seed() if seed is None else torch.manual_seed(seed)
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, None)


@export("keras.utils.set_random_seed")
def set_random_seed(seed: int, *, _keras: Any = keras.utils.set_random_seed) -> None:
    _keras(seed)
    set_seed(seed)


def next_seeds(own: int | None = None) -> tuple[int, int] | None:
    """Return the two seeds of the operation that is being made, or None if it is not to repeat."""
    if _state.seed is None:
        return None if own is None else (_DEFAULT_SEED, own % _LARGEST)
    if own is None:
        own = int(torch.randint(_LARGEST, ())) if _TRACED.get() else _state.operations.randint(0, _LARGEST)
    seeds = _state.seed % _LARGEST, own % _LARGEST
    return (0, _LARGEST) if seeds == (0, 0) else seeds


@contextmanager
def traced() -> Iterator[None]:
    """A graph's operations have seeds of another kind, so they must not move the stream of initial weights."""
    token = _TRACED.set(True)
    try:
        yield
    finally:
        _TRACED.reset(token)


def operation_stream(kind: object, count: int, own: int | None) -> Stream | None:
    """Return what an operation reads for `count` values, or None for torch's generator, which the engine keys."""
    if active_frame() or in_symbolic_scope() or (_TRACED.get() and own is None) or not (seeds := next_seeds(own)):
        return None
    if own is None:
        return Stream(*seeds)
    start = _state.used[kind, seeds]
    _state.used[kind, seeds] += count * BLOCKS_PER_VALUE
    return Stream(*seeds, start)


def draw(kind: str, stream: Stream | None, shape: Sequence[int], dtype: Any) -> Tensor:
    """Return standard values of the kind `uniform`, `normal` or `truncated_normal`."""
    dtype, device = to_torch(dtype), get_device()
    if stream is not None:
        options = {"half": dtype == torch.float16} if kind == "uniform" else {}
        return convert(getattr(stream, kind)(math.prod(shape), **options), dtype).reshape(tuple(shape))
    if kind != "truncated_normal":
        return (torch.rand if kind == "uniform" else torch.randn)(tuple(shape), dtype=dtype, device=device)
    within = (2 * torch.rand(tuple(shape), device=device) - 1) * math.erf(math.sqrt(2))
    return (within.erfinv() * math.sqrt(2)).to(dtype)


def _initial(kind: str, shape: Sequence[int], dtype: Any, seed: Any) -> Tensor:
    if isinstance(seed, keras.random.SeedGenerator):
        stream = Stream.stateless(*seed.next().tolist())
    elif seed is not None:
        stream = Stream.stateless(seed, 0)
    elif _state.seed is None or in_symbolic_scope():
        stream = None
    else:
        # Keras makes weights outside the graph, also when a traced function is the first to call a layer.
        token = _TRACED.set(False)
        stream = Stream(*next_seeds() or (0, 0))
        _TRACED.reset(token)
    return draw(kind, stream, shape, dtype or keras.config.floatx())


def _bell(kind: str) -> Any:
    return lambda shape, mean=0.0, stddev=1.0, dtype=None, seed=None: _initial(kind, shape, dtype, seed) * stddev + mean


def _flat(shape: Sequence[int], minval: float, maxval: float, dtype: Any, seed: Any) -> Tensor:
    return _initial("uniform", shape, dtype, seed) * (maxval - minval) + minval


# Keras 3 gives an initializer a seed when it is made. In Keras 2 one without a seed draws anew at each call.
random_initializers.random = SimpleNamespace(
    SeedGenerator=keras.random.SeedGenerator,
    make_default_seed=lambda: None,
    normal=_bell("normal"),
    truncated_normal=_bell("truncated_normal"),
    uniform=_flat,
)
seed_generator.make_default_seed = lambda: _state.layers.randint(1, 10**9)

for _name in ("random_normal", "random_uniform", "zeros", "ones", "constant"):
    provide(getattr(keras.initializers, _name), f"tf.{_name}_initializer")
