"""Activation checkpointing: a stage keeps only its inputs, and runs again when the backward pass reaches it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from treadle.engine.core import Frame, Stage, pytree, tensors_in, version
from treadle.errors import InputError

_SAVED: ContextVar[list[Any] | None] = ContextVar("saved_for_recompute", default=None)


def recomputed(stage: Stage, values: Any, frame: Frame) -> Any:
    """Run a stage under `checkpoint`. The recomputation sees the same RNG and buffers, and has no side outputs."""
    start, first = frame.for_recompute(), True
    saved: list[Any] = []

    def run(_: Tensor) -> Any:
        nonlocal first
        token = _SAVED.set(saved)
        try:
            if first:
                first = False
                return stage(values, frame)
            second = start.for_recompute()
            with second.active(), second.rng:
                return stage(values, second)
        finally:
            _SAVED.reset(token)

    # Recompute the whole stage, so that layers can clean up: a Keras RNN would otherwise keep its dropout mask.
    with set_checkpoint_early_stop(False):
        # `checkpoint` restores the autocast state of its arguments' device, so pass it a tensor on that device.
        return checkpoint(run, frame.rng.key, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def saving_for_recompute(tensors: Any, stage: int) -> Iterator[None]:
    """If the stage in the block will be recomputed, save a copy of `tensors`, which may be changed in place first."""
    saved = _SAVED.get()
    if saved is None:
        yield
        return
    saved.append(_copy(tensors))
    versions = [(tensor, version(tensor)) for tensor in _sharing_memory(tensors)]
    yield
    # Refuse an in-place change to aliased inputs: their saved copies don't alias, so the recomputation would differ.
    if any(version(tensor) != before for tensor, before in versions):
        raise InputError(
            f"stage {stage} cannot be recomputed: it receives two views of one tensor, and changes one in place; "
            "use an operation that is not in place, or move the split"
        )


def saved_for_recompute() -> Any:
    """During a recomputation, return a copy of what `saving_for_recompute` saved in the first run."""
    [tensors] = _SAVED.get() or []
    return _copy(tensors)


def _copy(tree: Any) -> Any:
    """Clone the tensors of a pytree. A tensor that occurs twice is cloned once."""
    copies = {tensor: tensor.clone() for tensor in dict.fromkeys(tensors_in(tree))}
    return pytree.tree_map_only(Tensor, copies.__getitem__, tree)


def _sharing_memory(tree: Any) -> list[Tensor]:
    dense = [x for x in set(tensors_in(tree)) if x.layout == torch.strided and not x.is_inference()]
    users = Counter(tensor.untyped_storage() for tensor in dense)
    return [tensor for tensor in dense if users[tensor.untyped_storage()] > 1]
