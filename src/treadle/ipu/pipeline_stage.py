"""`PipelineStage`: a context manager that tags layers with a stage while a model is being defined."""

from contextlib import ExitStack
from contextvars import ContextVar

import keras
from keras.src.ops.node import Node

from treadle.ipu.creation_hook import on_creation
from treadle.ipu.options import check_int
from treadle.keras.graph import Call

TAG = "_pipeline_stage"
IN_SCOPE = ContextVar("in an IPUStrategy scope", default=False)
_IN_STAGE = ContextVar("in a PipelineStage", default=False)


class PipelineStage:
    """Assigns layers created or called in the block to a stage. Where a layer is called overrides where it is created.

    Raises:
        RuntimeError: The block is outside an `IPUStrategy` scope, or inside another `PipelineStage`.
    """

    def __init__(self, stage: int) -> None:
        self._stage = check_int(stage, "pipeline_stage", minimum=0)

    def __enter__(self) -> "PipelineStage":
        if not IN_SCOPE.get():
            raise RuntimeError("PipelineStage only works inside `with IPUStrategy().scope():`")
        if _IN_STAGE.get():
            raise RuntimeError("PipelineStage blocks cannot be nested")
        self._exit = ExitStack()
        self._exit.callback(_IN_STAGE.reset, _IN_STAGE.set(True))
        for cls in (keras.Operation, Node):
            self._exit.enter_context(on_creation(cls, lambda instance: vars(instance).update({TAG: self._stage})))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()


def tagged_stage(model: keras.Model, call: Call) -> int | None:
    """Return a call's `PipelineStage` tag. Search its enclosing calls outside in, then its layers inside out."""
    owners = [model, *(site.operation for site in call.path)]
    # `Sequential.add` calls all earlier layers again, so in a Sequential only a layer's first call has the right tag.
    sites = [(site, isinstance(owner, keras.Sequential)) for site, owner in zip(call.path, owners, strict=False)]
    candidates = [site.node for site, in_sequential in sites if not in_sequential]
    candidates += reversed(owners[1:])
    candidates += [site.operation._inbound_nodes[0] for site, in_sequential in sites if in_sequential]
    return next((vars(candidate)[TAG] for candidate in candidates if TAG in vars(candidate)), None)
