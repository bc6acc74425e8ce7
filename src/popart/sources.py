"""Resolves the ids that a user gives: which tensor each means, and when a run has its value."""

from collections.abc import Iterable
from typing import NamedTuple

from onnx import GraphProto

from popart import names
from popart.errors import popart_exception
from treadle.errors import nearest

_OF_OPTIMIZER = (names.ACCUMULATOR, names.ACCL, names.ACCL1, names.ACCL2, names.ACCL3, names.STEP)
_SCALARS = (names.LOSS_SCALING, names.LEARNING_RATE, names.DECAY_FACTOR)
_PREFIXES = (names.GRADIENT, names.UPDATED, *_OF_OPTIMIZER, *_SCALARS)


class Subject(NamedTuple):
    prefix: str
    """A reserved one, or empty for a tensor of the graph."""
    name: str


class Ids:
    """The names in a model's main graph."""

    def __init__(self, graph: GraphProto, *, training: bool) -> None:
        initializers = {tensor.name for tensor in graph.initializer}
        computed = {name for node in graph.node for name in node.output if name}
        self._names = {*(value.name for value in graph.input), *initializers, *computed}
        if training:
            # A saved model has the optimizer's state among its initializers, but these ids mean the live state.
            self._names -= {prefix + name for name in initializers for prefix in _OF_OPTIMIZER}

    def subject(self, id: str) -> Subject:
        if id in self._names:
            return Subject("", id)
        if id.startswith(names.RESTORED):  # No stage is stashed here, so what it would restore is the tensor itself.
            return Subject("", id.removeprefix(names.RESTORED))
        prefix = next(filter(id.startswith, _PREFIXES), "")
        return Subject(prefix, id.removeprefix(prefix))

    def require(self, name: str, what: str) -> str:
        """Return `name` if it is a tensor of the graph. `what` is the way that the user asked for it."""
        if name not in self._names:
            raise popart_exception(f"{what} is not a tensor of the model{nearest(str(name), self._names)}")
        return name

    def to_compute(self, anchors: Iterable[str]) -> list[str]:
        """Return the tensors of the graph whose values or gradients these anchors are."""
        subjects = {anchor: self.subject(anchor) for anchor in anchors}
        return [
            self.require(name, f"the anchor {anchor!r}")
            for anchor, (prefix, name) in subjects.items()
            if prefix in ("", names.GRADIENT)
        ]

    def in_passes(self, anchors: Iterable[str], variables: Iterable[str]) -> dict[str, Subject]:
        """Return the anchors that each pass gives. The rest, `variables` among them, are read after the update."""
        subjects, moved = {anchor: self.subject(anchor) for anchor in anchors}, set(variables)
        return {
            anchor: subject
            for anchor, subject in subjects.items()
            if subject.prefix == names.GRADIENT or (not subject.prefix and subject.name not in moved)
        }
