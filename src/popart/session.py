"""Sessions. They check what the user gives, and hand each run to the engine's loop."""

import os
from abc import ABC, abstractmethod

import numpy as np

from popart.anchors import Anchors, Collector
from popart.assembly import Assembly
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.enums import ReductionType, SyntheticDataMode
from popart.errors import popart_exception, popart_runtime_error, require, translated
from popart.feeds import Feeds
from popart.host import HostWeights
from popart.model import read_model
from popart.optimizers import Optimizer
from popart.options import Patterns, SessionOptions
from popart.program import output_name
from popart.resident import Resident, TrainingResident
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.update import SessionOptimizer
from treadle.engine.data import Infeed
from treadle.engine.distributed import write_on_rank_zero
from treadle.onnx import files

_SHORT_RUN = 200
"""Until a session has had this many updates, the engine does not weigh compiling, which loads the compiler."""


class Session(ABC):
    def __init__(self, assembly: Assembly, resident: Resident, *, constant: bool) -> None:
        flow, counts, model = assembly.flow, assembly.counts, assembly.model
        self.dataFlow, self.replicationFactor, self.accumulationFactor = flow, counts.replicas, counts.accumulation
        self._options, self._loop, self._resident = assembly.options, assembly.loop, resident
        self._anchors = Anchors(flow, {name: resident.info(name) for name in flow.anchors()}, counts)
        self._sources = {anchor: output_name(subject) for anchor, subject in assembly.in_passes.items()}
        self._host = HostWeights(model, resident.tensors(), constant=constant)
        self._feeds = Feeds(model, counts, assembly.device)
        self._synthetic = self._options.syntheticDataMode != SyntheticDataMode.Off
        self._batch = self._feeds.synthetic(self._options.syntheticDataMode) if self._synthetic else []
        self._prepared = False

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Nothing is compiled here. The engine does that once a session has run for long enough to repay it."""
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._require_prepared("loadEngineAndConnectStreams")

    def getInfo(self, id: str) -> TensorInfo:
        with translated():
            return self._resident.info(id)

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
        collector.finish()

    def setRandomSeed(self, seedValue: int) -> None:
        self._require_prepared("setRandomSeed")
        self._loop.train_state.seed, self._loop.train_state.micro_steps = int(seedValue), 0

    def getRandomSeed(self) -> int:
        return self._loop.train_state.seed

    def weightsFromHost(self) -> None:
        """Under torchrun, all processes take the first one's."""
        if not self._synthetic:
            self._resident.upload(self._loop.mesh.world.from_rank_zero(lambda: self._host.tensors))
        self._host.uploaded = True

    def weightsToHost(self) -> None:
        if not self._synthetic:
            self._host.download(self._resident.tensors())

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
            write_on_rank_zero(lambda: self._host.save(fn))

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"call prepareDevice before {method}")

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
        require("patterns", patterns, Patterns, optional=True)
        if isinstance(dataFlow, DataFlow) and not dataFlow.nAnchors():
            raise popart_exception("an inference session needs at least one anchor")
        with translated():
            assembly = Assembly(fnModel, dataFlow, None, deviceInfo, inputShapeInfo, userOptions)
            super().__init__(assembly, Resident(assembly), constant=assembly.options.constantWeights)

    def _execute(self, infeed: Infeed, collector: Collector) -> None:
        position = self._loop.train_state
        for step in self._loop.micro_steps(infeed):
            results = [anchors for _, anchors in self._loop.infer(step, position.micro_steps, scored=False)]
            position.micro_steps += 1
            collector.passes.add_step({name: [result[name] for result in results] for name in results[0]})


class TrainingSession(Session):
    _resident: TrainingResident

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
        require("patterns", patterns, Patterns, optional=True)
        with translated():
            assembly = Assembly(fnModel, dataFlow, loss or "", deviceInfo, inputShapeInfo, userOptions)
            options, counts = assembly.options, assembly.counts
            mean = options.accumulationAndReplicationReductionType == ReductionType.Mean
            self._optimizer = SessionOptimizer(
                optimizer,
                assembly.program.weights(),
                assembly.device,
                counts.accumulation * counts.replicas if mean else 1,
                dynamic=options.automaticLossScalingSettings.enabled,
                compiler=assembly.loop.compiler,
            )
            super().__init__(assembly, TrainingResident(assembly, self._optimizer), constant=False)
        self._needs_upload = bool(assembly.model.weights) and not self._synthetic

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        require("optimizer", optimizer, Optimizer)
        self._optimizer.replace(optimizer)

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        if self._prepared and self._needs_upload and not self._host.uploaded:
            raise popart_runtime_error("call weightsFromHost before run, so that the device has the host's weights")
        super().run(stepio, debugName)

    def _execute(self, infeed: Infeed, collector: Collector) -> None:
        def updated() -> bool:
            if collector.late:
                self._loop.broadcast_weights(self._optimizer.updater)
                self._optimizer.share_gradients(self._loop.mesh.pipeline_group)
                collector.add_update(self._resident.snapshot(collector.late))
            return False

        planned = self._loop.train_state.updates + self.dataFlow.batchesPerStep()
        self._loop.execute(
            infeed, collector.passes, self._optimizer.updater, planned if planned >= _SHORT_RUN else 0, updated
        )
