"""One epoch of training, evaluation or prediction on the engine, with Keras's batch callbacks.

A callback's batch number counts micro-steps.
"""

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

_REDRAW_SECONDS = 0.2


def train(model: keras.Model, session: Session, feed: Feed, callbacks: Any, period: int, epochs_left: int) -> None:
    """Call the batch callbacks around each execution, which has `period` micro-steps if that is above 1."""
    loop, updater = session.loop, session.updater
    plan, position = loop.plan, loop.train_state
    listening, drawing = _listeners(callbacks, "train")
    chosen = period > 1 or listening
    # Each execution starts by looking for what the user's code has changed. With arrays and no hooks, none has run.
    usual = math.inf if feed.in_memory else plan.updates_per_execution
    length = math.ceil(period / plan.accumulation) if chosen else usual
    planned = None if feed.batches is None else position.updates + loop.updates_in(feed.batches) * epochs_left
    # Random draws follow the optimizer's count, so that they go on where a saved model left off.
    applied = getattr(model.optimizer, "inner_optimizer", model.optimizer)._iterations
    start = position.micro_steps = max(position.micro_steps, int(applied.value) * plan.accumulation)
    outfeed = Outfeed({}, plan.replicas)
    end = deadline = math.inf

    def ends() -> bool:
        return position.updates >= end or time.monotonic() > deadline or (model.stop_training and not chosen)

    with (
        feed.epoch(loop.shard_filter, loop.plan.replicas, undisturbed=not listening) as batches,
        loop.infeed(batches, training=True, ahead=not feed.light) as infeed,
    ):
        while infeed.has_next():
            if listening:
                callbacks.on_train_batch_begin(position.micro_steps - start)
            end = position.updates + length
            if drawing and not chosen:
                deadline = time.monotonic() + _REDRAW_SECONDS
            loop.execute(infeed, outfeed, updater, planned, ends)
            if listening or drawing:
                callbacks.on_train_batch_end(position.micro_steps - start - 1, session.objective.logs())
            if stops(model, session, "stop_training"):
                break


def evaluate(model: keras.Model, session: Session, feed: Feed, callbacks: Any, period: int) -> None:
    heard = any(_listeners(callbacks, "test"))
    for last, _ in _infer(session, feed, callbacks.on_test_batch_begin, period, scored=True):
        if heard:
            callbacks.on_test_batch_end(last, session.objective.logs())
        if stops(model, session, "stop_evaluating"):
            break


def predict(model: keras.Model, session: Session, feed: Feed, callbacks: Any, period: int) -> Any:
    parts = []
    for last, results in _infer(session, feed, callbacks.on_predict_batch_begin, period, scored=False):
        outputs = [tree.map_structure(keras.ops.convert_to_numpy, output) for _, (output, _) in results]
        parts.append(_join(outputs))
        callbacks.on_predict_batch_end(last, {"outputs": parts[-1]})
        if stops(model, session, "stop_predicting"):
            break
    if not parts:
        raise DimensionError("the data is empty")
    return _join(parts)


def stops(model: keras.Model, session: Session, flag: str) -> bool:
    """A callback that stops one process stops all."""
    if stopping := session.loop.mesh.world.any(getattr(model, flag)):
        setattr(model, flag, True)
    return stopping


def _infer(session: Session, feed: Feed, begin: Any, period: int, *, scored: bool) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number of every `period`th micro-step, and the replicas' results up to it."""
    loop, results = session.loop, []
    loop.train_state.updates += 1  # A layer that is random in inference draws anew on each call.
    feed.rewind()
    with feed.epoch(loop.shard_filter, loop.plan.replicas) as batches, loop.infeed(batches, training=False) as infeed:
        for index, step in enumerate(loop.micro_steps(infeed)):
            if index % period == 0:
                begin(index)
            results += loop.infer(step, index, scored=scored)
            if (index + 1) % period == 0 or not infeed.has_next():
                yield index, results
                results = []


def _join(parts: list[Any]) -> Any:
    return tree.map_structure(lambda *arrays: np.concatenate([np.atleast_1d(array) for array in arrays]), *parts)


def _listeners(callbacks: Any, phase: str) -> tuple[bool, bool]:
    """Return whether a callback of the user's has batch hooks, and whether a progress bar is drawn."""
    hooks = [f"on_{phase}_batch_begin", f"on_{phase}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if phase == "train" else []
    bars = [callback for callback in callbacks.callbacks if type(callback) is keras.callbacks.ProgbarLogger]
    others = [callback for callback in callbacks.callbacks if callback not in bars]
    return any(not is_default(getattr(callback, hook)) for callback in others for hook in hooks), bool(bars)
