"""Builds an ONNX model, node by node."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from popart import enums
from popart.attributes import Attributes, attribute
from popart.errors import popart_exception, translated
from popart.forms import Forms
from popart.graphcore import AiGraphcore
from popart.kernels import DOMAIN
from popart.model import BROADCAST, read_model
from popart.opsets import REQUIRED, AiOnnx, bind, defaultAiOnnxOpset
from popart.options import InputSettings, VariableSettings
from popart.tensor_info import TensorInfo
from treadle.errors import nearest
from treadle.onnx import files
from treadle.onnx.registry import OLDEST_OPSET

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOST_LISTED = 2**20
"""PopART programs read initializers from `float_data`. Larger ones than this are raw bytes, which are far quicker."""


class Builder(Attributes):
    def __init__(
        self, modelProtoOrFilename: files.Source | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        fresh = ModelProto(producer_name="treadle", graph=GraphProto(name="graph"))
        model = fresh if modelProtoOrFilename is None else read_model(modelProtoOrFilename)
        self._begin(model, model.graph, None)
        for domain, version in (opsets or {}).items():
            if domain == "ai.onnx":
                self._opset(version)
            elif domain != "ai.onnx.ml" and (domain, version) != (DOMAIN, 1):
                raise popart_exception(f"the opset {domain} {version} is not supported")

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
        described = isinstance(arguments[0], TensorInfo) if arguments else "tensorInfo" in named
        parameters = dict.fromkeys(["tensorInfo"] if described else ["dataType", "shape"], REQUIRED)
        if "settings" in named or any(isinstance(value, InputSettings) for value in arguments):
            parameters["settings"] = REQUIRED
        given = bind("addInputTensor", parameters, arguments, named)
        info = given["tensorInfo"] if described else TensorInfo(given["dataType"], given["shape"])
        name, settings = self._add_input(given["debugContext"], info), given.get("settings", InputSettings())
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
        elif _is_grouped(variableSettings):
            raise popart_exception("grouped variables are not supported: all replicas share one copy of each weight")
        array = np.asarray(initVal)
        info = TensorInfo(array)
        name = self._add_input(debugContext or "init_input", info)
        if array.size > _MOST_LISTED:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            self._graph.initializer.append(helper.make_tensor(name, info.code, array.shape, array.reshape(-1)))
        return name

    def addOutputTensor(self, outputName: str) -> None:
        self._check(outputName)
        self._graph.output.add(name=outputName)

    def createSubgraphBuilder(self) -> "Builder":
        child = Builder.__new__(Builder)
        child._begin(self._model, GraphProto(name="subgraph"), self)
        return child

    def hasParent(self) -> bool:
        return self._parent is not None

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def reshape_const(self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = "") -> str:
        sizes = aiOnnx.constant(np.array(list(shape), np.int64), debugContext=f"{debugContext}_const")
        return aiOnnx.reshape([*args, sizes], debugContext=debugContext)

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        return [self._add_node("Identity", [name], 1, {})[0] for name in nodeOutputNames]

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """A session runs it if the operator is in `treadle.onnx.registry`."""
        domain = "" if domain == "ai.onnx" else domain
        self._import(domain, opVersion)
        return self._add_node(opName, inputs, numOutputs, attributes, name, domain)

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
        """The float initializers, less the running statistics of batch norms."""
        norms = [node for node in self._graph.node if node.op_type == "BatchNormalization"]
        statistics = {name for node in norms for name in node.input[3:]}
        floats = [tensor.name for tensor in self._graph.initializer if tensor.data_type in _FLOATS]
        return [name for name in floats if name not in statistics]

    def _locked(self) -> int | None:
        return next((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), None)

    def _opset(self, version: int) -> AiOnnx:
        if not OLDEST_OPSET <= version <= onnx.defs.onnx_opset_version():
            raise popart_exception(
                f"there is no opset {version}; use {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}"
            )
        if self._locked() is None:
            self._model.opset_import.add(domain="", version=version)
        if version != self._locked():
            raise RuntimeError(
                f"Invalid opset {version} selected. Opset for domain ai.onnx already defined as {self._locked()}"
            )
        return AiOnnx(self, version)

    def _import(self, domain: str, version: int) -> None:
        if domain and all(entry.domain != domain for entry in self._model.opset_import):
            self._model.opset_import.add(domain=domain, version=version)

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

    def _add_input(self, name: object, info: TensorInfo | None = None) -> str:
        value = self._graph.input.add(name=self._fresh(str(name) or "input"))
        if info is not None:
            value.type.CopyFrom(helper.make_tensor_type_proto(info.code, info.shape()))
        self._tensors.add(value.name)
        return value.name

    def _add_node(
        self,
        op_type: str,
        inputs: Sequence[str],
        count: int,
        attributes: Mapping[str, Any],
        name: str = "",
        domain: str = "",
        kinds: Mapping[str, int] = {},
        stem: str = "",
    ) -> list[str]:
        """The outputs are named after `stem`, or else after the type."""
        node = NodeProto(op_type=op_type, input=[source and self._check(source) for source in inputs])
        for key, value in {**attributes, **self._scoped}.items():
            if isinstance(value, Builder):
                value = self._embedded(value, node, count)
            node.attribute.append(attribute(key, value, kinds.get(key)))
        if domain:
            node.domain = domain
            self._import(domain, 1)
        node.output.extend(self._fresh(f"{stem or op_type}:{index}") for index in range(count))
        if name:
            node.name = self.getNameScope(name)
            # Runtimes refuse two nodes of one name, and the first output's is unique.
            if count and f"node {node.name}" in self._uses:
                node.name += f" ({node.output[0]})"
            self._uses[f"node {node.name}"] = 0
        self._graph.node.append(node)
        self._makers |= dict.fromkeys(node.output, self._graph.node[-1])
        self._tensors.update(node.output)
        return list(node.output)

    def _embedded(self, body: "Builder", node: NodeProto, count: int) -> GraphProto:
        passed = len(node.input)
        if node.op_type == "If":
            passed = 0
        elif node.op_type == "Scan" and self._locked() == 8:
            passed -= 1
        graph, returned = body._as_subgraph(passed), count + (node.op_type == "Loop")
        if (len(graph.input), len(graph.output)) != (passed, returned):
            raise popart_exception(
                f"this {node.op_type} needs a subgraph with {passed} inputs and {returned} outputs, "
                f"but {graph.name!r} has {len(graph.input)} and {len(graph.output)}"
            )
        if node.op_type in ("Loop", "Scan"):
            # ONNX's inference needs a body's element types. The shapes may differ from those passed.
            for value, source in zip(graph.input[::-1], node.input[::-1], strict=False):
                if not value.HasField("type") and (info := self._forms.find(source)) is not None:
                    value.type.tensor_type.elem_type = info.code
        for entry in body._model.opset_import:
            self._import(entry.domain, entry.version)
        return graph

    def _cast_last(self, position: int, code: int) -> None:
        """Give an output of the newest node another type, in a way that keeps its name and the model valid."""
        node = self._graph.node[-1]
        name, node.output[position] = node.output[position], self._fresh(f"{node.op_type}:{position}:int64")
        self._graph.node.append(helper.make_node("Cast", [node.output[position]], [name], to=code, **self._scoped))

    def _as_subgraph(self, passed: int) -> GraphProto:
        """A tensor of the parent's that the node does not pass is in scope anyway."""
        graph = self._typed(copy.deepcopy(self._graph))
        # ONNX does not let a subgraph's initializer be an input as well.
        stored = {tensor.name for tensor in graph.initializer}
        for value in [value for value in graph.input if value.name in stored]:
            graph.input.remove(value)
        outer = [value for value in graph.input if value.name in self._from_parent]
        while outer and len(graph.input) > passed:
            graph.input.remove(outer.pop())
        returnable = self._tensors | {value.name for value in graph.input}
        for value in graph.output:
            # ONNX does not let a subgraph return an outer tensor as it is, and infers no type for one returned twice.
            if value.name not in returnable:
                graph.node.append(helper.make_node("Identity", [value.name], [copied := self._fresh("Identity:0")]))
                value.name = copied
            returnable.discard(value.name)
        return graph

    def _typed(self, graph: GraphProto) -> GraphProto:
        for value in (*graph.input, *graph.output):
            if not value.HasField("type") and (kind := self._forms.type_of(value.name)) is not None:
                value.type.CopyFrom(kind)
        return graph

    def _finished(self) -> ModelProto:
        model = copy.deepcopy(self._model)
        if self._parent is not None:
            model.graph.CopyFrom(self._graph)
        if self._locked() is None:
            model.opset_import.add(domain="", version=defaultAiOnnxOpset)
        if not model.ir_version:
            model.ir_version = max(4, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
        self._typed(model.graph)
        return model


def _is_grouped(settings: Any) -> bool:
    shared = settings.sharedVariableDomain.type == enums.CommGroupType.All
    return not shared or settings.retrievalMode == enums.VariableRetrievalMode.AllReplicas


def _all_names(graph: GraphProto) -> list[str]:
    names = [value.name for values in (graph.input, graph.initializer) for value in values]
    for node in graph.node:
        names += [*node.output, f"node {node.name}"]
        names += [name for found in node.attribute if found.HasField("g") for name in _all_names(found.g)]
    return names
