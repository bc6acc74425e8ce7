"""The part of `Builder` that reads and writes the attributes of nodes, one by one or through scopes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper, numpy_helper

from popart.enums import RecomputeType
from popart.errors import popart_exception

IPU, STAGE = "__ipu_number", "__pipeline_stage"
HINTS = {
    "setAvailableMemoryProportion": "__available_memory_proportion",
    "setPartialsType": "__partials_type",
    "executionPhase": "__execution_phase",
    "recomputeOutputInBackwardPass": "__recompute_output_in_backward_pass",
    "setInplacePreferences": "__inplace_preferences",
    "setSerializeMatMul": "__serialize_matmul",
    "setEnableConvDithering": "__enable_conv_dithering",
    "excludePatterns": "__exclude_patterns",
    "outlineAttributes": "__outline_attributes",
    "outputTensorLocation": "__output_tensor_location",
    "recomputeOutput": "__recompute_output_in_backward_pass",
    "schedulePriority": "__schedule_priority",
}
"""The `Builder` methods that have no effect here, each with the node attribute that records its arguments."""
Outputs = str | Iterable[str]
Scope = AbstractContextManager[None]


def _integer(value: Any) -> int:
    if int(value) != value:
        raise ValueError("a whole number is needed")
    return int(value)


_CONVERT: dict[int, Callable[[Any], Any]] = {
    AttributeProto.FLOAT: float,
    AttributeProto.FLOATS: lambda values: list(map(float, values)),
    AttributeProto.INT: _integer,
    AttributeProto.INTS: lambda values: list(map(_integer, values)),
    AttributeProto.TENSOR: lambda value: numpy_helper.from_array(np.asarray(value)),
}


def attribute(name: str, value: Any, kind: Any = None) -> AttributeProto:
    if isinstance(value, (np.ndarray, np.generic)) and kind != AttributeProto.TENSOR:
        value = value.tolist()
    try:
        return helper.make_attribute(name, _CONVERT[kind](value) if kind in _CONVERT else value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be {value!r}: {error}") from error


def is_empty(value: Any) -> bool:
    """Whether `value` is an empty list or array, which in PopART's API means that a list attribute is not set."""
    return value.size == 0 if isinstance(value, np.ndarray) else isinstance(value, (list, tuple, range)) and not value


