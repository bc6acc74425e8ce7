"""Sessions. They check what the user gives, and hand each run to the engine's loop."""

import copy
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from popart import names, planning
from popart.anchors import Anchors, Collector, subject
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import ReductionType, SyntheticDataMode
from popart.errors import popart_exception, popart_runtime_error, translated
from popart.feeds import Feeds
from popart.host import HostWeights
from popart.model import Model, read_model
from popart.optimizers import Optimizer
from popart.options import Patterns, SessionOptions
from popart.program import NAMED, SessionProgram
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.update import SessionOptimizer
from treadle.engine import hardware
from treadle.engine.frame import Tensors
from treadle.engine.infeed import Infeed
from treadle.engine.loop import Loop
from treadle.engine.objective import Scores
from treadle.errors import nearest
from treadle.onnx import files

_SHORT_RUN = 200
"""Until a session has had this many updates, the engine does not weigh compiling, which loads the compiler."""


class Session(ABC):
    def __init__(
        self,
        source: files.Source,
        flow: DataFlow,
        loss: str | None,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        options: SessionOptions | None,
    ) -> None:
        if not isinstance(device, DeviceInfo):
            raise popart_exception(f"deviceInfo must come from a DeviceManager, but is {device!r}")
        self.dataFlow, self._options = flow, copy.deepcopy(options or SessionOptions())
        proto, options = read_model(source), self._options
        graph = proto.graph
        self._ids = {
            *(x.name for x in graph.input),
            *(x.name for x in graph.initializer),
            *(x for node in graph.node for x in node.output),
        } - {""}
        subjects = {anchor: subject(anchor, self._ids) for anchor in flow.anchors()}
        computed = [name for prefix, name in subjects.values() if prefix in ("", names.GRADIENT, names.RESTORED)]
        for what, name in [
            *(("the anchor", name) for name in computed),
            *([("the loss", loss)] if loss is not None else []),
        ]:
            if name not in self._ids:
                raise popart_exception(f"{what} {name!r} is not a tensor of the model{nearest(str(name), self._ids)}")
        self._model = model = Model(
            proto, computed, loss, shapes or InputShapeInfo(), strided=options.groupNormStridedChannelGrouping
        )
        # In training, an anchor on a weight has its value after the update.
        variables = {*model.weights, *model.statistics}
        self._sources = {
            anchor: NAMED + (anchor if prefix == names.GRADIENT else name)
            for anchor, (prefix, name) in subjects.items()
            if prefix == names.GRADIENT or (prefix in ("", names.RESTORED) and name not in variables)
        }
        gradients = {name for prefix, name in subjects.values() if prefix == names.GRADIENT}
        plain = [name for name in dict.fromkeys(computed) if NAMED + name in self._sources.values()]
        self._program = SessionProgram(model, plain, gradients, pipelined=options.enablePipelining)

        doubles = any(model.info(name).torch == torch.float64 for name in model.graph.outputs)
        plan = planning.plan_for(options, training=loss is not None, doubles=doubles)
        if options.enablePipelining:
            planning.check_pipeline(options, model, device, plan, flow.batchesPerStep())
        self.replicationFactor, self.accumulationFactor = plan.replicas, plan.accumulation
        objective = Scores({"loss": lambda value, _: value}, hardware.dtypes(plan.precision).data)
        self._device = hardware.default_device()
        self._loop = Loop(self._program, objective, plan, self._device)
        counts = {
            "batchesPerStep": flow.batchesPerStep(),
            "accumulationFactor": plan.accumulation,
            "replicatedGraphCount": plan.replicas,
        }
        self._feeds = Feeds(model, counts, self._device)
        self._synthetic = options.syntheticDataMode != SyntheticDataMode.Off
        self._batch = self._feeds.synthetic(options.syntheticDataMode) if self._synthetic else []
        self._prepared = False

    def _finish(self) -> None:
        """The rest of the construction, for which a training session's optimizer has to be there."""
        self._anchors = Anchors(
            self.dataFlow, {name: self.getInfo(name) for name in self.dataFlow.anchors()}, self._feeds.counts
        )
        self._host = HostWeights(self._model, self._device_tensors())

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Nothing is compiled here. The engine does that once a session has run for long enough to repay it."""
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._require_prepared("loadEngineAndConnectStreams")

    def getInfo(self, id: str) -> TensorInfo:
        prefix, name = subject(id, self._ids)
        if prefix not in ("", names.RESTORED) or name not in self._ids:
            raise popart_exception(f"{id!r} is not a tensor of this session{nearest(id, self._ids)}")
        with translated():
            return self._model.info(name)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return self._anchors.zeros()

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        self._require_prepared("run")
        if not self._options.compileEngine:
            raise popart_runtime_error("a session cannot run with compileEngine off")
        if self._synthetic:
            infeed = self._feeds.repeating(self._batch)
        elif isinstance(stepio, PyStepIO):
            self._anchors.check(stepio)
            infeed = self._feeds.of_arrays(stepio)
        elif isinstance(stepio, PyStepIOCallback):
            infeed = self._feeds.of_callbacks(stepio, prefetch=self._options.enablePrefetchDatastreams)
        else:
            raise TypeError(f"run takes a PyStepIO or a PyStepIOCallback, not a {type(stepio).__name__}")
        collector = Collector(self._anchors, self._sources, None if self._synthetic else stepio)
        with translated(popart_runtime_error), infeed:
            self._execute(infeed, collector)
        collector.deliver(final=True)

    def setRandomSeed(self, seedValue: int) -> None:
        self._require_prepared("setRandomSeed")
        self._loop.position.seed, self._loop.position.micro_steps = int(seedValue), 0

    def getRandomSeed(self) -> int:
        return self._loop.position.seed

    def weightsFromHost(self) -> None:
        if not self._synthetic:
            self._upload(self._host.tensors)
        self._host.uploaded = True

    def weightsToHost(self) -> None:
        if not self._synthetic:
            self._host.download(self._device_tensors())

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        self._host.read(weightsIo)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._host.write(weightsIo)

    def resetHostWeights(
        self, modelProtoOrFilename: files.Source, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        self._host.reset(read_model(modelProtoOrFilename), ignoreWeightsInModelWithoutCorrespondingHostWeight)

    def modelToHost(self, fn: str | os.PathLike[str]) -> None:
        self._require_prepared("modelToHost")
        self.weightsToHost()
        with translated():
            self._host.save(fn)

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"call prepareDevice before {method}")

    def _device_tensors(self) -> Tensors:
        return self._program.tensors

    def _upload(self, tensors: Tensors) -> None:
        self._program.upload({name: tensors[name] for name in self._model.initial})

    @abstractmethod
    def _execute(self, infeed: Infeed, collector: Collector) -> None: ...


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: files.Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        if not dataFlow.nAnchors():
            raise popart_exception("an inference session needs at least one anchor")
        with translated():
            super().__init__(fnModel, dataFlow, None, deviceInfo, inputShapeInfo, userOptions)
            self._finish()
        self._host.constant = self._options.constantWeights

    def _execute(self, infeed: Infeed, collector: Collector) -> None:
        position = self._loop.position
        for step in self._loop.micro_steps(infeed):
            results = self._loop.infer(step, position.micro_steps, scored=False)
            position.micro_steps += 1
            collector.passes.add_step({name: [result[name] for result in results] for name in results[0]})
            collector.deliver(final=False)


class TrainingSession(Session):
    def __init__(
        self,
        fnModel: files.Source,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        with translated():
            super().__init__(fnModel, dataFlow, loss or "", deviceInfo, inputShapeInfo, userOptions)
            if (info := self._model.info(loss)).nelms() != 1 or not info.torch.is_floating_point:
                raise popart_exception(f"the loss {loss!r} must be a float scalar, but is {info}")
            mean = self._options.accumulationAndReplicationReductionType == ReductionType.Mean
            self._optimizer = SessionOptimizer(
                optimizer,
                self._program.weights(),
                self._device,
                self.replicationFactor * self.accumulationFactor if mean else 1,
                dynamic=self._options.automaticLossScalingSettings.enabled,
                compiler=self._loop.compiler,
            )
            if any(name.startswith(names.ACCUMULATOR) for name in dataFlow.anchors()):
                self._optimizer.gradients = {}
            self._finish()
        self._host.uploaded = self._synthetic or not self._model.weights

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        self._optimizer.replace(optimizer)

    def getInfo(self, id: str) -> TensorInfo:
        prefix, name = subject(id, self._ids)
        if prefix == names.GRADIENT and name in self._ids:
            info = super().getInfo(name)
            if name not in self._model.differentiable or not info.torch.is_floating_point:
                raise popart_exception(
                    f"there is no {id!r}: no gradient of the loss {self._model.loss!r} reaches {name!r}"
                )
            return info
        if prefix not in ("", names.RESTORED) and (tensor := self._after_update(id)) is not None:
            return TensorInfo(tensor.dtype, tensor.shape)
        return super().getInfo(id)

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        if self._prepared and not self._host.uploaded:
            raise popart_runtime_error("call weightsFromHost before run, so that the device has the host's weights")
        super().run(stepio, debugName)

    def _after_update(self, anchor: str) -> torch.Tensor | None:
        """Return an anchor that no pass computes."""
        (prefix, name), tensors = subject(anchor, self._ids), self._device_tensors()
        if prefix in (scalars := self._optimizer.scalars()) and name in ("FLOAT", "FLOAT16"):
            return torch.tensor(scalars[prefix], dtype=TensorInfo(name, []).torch)
        if (
            names.ACCUMULATOR in (prefix, anchor[: len(names.ACCUMULATOR)])
            and (weight := anchor.removeprefix(names.ACCUMULATOR)) in self._model.weights
        ):
            return (
                (self._optimizer.gradients or {})
                .get(weight, torch.zeros_like(tensors[weight]))
                .to(tensors[weight].dtype)
            )
        return tensors.get(name if prefix in (names.UPDATED, names.RESTORED) else anchor)

    def _device_tensors(self) -> Tensors:
        """An accumulator is empty between updates, so its zeros are only there for those who look for it."""
        weights = self._program.weights() if self.accumulationFactor > 1 else {}
        zeros = {names.ACCUMULATOR + name: x.new_zeros(()).expand(x.shape) for name, x in weights.items()}
        return self._program.tensors | zeros | self._optimizer.state()

    def _upload(self, tensors: Tensors) -> None:
        super()._upload(tensors)
        for name, tensor in self._optimizer.state().items():
            tensor.copy_(tensors[name])

    def _execute(self, infeed: Infeed, collector: Collector) -> None:
        late = collector.updates.names

        def updated() -> bool:
            if late:
                found: dict[str, Any] = {name: self._after_update(name) for name in late}
                collector.add_update({name: tensor.detach() for name, tensor in found.items()})
            collector.deliver(final=False)
            return False

        planned = self._loop.position.updates + self.dataFlow.batchesPerStep()
        self._loop.execute(
            infeed, collector.passes, self._optimizer.updater, planned if planned >= _SHORT_RUN else 0, updated
        )
