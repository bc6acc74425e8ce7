"""`tf.random.set_seed` and TensorFlow's seeding rules, so that a seed gives the same initial weights as TensorFlow."""

import itertools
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

_MAX_INT32 = 2**31 - 1
_DEFAULT_SEED = 87654321  # The global seed that TensorFlow assumes if only an operation's seed is given.
_GRAPH_MODE = ContextVar("in code that TensorFlow would trace", default=False)


@dataclass
class _SeedState:
    seed: int | None = None
    operations: random.Random = field(default_factory=random.Random)
    layers: random.Random = field(default_factory=random.Random)
    used: Counter[object] = field(default_factory=Counter)
    """The Philox blocks consumed so far by each operation that has an explicit seed."""


_state = _SeedState()
_unseeded_rng = random.Random()


def sync_unseeded_shuffles() -> None:
    """Give all ranks the same unseeded shuffle order, because each rank picks its batches by their position in it."""
    _unseeded_rng.seed(world_group().from_rank_zero(lambda: _unseeded_rng.getrandbits(64)))


def shuffle_streams(op_seed: int | None, *, reshuffle: bool) -> Iterator[Stream]:
    """Return the stream for each iteration of a shuffled dataset. The first stream's words are the others' seeds."""
    first = Stream(*next_seeds(op_seed) or (_unseeded_rng.getrandbits(64), 0))
    words = first.each_word()
    return map(Stream, words, words) if reshuffle else itertools.repeat(first)


@export("tf.random.set_seed")
def set_seed(seed: int | None) -> None:
    """Set the global seed, and torch's. As in TensorFlow, Python's and NumPy's generators are not seeded."""
    global _state
    seed = None if seed is None else int(seed)
    _state = _SeedState(seed, random.Random(seed), random.Random(seed))
    torch.seed() if seed is None else torch.manual_seed(seed)
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, None)


@export("keras.utils.set_random_seed")
def set_random_seed(seed: int, *, _keras3: Any = keras.utils.set_random_seed) -> None:
    _keras3(seed)
    set_seed(seed)


def next_seeds(op_seed: int | None = None) -> tuple[int, int] | None:
    """Return (global seed, operation seed) for a new random operation, or None if it is unseeded."""
    if _state.seed is None:
        return None if op_seed is None else (_DEFAULT_SEED, op_seed % _MAX_INT32)
    if op_seed is None:
        op_seed = int(torch.randint(_MAX_INT32, ())) if _GRAPH_MODE.get() else _state.operations.randint(0, _MAX_INT32)
    seeds = _state.seed % _MAX_INT32, op_seed % _MAX_INT32
    return (0, _MAX_INT32) if seeds == (0, 0) else seeds


@contextmanager
def graph_mode(enabled: bool = True) -> Iterator[None]:
    """Mark code that TensorFlow would trace. Its random operations must not use up the eager operations' seeds."""
    token = _GRAPH_MODE.set(enabled)
    try:
        yield
    finally:
        _GRAPH_MODE.reset(token)


def is_eager() -> bool:
    """Whether TensorFlow would run the calling code eagerly, and under a global seed."""
    return _state.seed is not None and not (active_frame() or in_symbolic_scope() or _GRAPH_MODE.get())


def operation_stream(
    kind: object, count: int, op_seed: int | None, blocks_per_value: float = BLOCKS_PER_VALUE
) -> Stream | None:
    """Return the Philox stream for `count` values, or None to use torch's generator, which the engine seeds."""
    uses_torch = active_frame() or in_symbolic_scope() or (_GRAPH_MODE.get() and op_seed is None)
    if uses_torch or not (seeds := next_seeds(op_seed)):
        return None
    if op_seed is None:
        return Stream(*seeds)
    start = _state.used[kind, seeds]
    _state.used[kind, seeds] += math.ceil(count * blocks_per_value)
    return Stream(*seeds, start)


def sample(kind: str, stream: Stream | None, shape: Sequence[int], dtype: Any) -> Tensor:
    """Sample the standard `uniform`, `normal` or `truncated_normal` distribution, as `kind` says."""
    dtype, device = to_torch(dtype), get_device()
    if stream is not None:
        bits = 52 if dtype == torch.float64 else 10 if (dtype, kind) == (torch.float16, "uniform") else 23
        bits = 7 if (dtype, kind) == (torch.bfloat16, "uniform") else bits
        return convert(getattr(stream, kind)(math.prod(shape), bits), dtype).reshape(tuple(shape))
    if kind != "truncated_normal":
        return (torch.rand if kind == "uniform" else torch.randn)(tuple(shape), dtype=dtype, device=device)
    uniform = (2 * torch.rand(tuple(shape), device=device) - 1) * math.erf(math.sqrt(2))
    return (uniform.erfinv() * math.sqrt(2)).to(dtype)


def _initial(kind: str, shape: Sequence[int], dtype: Any, seed: Any) -> Tensor:
    if isinstance(seed, keras.random.SeedGenerator):
        stream = Stream.stateless(*seed.next().tolist())
    elif seed is not None:
        stream = Stream.stateless(seed, 0)
    elif _state.seed is None or in_symbolic_scope():
        stream = None
    else:
        # Keras creates weights eagerly, even when a `tf.function` is the first to call a layer.
        with graph_mode(False):
            stream = Stream(*next_seeds() or (0, 0))
    return sample(kind, stream, shape, dtype or keras.config.floatx())


def _normal_initializer(kind: str) -> Any:
    return lambda shape, mean=0.0, stddev=1.0, dtype=None, seed=None: _initial(kind, shape, dtype, seed) * stddev + mean


def _uniform_initializer(shape: Sequence[int], minval: float, maxval: float, dtype: Any, seed: Any) -> Tensor:
    return _initial("uniform", shape, dtype, seed) * (maxval - minval) + minval


# Make an unseeded initializer give new values on each call, as in Keras 2. Keras 3 fixes its seed at creation.
random_initializers.random = SimpleNamespace(
    SeedGenerator=keras.random.SeedGenerator,
    make_default_seed=lambda: None,
    normal=_normal_initializer("normal"),
    truncated_normal=_normal_initializer("truncated_normal"),
    uniform=_uniform_initializer,
)
seed_generator.make_default_seed = lambda: _state.layers.randint(1, 10**9)

for _name in ("random_normal", "random_uniform", "zeros", "ones", "constant"):
    provide(getattr(keras.initializers, _name), f"tf.{_name}_initializer")
