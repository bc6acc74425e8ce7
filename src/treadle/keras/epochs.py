"""Runs one epoch of training, evaluation or prediction. The `batch` index given to callbacks counts micro-steps."""

import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree
from keras.src.utils import is_default

from treadle.engine.data import Outfeed
from treadle.errors import DimensionError
from treadle.keras.data import Feed
from treadle.keras.session import Session

_PROGRESS_BAR_SECONDS = 0.2


def train(model: keras.Model, session: Session, feed: Feed, callbacks: Any, interval: int, epochs_left: int) -> None:
    """Train for one epoch, calling the batch callbacks around each execution (a run of updates with no user code)."""
    loop = session.loop
    plan, state = loop.plan, loop.train_state
    has_hooks, has_bar = _batch_listeners(callbacks, "train")
    fixed_length = interval > 1 or has_hooks
    if fixed_length:
        updates_per_execution: float = math.ceil(interval / plan.accumulation)
    else:
        # Only a new execution checks whether user code changed the model. Array data runs none, so one is enough.
        updates_per_execution = math.inf if feed.in_memory else plan.updates_per_execution
    planned = None if feed.num_batches is None else state.updates + loop.updates_in(feed.num_batches) * epochs_left
    # Derive RNG keys from the optimizer's iteration count, so that a reloaded model continues its random sequence.
    start = state.micro_steps = max(state.micro_steps, _iterations(model) * plan.accumulation)
    outfeed = Outfeed({}, plan.replicas)
    end = deadline = math.inf

    def should_return() -> bool:
        return state.updates >= end or time.monotonic() > deadline or (model.stop_training and not fixed_length)

    with (
        feed.epoch(loop.shard_filter, plan.replicas, no_callbacks=not has_hooks) as batches,
        loop.infeed(batches, training=True, ahead=not feed.small_batches) as infeed,
    ):
        infeed.in_memory = feed.in_memory
        while infeed.has_next():
            if has_hooks:
                callbacks.on_train_batch_begin(state.micro_steps - start)
            end = state.updates + updates_per_execution
            if has_bar and not fixed_length:
                deadline = time.monotonic() + _PROGRESS_BAR_SECONDS
            session.execute(infeed, outfeed, planned, should_return)
            if has_hooks or has_bar:
                callbacks.on_train_batch_end(state.micro_steps - start - 1, session.logs())
            if stop_requested(model, session, "stop_training"):
                break


def evaluate(model: keras.Model, session: Session, feed: Feed, callbacks: Any, interval: int) -> None:
    has_listeners = any(_batch_listeners(callbacks, "test"))
    for last, _ in _infer(session, feed, callbacks.on_test_batch_begin, interval, scored=True):
        if has_listeners:
            callbacks.on_test_batch_end(last, session.logs())
        if stop_requested(model, session, "stop_evaluating"):
            break


def predict(model: keras.Model, session: Session, feed: Feed, callbacks: Any, interval: int) -> Any:
    parts = []
    for last, results in _infer(session, feed, callbacks.on_predict_batch_begin, interval, scored=False):
        outputs = [tree.map_structure(keras.ops.convert_to_numpy, output) for output in results]
        parts.append(_concatenate(outputs))
        callbacks.on_predict_batch_end(last, {"outputs": parts[-1]})
        if stop_requested(model, session, "stop_predicting"):
            break
    if not parts:
        raise DimensionError("the data is empty")
    return _concatenate(parts)


def stop_requested(model: keras.Model, session: Session, flag: str) -> bool:
    """Return whether a callback has set the model's `flag` on any rank, and if so set it on this rank too."""
    if stopping := session.loop.mesh.world.any(getattr(model, flag)):
        setattr(model, flag, True)
    return stopping


def _infer(
    session: Session, feed: Feed, on_begin: Any, interval: int, *, scored: bool
) -> Iterator[tuple[int, list[Any]]]:
    """Run inference. Every `interval` micro-steps, yield the micro-step index and the results since the last yield."""
    loop, results = session.loop, []
    loop.train_state.updates += 1  # Changes the RNG keys, so layers that are random in inference vary per call.
    feed.rewind()
    with feed.epoch(loop.shard_filter, loop.plan.replicas) as batches, loop.infeed(batches, training=False) as infeed:
        for index, step in enumerate(session.steps_to_score(infeed) if scored else loop.micro_steps(infeed)):
            if index % interval == 0:
                on_begin(index)
            results += session.infer(step, index, scored=scored)
            if (index + 1) % interval == 0:
                yield index, results
                results = []
        if results:
            yield index, results


def _iterations(model: keras.Model) -> int:
    """Return the steps that the model's optimizer has taken. A model with its own `train_step` may have several."""
    optimizers = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    return max((int(getattr(each, "inner_optimizer", each)._iterations.value) for each in optimizers), default=0)


def _concatenate(parts: list[Any]) -> Any:
    return tree.map_structure(lambda *arrays: np.concatenate([np.atleast_1d(array) for array in arrays]), *parts)


def _batch_listeners(callbacks: Any, phase: str) -> tuple[bool, bool]:
    """Return whether any user callback overrides a batch hook, and whether there is a progress bar."""
    hooks = [f"on_{phase}_batch_begin", f"on_{phase}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if phase == "train" else []
    bars = [callback for callback in callbacks.callbacks if type(callback) is keras.callbacks.ProgbarLogger]
    others = [callback for callback in callbacks.callbacks if callback not in bars]
    return any(not is_default(getattr(callback, hook)) for callback in others for hook in hooks), bool(bars)