class Attributes:
    _graph: GraphProto
    _producers: dict[str, NodeProto]
    """The node that computes each tensor. For indices that are cast to INT32, it is the node before the Cast."""
    _scope_attributes: dict[str, Any]
    """The attributes that the open `with` scopes add to each new node."""
    _name_scopes: list[str]

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._name_scopes.append(name)
        try:
            yield
        finally:
            self._name_scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._name_scopes, name])

    def virtualGraph(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        """Assign nodes to IPU `i`: new nodes in `with virtualGraph(i)`, or one node with `virtualGraph(ids, i)`."""
        return self._set_or_scope(IPU, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        return self._set_or_scope(STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Any = None, value: int | None = None) -> Any:
        return self._set_or_scope(HINTS["executionPhase"], nodeOutputNames, value)

    def recomputeOutput(self, value: int = RecomputeType.Recompute) -> Scope:
        return self._scope(HINTS["recomputeOutput"], int(value))

    def schedulePriority(self, value: float) -> Scope:
        return self._scope(HINTS["schedulePriority"], float(value))

    def outlineAttributes(self, attributes: Mapping[str, str]) -> Scope:
        return self._scope(HINTS["outlineAttributes"], repr(dict(attributes)))

    def outputTensorLocation(self, nodeOutputNames: Any = None, value: Any = None) -> Any:
        location = nodeOutputNames if value is None else value
        storage = getattr(location, "storage", location)
        return self._set_or_scope(HINTS["outputTensorLocation"], None if value is None else nodeOutputNames, storage)

    def hasExecutionPhase(self) -> bool:
        return HINTS["executionPhase"] in self._scope_attributes

    def getExecutionPhase(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._get_placement(HINTS["executionPhase"], "execution phase", nodeOutputNames)

    def hasVirtualGraph(self) -> bool:
        return IPU in self._scope_attributes

    def hasPipelineStage(self) -> bool:
        return STAGE in self._scope_attributes

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._get_placement(IPU, "virtual graph", nodeOutputNames)

    def getPipelineStage(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._get_placement(STAGE, "pipeline stage", nodeOutputNames)

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node of {nodeOutputNames} already has the attribute {attributeName}")
        self._set_attribute(attributeName, attributeValue, nodeOutputNames)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [attr.name for attr in self._node(nodeOutputNames).attribute]

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._node(nodeOutputNames).attribute.remove(self._attribute(attributeName, nodeOutputNames))

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.INT).i

    def getBoolNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return bool(self.getInt64NodeAttribute(attributeName, nodeOutputNames))

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[int]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.INTS).ints)

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOAT).f

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[float]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOATS).floats)

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        return self._attribute(attributeName, nodeOutputNames, AttributeProto.STRING).s.decode()

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[str]:
        texts = self._attribute(attributeName, nodeOutputNames, AttributeProto.STRINGS).strings
        return [text.decode() for text in texts]

    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        self._set_attribute(HINTS["setAvailableMemoryProportion"], float(availableMemoryProportion), nodeOutputName)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        self._set_attribute(HINTS["setPartialsType"], partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        if not self.nodeHasAttribute(key := HINTS["setPartialsType"], nodeOutputName):
            return "FLOAT"
        return self.getStringNodeAttribute(key, nodeOutputName)

    def setEnableConvDithering(self, nodeOutputName: Outputs, value: bool) -> None:
        self._set_attribute(HINTS["setEnableConvDithering"], int(value), nodeOutputName)

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        self._set_attribute(HINTS["excludePatterns"], ",".join(patternNames), nodeOutputName)

    def recomputeOutputInBackwardPass(self, nodeOutputNames: Outputs, value: int = RecomputeType.Recompute) -> None:
        self._set_attribute(HINTS["recomputeOutputInBackwardPass"], int(value), nodeOutputNames)

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        key = HINTS["recomputeOutputInBackwardPass"]
        is_set = self.nodeHasAttribute(key, nodeOutputNames)
        return is_set and self.getInt64NodeAttribute(key, nodeOutputNames) == RecomputeType.Recompute

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: dict[str, float]) -> None:
        self._set_attribute(HINTS["setInplacePreferences"], repr(prefs), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        self._set_attribute(HINTS["setSerializeMatMul"], repr((mode, factor, keep_precision)), nodeOutputName)

    def _set_or_scope(self, key: str, outputs: Any, value: int | None) -> Scope | None:
        if outputs is None:
            return self._scope(key, int(value or 0))
        if value is None and not isinstance(outputs, Iterable):
            return self._scope(key, int(outputs))
        self._set_attribute(key, int(value or 0), outputs)
        return None

    @contextmanager
    def _scope(self, key: str, value: Any) -> Iterator[None]:
        before, self._scope_attributes = self._scope_attributes, self._scope_attributes | {key: value}
        try:
            yield
        finally:
            self._scope_attributes = before

    def _get_placement(self, key: str, what: str, outputs: Outputs | None) -> int:
        if outputs is not None:
            return self.getInt64NodeAttribute(key, outputs)
        if key not in self._scope_attributes:
            raise popart_exception(f"no {what} is set here")
        return self._scope_attributes[key]

    def _node(self, outputs: Outputs) -> NodeProto:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        node = self._producers.get(names[0]) if names else None
        if node is None or any(self._producers.get(name) is not node for name in names):
            raise popart_exception(f"no node has the outputs {sorted(names)}")
        return node

    def _attribute(self, name: str, outputs: Outputs, kind: int | None = None) -> AttributeProto:
        attr = next((attr for attr in self._node(outputs).attribute if attr.name == name), None)
        if attr is None or kind not in (None, attr.type):
            typed = "" if kind is None else f" of type {AttributeProto.AttributeType.Name(kind)}"
            raise popart_exception(f"the node of {outputs} has no attribute {name}{typed}")
        return attr

    def _set_attribute(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self._node(outputs).attribute.append(attribute(name, value))
