"""The part of `Builder` that reads and writes the attributes of nodes, one by one or through scopes."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper, numpy_helper

from popart.errors import popart_exception

IPU, STAGE = "__ipu_number", "__pipeline_stage"
HINTS = {
    "setAvailableMemoryProportion": "__available_memory_proportion",
    "setPartialsType": "__partials_type",
    "executionPhase": "__execution_phase",
    "recomputeOutputInBackwardPass": "__recompute_output_in_backward_pass",
    "setInplacePreferences": "__inplace_preferences",
    "setSerializeMatMul": "__serialize_matmul",
}
"""Methods that only note their arguments on a node, under these names."""
Outputs = str | Iterable[str]
_CONVERT: dict[int, Any] = {
    AttributeProto.FLOAT: float,
    AttributeProto.FLOATS: lambda values: list(map(float, values)),
    AttributeProto.INT: int,
    AttributeProto.INTS: lambda values: list(map(int, values)),
    AttributeProto.TENSOR: lambda value: numpy_helper.from_array(np.asarray(value)),
}


def attribute(name: str, value: Any, kind: Any = None) -> AttributeProto:
    try:
        value = (
            value.tolist() if isinstance(value, (np.ndarray, np.generic)) and kind != AttributeProto.TENSOR else value
        )
        return helper.make_attribute(name, _CONVERT[kind](value) if kind in _CONVERT else value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be {value!r}: {error}") from error


class Attributes:
    _graph: GraphProto
    _makers: dict[str, NodeProto]
    _scoped: dict[str, Any]
    """The attributes that each new node gets."""
    _names: list[str]

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._names.append(name)
        try:
            yield
        finally:
            self._names.pop()

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._names, name])

    def virtualGraph(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """`with virtualGraph(i)`, or `virtualGraph(ids, i)` for one node."""
        return self._place(IPU, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        return self._place(STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        return self._place(HINTS["executionPhase"], nodeOutputNames, value)

    def hasVirtualGraph(self) -> bool:
        return IPU in self._scoped

    def hasPipelineStage(self) -> bool:
        return STAGE in self._scoped

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._placed(IPU, "virtual graph", nodeOutputNames)

    def getPipelineStage(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._placed(STAGE, "pipeline stage", nodeOutputNames)

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node of {nodeOutputNames} already has the attribute {attributeName}")
        self._note(attributeName, attributeValue, nodeOutputNames)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [found.name for found in self._node(nodeOutputNames).attribute]

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._node(nodeOutputNames).attribute.remove(self._attribute(attributeName, nodeOutputNames))

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.INT).i

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[int]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.INTS).ints)

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOAT).f

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[float]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOATS).floats)

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.STRING).s.decode()

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[str]:
        return [
            text.decode() for text in self._attribute(attributeName, nodeOutputNames, AttributeProto.STRINGS).strings
        ]

    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        self._note(HINTS["setAvailableMemoryProportion"], float(availableMemoryProportion), nodeOutputName)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self._note(HINTS["setPartialsType"], partialsType, nodeOutputName)

    def recomputeOutputInBackwardPass(self, nodeOutputNames: Outputs, value: int = 2) -> None:
        self._note(HINTS["recomputeOutputInBackwardPass"], int(value), nodeOutputNames)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: dict[str, float]) -> None:
        self._note(HINTS["setInplacePreferences"], repr(prefs), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        self._note(HINTS["setSerializeMatMul"], repr((mode, factor, keep_precision)), nodeOutputName)

    def _place(self, key: str, outputs: Any, value: int | None) -> AbstractContextManager[None] | None:
        if outputs is None or value is None:
            return self._scope(key, int(outputs if value is None else value))
        self._note(key, int(value), outputs)
        return None

    @contextmanager
    def _scope(self, key: str, value: int) -> Iterator[None]:
        before, self._scoped = self._scoped, self._scoped | {key: value}
        try:
            yield
        finally:
            self._scoped = before

    def _placed(self, key: str, what: str, outputs: Outputs | None) -> int:
        if outputs is not None:
            return self.getInt64NodeAttribute(key, outputs)
        if key not in self._scoped:
            raise popart_exception(f"no {what} is set here")
        return self._scoped[key]

    def _node(self, outputs: Outputs) -> NodeProto:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        node = self._makers.get(names[0]) if names else None
        if node is None or not set(names) <= set(node.output):
            raise popart_exception(f"no node has the outputs {sorted(names)}")
        return node

    def _attribute(self, name: str, outputs: Outputs, kind: int | None = None) -> AttributeProto:
        found = next((found for found in self._node(outputs).attribute if found.name == name), None)
        if found is None or kind not in (None, found.type):
            typed = "" if kind is None else f" of type {AttributeProto.AttributeType.Name(kind)}"
            raise popart_exception(f"the node of {outputs} has no attribute {name}{typed}")
        return found

    def _note(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self._node(outputs).attribute.append(attribute(name, value))
