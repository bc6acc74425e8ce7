"""`PipelineStage`: marks layers with their stage while a model is being written."""

from contextlib import ExitStack
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import keras
from keras.src.ops.node import Node

from treadle.errors import InputError
from treadle.ipu.watching import IN_SCOPE, on_creation
from treadle.keras.graph import Call

TAG = "_pipeline_stage"
_OPEN = ContextVar("in a PipelineStage", default=False)


class PipelineStage:
    """A block whose layers, made or called in it, belong to one stage. Where the two differ, the call wins.

    Raises:
        RuntimeError: The block is outside an `IPUStrategy` scope, or inside another of its kind.
    """

    def __init__(self, stage: int) -> None:
        self._stage = checked_stage(stage)

    def __enter__(self) -> "PipelineStage":
        if not IN_SCOPE.get():
            raise RuntimeError("PipelineStage only works inside `with IPUStrategy().scope():`")
        if _OPEN.get():
            raise RuntimeError("PipelineStage blocks cannot be nested")
        self._exit = ExitStack()
        self._exit.callback(_OPEN.reset, _OPEN.set(True))
        for cls in (keras.Operation, Node):
            self._exit.enter_context(on_creation(cls, lambda made: vars(made).update({TAG: self._stage})))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()


def checked_stage(stage: Any) -> int:
    if isinstance(stage, bool) or not isinstance(stage, Integral) or int(stage) < 0:
        raise InputError(f"pipeline stage {stage!r} is not valid; use a whole number, 0 or more")
    return int(stage)


def tagged_stage(model: keras.Model, call: Call) -> int | None:
    """Look at the calls from the outside in, and then at where the layers were made, from the inside out."""
    owners = [model, *(site.operation for site in call.path)]
    # A Sequential model calls all its layers again for each one that is added, so only the first call counts.
    rebuilt = [isinstance(owner, keras.Sequential) for owner in owners]
    marked = [site.node for site, again in zip(call.path, rebuilt, strict=False) if not again]
    marked += reversed(owners[1:])
    marked += [site.operation._inbound_nodes[0] for site, again in zip(call.path, rebuilt, strict=False) if again]
    return next((vars(part)[TAG] for part in marked if TAG in vars(part)), None)
