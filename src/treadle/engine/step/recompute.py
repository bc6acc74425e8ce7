"""Recomputation: a stage keeps its inputs only, and runs again when the backward pass reaches it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from treadle.engine.core import Frame, Stage, pytree
from treadle.errors import InputError

_KEPT: ContextVar[list[Any] | None] = ContextVar("kept", default=None)


def recomputed(stage: Stage, values: Any, frame: Frame) -> Any:
    """The second run has the first one's random draws and state, and what it leaves in its frame is dropped."""
    replay, first = frame.for_recompute(), True
    kept: list[Any] = []

    def run() -> Any:
        nonlocal first
        token = _KEPT.set(kept)
        try:
            if first:
                first = False
                return stage(values, frame)
            again = replay.for_recompute()
            with again.active(), again.rng:
                return stage(values, again)
        finally:
            _KEPT.reset(token)

    # The second run goes to its end, so that layers clean up: a Keras RNN would keep its dropout mask.
    with set_checkpoint_early_stop(False):
        # The key is there to tell torch which device's autocast setting the second run needs.
        return checkpoint(lambda _: run(), frame.rng.key, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def keeping(tensors: Any, stage: int) -> Iterator[None]:
    """If this stage will run again, copy a nest of tensors that it or a later one may change in place."""
    kept = _KEPT.get()
    if kept is None:
        yield
        return
    kept.append(_copy(tensors))
    versions = [(tensor, tensor._version) for tensor in _sharing_memory(tensors)]
    yield
    # Their copies share nothing, so in the second run a change to one would not reach the others.
    if any(tensor._version != version for tensor, version in versions):
        raise InputError(
            f"stage {stage} cannot be recomputed: it receives two views of one tensor, and changes one in place; "
            "use an operation that is not in place, or move the split"
        )


def as_kept() -> Any:
    """In a stage's second run, return what the first gave to `keeping`, as it was then."""
    [tensors] = _KEPT.get() or []
    return _copy(tensors)


def _distinct(nest: Any) -> dict[int, Tensor]:
    return {id(leaf): leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)}


def _copy(nest: Any) -> Any:
    """A tensor that occurs twice has one copy."""
    copies = {key: tensor.clone() for key, tensor in _distinct(nest).items()}
    return pytree.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], nest)


def _sharing_memory(nest: Any) -> list[Tensor]:
    dense = [x for x in _distinct(nest).values() if x.layout == torch.strided and not x.is_inference()]
    users = Counter(tensor.untyped_storage() for tensor in dense)
    return [tensor for tensor in dense if users[tensor.untyped_storage()] > 1]
