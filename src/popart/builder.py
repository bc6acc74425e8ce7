"""Builds an ONNX model, node by node."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from popart import enums
from popart.attributes import Attributes, attribute
from popart.errors import popart_exception, translated
from popart.forms import Forms
from popart.graphcore import AiGraphcore
from popart.kernels import DOMAIN
from popart.model import BROADCAST, read_model
from popart.opsets import AiOnnx
from popart.options import InputSettings, VariableSettings
from popart.tensor_info import TensorInfo
from treadle.errors import nearest
from treadle.onnx import files
from treadle.onnx.registry import OLDEST_OPSET

defaultAiOnnxOpset = 10


class Builder(Attributes):
    def __init__(
        self, modelProtoOrFilename: files.Source | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        fresh = ModelProto(producer_name="treadle", graph=GraphProto(name="graph"))
        model = fresh if modelProtoOrFilename is None else read_model(modelProtoOrFilename)
        self._begin(model, model.graph, None)
        for domain, version in (opsets or {}).items():
            if domain != "ai.onnx.ml" and (domain, version) != (DOMAIN, 1):
                if domain != "ai.onnx":
                    raise popart_exception(f"the opset {domain} {version} is not supported")
                self._opset(version)

    def _begin(self, model: ModelProto, graph: GraphProto, parent: "Builder | None") -> None:
        self._model, self._graph, self._parent = model, graph, parent
        self._makers = {name: node for node in graph.node for name in node.output}
        self._tensors = {*self._makers, *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
        self._uses: dict[str, int] = parent._uses if parent else dict.fromkeys(_all_names(graph), 0)
        self._forms: Forms = Forms(graph, model, parent._forms if parent else None)
        self._from_parent: set[str] = set()
        self._scoped, self._names = {}, []

    @property
    def aiOnnx(self) -> AiOnnx:
        return self._opset(self._locked() or defaultAiOnnxOpset)

    @property
    def aiGraphcore(self) -> AiGraphcore:
        return AiGraphcore(self)

    aiGraphcoreOpset1 = aiGraphcore

    def __getattr__(self, name: str) -> AiOnnx:
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._opset(int(match[1]))
        raise AttributeError(f"Builder.{name} is not supported{nearest(name, dir(type(self)))}")

    def addInputTensor(self, *arguments: Any, **named: Any) -> str:
        """Takes a `TensorInfo` or a type and a shape, then optionally `InputSettings`, then the name."""
        rest = [
            *arguments,
            *(
                named.pop(key)
                for key in ("tensorInfo", "dataType", "shape", "settings", "debugContext")
                if key in named
            ),
        ]
        if not rest or named:
            raise TypeError(
                f"addInputTensor() has no argument {min(named)!r}" if named else "addInputTensor() needs a TensorInfo"
            )
        info = (
            rest.pop(0) if isinstance(rest[0], TensorInfo) else TensorInfo(rest.pop(0), rest.pop(0) if rest else None)
        )
        settings = rest.pop(0) if rest and isinstance(rest[0], InputSettings) else InputSettings()
        name = self._add_input(*rest, info=info)
        if settings.replicatedStreamMode() == enums.ReplicatedStreamMode.Broadcast:
            self._model.metadata_props.add(key=BROADCAST + name, value="1")
        return name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        if self._parent is None:
            raise popart_exception("only a subgraph can have an input with no type")
        return self._add_input(debugContext)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if self._parent is None:
            raise popart_exception(f"{tensorId!r} cannot come from a parent graph, since this is the main one")
        self._parent._check(tensorId)
        self._graph.input.add(name=tensorId)
        self._from_parent.add(tensorId)

    def addInitializedInputTensor(self, initVal: Any, variableSettings: Any = None, debugContext: str = "") -> str:
        if not isinstance(variableSettings, VariableSettings):
            debugContext = variableSettings or debugContext
        elif (
            variableSettings.sharedVariableDomain.type
            or variableSettings.retrievalMode == enums.VariableRetrievalMode.AllReplicas
        ):
            raise popart_exception("grouped variables are not supported: all replicas share one copy of each weight")
        array = np.asarray(initVal)
        info = TensorInfo(array)
        name = self._add_input(debugContext or "init_input", info=info)
        self._graph.initializer.append(helper.make_tensor(name, info.code, array.shape, array.reshape(-1)))
        return name

    def addOutputTensor(self, outputName: str) -> None:
        self._check(outputName)
        self._graph.output.add(name=outputName)

    def createSubgraphBuilder(self) -> "Builder":
        child = Builder.__new__(Builder)
        child._begin(self._model, GraphProto(name=self._fresh("subgraph")), self)
        return child

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def reshape_const(self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = "") -> str:
        sizes = aiOnnx.constant(np.array(list(shape), np.int64), debugContext=f"{debugContext}_const")
        return aiOnnx.reshape([*args, sizes], debugContext=debugContext)

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        return [self.aiOnnx.identity([name]) for name in nodeOutputNames]

    def getModelProto(self) -> bytes:
        return self._finished().SerializeToString()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        with translated():
            files.write(files.File(self._finished(), external=False), filename)

    def getTensorShape(self, id: str) -> list[int]:
        return self._forms.info(self._check(id)).shape()

    def getTensorDtypeString(self, id: str) -> str:
        return self._forms.info(self._check(id)).data_type_lcase()

    def getTensorDataType(self, id: str) -> Any:
        return self._forms.info(self._check(id)).dataType()

    def isInitializer(self, id: str) -> bool:
        return any(tensor.name == id for tensor in self._graph.initializer)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        outputs = set(self.getOutputTensorIds())
        return [name for name in self._makers if name and name not in outputs]

    def getTrainableTensorIds(self) -> list[str]:
        return [tensor.name for tensor in self._graph.initializer]

    def _locked(self) -> int | None:
        return next((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), None)

    def _opset(self, version: int) -> AiOnnx:
        if not OLDEST_OPSET <= version <= onnx.defs.onnx_opset_version():
            raise ValueError(f"there is no opset {version}; use {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}")
        if self._locked() is None:
            self._model.opset_import.add(domain="", version=version)
        if version != self._locked():
            raise RuntimeError(
                f"Invalid opset {version} selected. Opset for domain ai.onnx already defined as {self._locked()}"
            )
        return AiOnnx(self, version)

    def _fresh(self, base: str) -> str:
        """A name is unique among a model's graphs."""
        name = base = self.getNameScope(base)
        while name in self._uses:
            self._uses[base] += 1
            name = f"{base}/{self._uses[base]}"
        self._uses[name] = 0
        return name

    def _check(self, name: str) -> str:
        if name not in self._tensors:
            if self._parent is None:
                raise popart_exception(f"{name!r} is not a tensor of this graph{nearest(str(name), self._tensors)}")
            self._parent._check(name)
        return name

    def _add_input(self, name: Any = "", *, info: TensorInfo | None = None) -> str:
        value = self._graph.input.add(name=self._fresh(str(name) or "input"))
        _declare(value, info)
        self._tensors.add(value.name)
        return value.name

    def _add_node(
        self,
        op_type: str,
        inputs: list[str],
        count: int,
        attributes: Mapping[str, Any],
        name: str,
        domain: str = "",
        kinds: Mapping[str, int] = {},
    ) -> list[str]:
        node = NodeProto(op_type=op_type, input=[source and self._check(source) for source in inputs])
        for key, value in {**attributes, **self._scoped}.items():
            if isinstance(value, Builder):
                value = value._as_subgraph(len(inputs) if op_type != "If" else 0)
            # PopART's default for a list that a node may leave out is an empty one.
            omitted = value is None or (isinstance(value, (list, tuple)) and not value and key != "shape")
            node.attribute.extend([] if omitted else [attribute(key, value, kinds.get(key))])
        if domain:
            node.domain = domain
            if domain not in {entry.domain for entry in self._model.opset_import}:
                self._model.opset_import.add(domain=domain, version=1)
        node.output.extend(self._fresh(f"{op_type}:{index}") for index in range(count))
        if name:
            # Runtimes refuse two nodes of one name, and the first output's is unique.
            node.name = self.getNameScope(name)
            node.name += f" ({node.output[0]})" if count and f"node {node.name}" in self._uses else ""
            self._uses[f"node {node.name}"] = 0
        self._graph.node.append(node)
        self._makers |= dict.fromkeys(node.output, self._graph.node[-1])
        self._tensors.update(node.output)
        return list(node.output)

    def _cast_last(self, position: int, code: int) -> None:
        """Give an output of the newest node another type, in a way that keeps its name and the model valid."""
        node = self._graph.node[-1]
        name, node.output[position] = node.output[position], self._fresh(f"{node.op_type}:{position}:int64")
        self._graph.node.append(helper.make_node("Cast", [node.output[position]], [name], to=code, **self._scoped))

    def _as_subgraph(self, passed: int) -> GraphProto:
        """A tensor of the parent's that the node does not pass is in scope anyway."""
        graph = self._typed(copy.deepcopy(self._graph))
        for value in [value for value in graph.input if value.name in self._from_parent][::-1]:
            if len(graph.input) > passed:
                graph.input.remove(value)
        for value in graph.output:
            # ONNX does not let a subgraph return an outer tensor as it is.
            if value.name not in self._tensors and all(value.name != own.name for own in graph.input):
                graph.node.append(helper.make_node("Identity", [value.name], [copied := self._fresh("Identity:0")]))
                value.name = copied
        return graph

    def _typed(self, graph: GraphProto) -> GraphProto:
        for value in (*graph.input, *graph.output):
            if not value.HasField("type"):
                _declare(value, self._forms.find(value.name))
        return graph

    def _finished(self) -> ModelProto:
        model = copy.deepcopy(self._model)
        if self._parent is not None:
            model.graph.CopyFrom(self._graph)
        if self._locked() is None:
            model.opset_import.add(domain="", version=defaultAiOnnxOpset)
        model.ir_version = model.ir_version or max(
            4, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        )
        self._typed(model.graph)
        return model


def _declare(value: ValueInfoProto, info: TensorInfo | None) -> None:
    if info is not None:
        value.type.CopyFrom(helper.make_tensor_type_proto(info.code, info.shape()))


def _all_names(graph: GraphProto) -> list[str]:
    names = [value.name for values in (graph.input, graph.initializer) for value in values]
    for node in graph.node:
        names += [*node.output, f"node {node.name}"]
        names += [name for found in node.attribute if found.HasField("g") for name in _all_names(found.g)]
    return names
