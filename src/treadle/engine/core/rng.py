"""Random numbers as a pure function of a key, as in JAX.

While a pass runs, torch's random operators are computed from a counter-based hash of the pass's key,
the number of random calls before them, and each element's index. So a dropout mask is the same compiled or not
and on any device, and the global generator, which the user's data pipeline may be using on another
thread, is never touched.
"""

import hashlib
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.engine.core.torch_internals import TorchDispatchMode, takes_generator

aten = torch.ops.aten
_WORD = 0xFFFFFFFF


def make_key(seed: int, *position: object) -> Tensor:
    """Return an RNG key, two 32-bit words in an int64 tensor, hashed from the seed and a position such as the step."""
    digest = hashlib.blake2b(repr((seed, *position)).encode(), digest_size=8).digest()
    return torch.from_numpy(np.array(struct.unpack("<2I", digest), np.int64))  # `torch.tensor` takes twice as long.


def _mix(words: Tensor, salt: Tensor | int) -> Tensor:
    # Both multipliers are below 2**31, so that no product overflows an int64.
    words = ((words ^ (words >> 16)) * 0x21F0AAAD & _WORD) ^ salt
    words = (words ^ (words >> 15)) * 0x735A2D97 & _WORD
    return words ^ (words >> 15)


class KeyedRNG(TorchDispatchMode):
    """A dispatch mode that computes the random operators in its block from `key`.

    If a norm group spans processes, `part` is (samples on earlier processes, samples on this one). A random tensor
    whose first axis is a multiple of this process's samples then gets its slice of the values for the whole group.
    """

    supports_higher_order_operators = True

    def __new__(cls, *_: Any) -> "KeyedRNG":
        """Return the subclass that hides from Dynamo only if Dynamo is loaded, because importing it takes a second.

        torch hides a mode with `torch._dynamo.disable`, which is needed only if part of the model uses `torch.compile`.
        """
        return super().__new__(_DynamoSkippedRNG if "torch._dynamo" in sys.modules else KeyedRNG)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return cls.__name__ != "KeyedRNG"

    def __init__(self, key: Tensor, count: int = 0, part: tuple[int, int] = (0, 1)) -> None:
        super().__init__()
        self.key = key
        self.count = count
        self.part = part
        self.used = False
        self.seeded: torch.Generator | None = None
        """Replaces the key once the model has called `torch.manual_seed`, as it may to get the same noise each time."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()) or kwargs.get("generator"):
            return func(*args, **kwargs)
        operation = func.overloadpacket
        if self.seeded and takes_generator(operation):
            return operation(*args, **kwargs | {"generator": self.seeded})
        if operation in _FORMULAS:
            return _FORMULAS[operation](self, *args, **kwargs)
        if takes_generator(operation):
            # Seeding a generator reads the key's value, so a model that uses these rarer operators runs uncompiled.
            first, second = self._next_key().tolist()
            generator = torch.Generator(_device_of(args, kwargs)).manual_seed(first << 32 | second)
            return operation(*args, **kwargs | {"generator": generator})
        return func(*args, **kwargs)

    def uniform(self, shape: Sequence[int], device: torch.device | None) -> Tensor:
        """Return float32 values strictly between 0 and 1."""
        key = self._next_key()
        (before, own), size = self.part, math.prod(shape)
        start = size // own * before if shape and shape[0] % own == 0 else 0
        index = torch.arange(start, start + size, device=key.device).view(tuple(shape))
        words = _mix((index + key[0]) & _WORD, key[1])
        return (((words >> 9).float() + 0.5) * 2.0**-23).to(device or "cpu")

    def _next_key(self) -> Tensor:
        self.count += 1
        self.used = True
        return _mix(self.key, self.count * 0x9E3779B9 & _WORD)


class _DynamoSkippedRNG(KeyedRNG):
    __torch_dispatch__ = KeyedRNG.__torch_dispatch__


def _device_of(args: Any, kwargs: Any) -> torch.device:
    default = args[0].device if isinstance(args[0], Tensor) else torch.device("cpu")
    return kwargs.get("device") or default


def _rand(rng: KeyedRNG, shape: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return rng.uniform(shape, device).to(dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


def _randn(rng: KeyedRNG, shape: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    uniform = rng.uniform(shape, device).to(torch.promote_types(dtype, torch.float32))
    return (torch.erfinv(2 * uniform - 1) * math.sqrt(2)).to(dtype)


def _like(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(rng: KeyedRNG, x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        return formula(rng, x.shape, dtype=dtype or x.dtype, device=device or x.device)

    return like


def _bernoulli(rng: KeyedRNG, x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    return (rng.uniform(x.shape, x.device) < (x if p is None else p)).to(x.dtype)


def _fill_bernoulli(rng: KeyedRNG, x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
    return x.copy_(_bernoulli(rng, x, p))


def _fill_uniform(rng: KeyedRNG, x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return x.copy_(_like(_rand)(rng, x) * (high - low) + low)


def _fill_normal(rng: KeyedRNG, x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return x.copy_(_like(_randn)(rng, x) * std + mean)


def _dropout(rng: KeyedRNG, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = rng.uniform(x.shape, x.device) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


_FORMULAS: dict[object, Callable[..., Any]] = {
    aten.rand: _rand,
    aten.randn: _randn,
    aten.rand_like: _like(_rand),
    aten.randn_like: _like(_randn),
    aten.bernoulli: _bernoulli,
    aten.bernoulli_: _fill_bernoulli,
    aten.uniform_: _fill_uniform,
    aten.normal_: _fill_normal,
    aten.native_dropout: _dropout,
}
