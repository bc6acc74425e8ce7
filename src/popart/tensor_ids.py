"""Parses tensor ids such as `Gradient___w`, and decides which are read per micro-batch and which per weight update."""

from collections.abc import Iterable
from typing import NamedTuple

from onnx import GraphProto

from popart import prefixes
from popart.errors import popart_exception
from treadle.errors import did_you_mean

_OPTIMIZER_STATE = (prefixes.ACCUMULATOR, prefixes.ACCL, prefixes.ACCL1, prefixes.ACCL2, prefixes.ACCL3, prefixes.STEP)
_SCALARS = (prefixes.LOSS_SCALING, prefixes.LEARNING_RATE, prefixes.DECAY_FACTOR)
_PREFIXES = (prefixes.GRADIENT, prefixes.UPDATED, *_OPTIMIZER_STATE, *_SCALARS)


class ParsedId(NamedTuple):
    prefix: str
    """One of the reserved prefixes in prefixes.py, or empty for a tensor of the graph."""
    name: str


class TensorIds:
    """Resolves tensor ids against the tensor names of a model's main graph."""

    def __init__(self, graph: GraphProto, *, training: bool) -> None:
        initializers = {tensor.name for tensor in graph.initializer}
        computed = {name for node in graph.node for name in node.output if name}
        self._names = {*(value.name for value in graph.input), *initializers, *computed}
        if training:
            # A saved model has optimizer state as initializers. Drop those names, so that they parse as the live state.
            self._names -= {prefix + name for name in initializers for prefix in _OPTIMIZER_STATE}

    def parse(self, id: str) -> ParsedId:
        if id in self._names:
            return ParsedId("", id)
        if id.startswith(prefixes.RESTORED):  # PopART's copy from a pipeline stash. Here it is the tensor itself.
            return ParsedId("", id.removeprefix(prefixes.RESTORED))
        prefix = next(filter(id.startswith, _PREFIXES), "")
        return ParsedId(prefix, id.removeprefix(prefix))

    def require(self, name: str, what: str) -> str:
        if name not in self._names:
            raise popart_exception(f"{what} is not a tensor of the model{did_you_mean(str(name), self._names)}")
        return name

    def to_compute(self, anchors: Iterable[str]) -> list[ParsedId]:
        """Return the anchors that are values or gradients of the graph's tensors."""
        wanted = {anchor: x for anchor in anchors if (x := self.parse(anchor)).prefix in ("", prefixes.GRADIENT)}
        for anchor, parsed in wanted.items():
            self.require(parsed.name, f"the anchor {anchor!r}")
        return list(wanted.values())

    def per_pass(self, anchors: Iterable[str], variables: Iterable[str]) -> dict[str, ParsedId]:
        """Return the anchors read per micro-batch: gradients, and graph tensors other than the trained `variables`."""
        parsed = {anchor: self.parse(anchor) for anchor in anchors}
        updated = {ParsedId("", name) for name in variables}
        return {id: x for id, x in parsed.items() if x.prefix in ("", prefixes.GRADIENT) and x not in updated}
