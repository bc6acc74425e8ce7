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
from popart.errors import popart_exception, translated
from popart.graph_builder import GraphBuilder
from popart.graphcore import AiGraphcore
from popart.kernels import DOMAIN
from popart.model import BROADCAST, defaultAiOnnxOpset, read_model
from popart.opsets import REQUIRED, AiOnnx, bind
from popart.options import InputSettings, VariableSettings
from popart.tensor_info import TensorInfo
from treadle.errors import nearest
from treadle.onnx import files
from treadle.onnx.registry import OLDEST_OPSET

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_MOST_LISTED = 2**20
"""PopART programs read initializers from `float_data`. Larger ones than this are raw bytes, which are far quicker."""


class Builder(GraphBuilder):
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
