"""Points `torch.get_rng_state`, `torch.set_rng_state` and `torch.manual_seed` at a pass's `KeyedRNG`.

`torch.utils.checkpoint` and its like call these to repeat a forward pass's random numbers. torch has no hook for them,
so they are replaced while any pass runs. The replacements act as the originals on a thread that is not in a pass.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from treadle.engine.core.rng import KeyedRNG
from treadle.engine.core.torch_internals import active_dispatch_modes

_POSITION = "treadle_position"
_LOCK = threading.Lock()
_originals: dict[str, Any] = {}
_passes = 0


@contextmanager
def keyed_rng_state() -> Iterator[None]:
    global _passes
    with _LOCK:
        if not _passes:
            _originals.update({name: getattr(torch, name) for name in _REPLACEMENTS})
            vars(torch).update(_REPLACEMENTS)
        _passes += 1
    try:
        yield
    finally:
        with _LOCK:
            _passes -= 1
            if not _passes:
                vars(torch).update(_originals)


def _active_rng() -> KeyedRNG | None:
    return next((mode for mode in reversed(active_dispatch_modes()) if isinstance(mode, KeyedRNG)), None)


def _get_rng_state() -> Tensor:
    state = _originals["get_rng_state"]()
    if rng := _active_rng():
        rng.used = True  # So that the backward pass, which will restore this state, also runs under `rng`.
        setattr(state, _POSITION, (rng.count, rng.seeded and rng.seeded.clone_state()))
    return state


def _set_rng_state(new_state: Tensor) -> None:
    if (rng := _active_rng()) is None:
        _originals["set_rng_state"](new_state)
    elif hasattr(new_state, _POSITION):
        rng.count, seeded = getattr(new_state, _POSITION)
        rng.seeded = seeded and seeded.clone_state()
    else:
        rng.seeded = torch.Generator().set_state(new_state)


def _manual_seed(seed: int) -> torch.Generator:
    if (rng := _active_rng()) is None:
        return _originals["manual_seed"](seed)
    rng.seeded = torch.Generator(rng.key.device).manual_seed(int(seed))
    return rng.seeded


_REPLACEMENTS = {"get_rng_state": _get_rng_state, "set_rng_state": _set_rng_state, "manual_seed": _manual_seed}
