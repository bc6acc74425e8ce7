"""Builds an ONNX model, node by node."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from popart import enums
from popart.errors import as_popart_errors, popart_exception
from popart.graph_builder import GraphBuilder
from popart.graphcore import AiGraphcore
from popart.kernels import DOMAIN
from popart.model import BROADCAST, defaultAiOnnxOpset, read_model
from popart.opsets import REQUIRED, AiOnnx, bind
from popart.options import InputSettings, VariableSettings
from popart.tensor_info import TensorInfo
from treadle.errors import did_you_mean
from treadle.onnx import files
from treadle.onnx.registry import OLDEST_OPSET

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_RAW_DATA_THRESHOLD = 2**20
"""Larger initializers use the faster `raw_data`. The rest use fields like `float_data`, which users' code reads."""


class Builder(GraphBuilder):
    def __init__(
        self, modelProtoOrFilename: files.Source | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        fresh = ModelProto(producer_name="treadle", graph=GraphProto(name="graph"))
        model = fresh if modelProtoOrFilename is None else read_model(modelProtoOrFilename)
        self._init_graph(model, model.graph, None)
        for domain, version in (opsets or {}).items():
            if domain == "ai.onnx":
                self._opset(version)
            elif domain != "ai.onnx.ml" and (domain, version) != (DOMAIN, 1):
                raise popart_exception(f"the opset {domain} {version} is not supported")

    @property
    def aiOnnx(self) -> AiOnnx:
        return self._opset(self._opset_version() or defaultAiOnnxOpset)

    @property
    def aiGraphcore(self) -> AiGraphcore:
        return AiGraphcore(self)

    aiGraphcoreOpset1 = aiGraphcore

    def __getattr__(self, name: str) -> AiOnnx:
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._opset(int(match[1]))
        raise AttributeError(f"Builder.{name} is not supported{did_you_mean(name, dir(type(self)))}")

    def addInputTensor(self, *arguments: Any, **named: Any) -> str:
        """Takes a `TensorInfo` or a type and a shape, then optionally `InputSettings`, then the name."""
        has_info = isinstance(arguments[0], TensorInfo) if arguments else "tensorInfo" in named
        parameters = dict.fromkeys(["tensorInfo"] if has_info else ["dataType", "shape"], REQUIRED)
        if "settings" in named or any(isinstance(value, InputSettings) for value in arguments):
            parameters["settings"] = REQUIRED
        bound = bind("addInputTensor", parameters, arguments, named)
        info = bound["tensorInfo"] if has_info else TensorInfo(bound["dataType"], bound["shape"])
        name, settings = self._add_input(bound["debugContext"], info), bound.get("settings", InputSettings())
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
        self._parent._require_tensor(tensorId)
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
        if array.size > _RAW_DATA_THRESHOLD:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            self._graph.initializer.append(helper.make_tensor(name, info.code, array.shape, array.reshape(-1)))
        return name

    def addOutputTensor(self, outputName: str) -> None:
        self._require_tensor(outputName)
        self._graph.output.add(name=outputName)

    def createSubgraphBuilder(self) -> "Builder":
        child = Builder.__new__(Builder)
        child._init_graph(self._model, GraphProto(name="subgraph"), self)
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
        """Add a node of any type. A session can run it only if the operator is in `treadle.onnx.registry`."""
        domain = "" if domain == "ai.onnx" else domain
        self._import_domain(domain, opVersion)
        return self._add_node(opName, inputs, numOutputs, attributes, name, domain)

    def getModelProto(self) -> bytes:
        return self._finished_model().SerializeToString()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        with as_popart_errors():
            files.write(files.File(self._finished_model(), external=False), filename)

    def getTensorShape(self, id: str) -> list[int]:
        return self._shapes.info(self._require_tensor(id)).shape()

    def getTensorDtypeString(self, id: str) -> str:
        return self._shapes.info(self._require_tensor(id)).data_type_lcase()

    def getTensorDataType(self, id: str) -> Any:
        return self._shapes.info(self._require_tensor(id)).dataType()

    def isInitializer(self, id: str) -> bool:
        return any(tensor.name == id for tensor in self._graph.initializer)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        outputs = set(self.getOutputTensorIds())
        return [name for name in self._producers if name and name not in outputs]

    def getTrainableTensorIds(self) -> list[str]:
        """The float initializers, except the running statistics of batch norms."""
        norms = [node for node in self._graph.node if node.op_type == "BatchNormalization"]
        statistics = {name for node in norms for name in node.input[3:]}
        floats = [tensor.name for tensor in self._graph.initializer if tensor.data_type in _FLOATS]
        return [name for name in floats if name not in statistics]

    def _opset(self, version: int) -> AiOnnx:
        if not OLDEST_OPSET <= version <= (newest := onnx.defs.onnx_opset_version()):
            raise popart_exception(f"there is no opset {version}; use {OLDEST_OPSET} to {newest}")
        if (used := self._opset_version()) is None:
            self._model.opset_import.add(domain="", version=version)
        elif version != used:
            raise RuntimeError(f"Invalid opset {version} selected. Opset for domain ai.onnx already defined as {used}")
        return AiOnnx(self, version)

    def _finished_model(self) -> ModelProto:
        model = copy.deepcopy(self._model)
        if self._parent is not None:
            model.graph.CopyFrom(self._graph)
        if self._opset_version() is None:
            model.opset_import.add(domain="", version=defaultAiOnnxOpset)
        if not model.ir_version:
            model.ir_version = max(4, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
        self._fill_in_types(model.graph)
        return model


def _is_grouped(settings: Any) -> bool:
    shared = settings.sharedVariableDomain.type == enums.CommGroupType.All
    return not shared or settings.retrievalMode == enums.VariableRetrievalMode.AllReplicas
