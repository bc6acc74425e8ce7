"""`InferenceSession` and `TrainingSession`. They validate the user's arguments, and run the engine's `Loop`."""

import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from popart.anchors import AnchorCollector, Anchors
from popart.dataflow import DataFlow
from popart.device_tensors import DeviceTensors, TrainingDeviceTensors
from popart.devices import DeviceInfo
from popart.enums import ReductionType, SyntheticDataMode
from popart.errors import as_popart_errors, popart_exception, popart_runtime_error, require
from popart.host_weights import HostWeights
from popart.input_feeds import InputFeeds
from popart.model import read_model
from popart.optimizers import Optimizer
from popart.options import Patterns, SessionOptions
from popart.program import output_name
from popart.session_parts import SessionParts
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.update import SessionOptimizer
from treadle.engine.data import Infeed
from treadle.engine.distributed import write_on_rank_zero
from treadle.errors import did_you_mean
from treadle.onnx import files

_MIN_UPDATES_TO_COMPILE = 200
"""Below this many updates, the engine does not even consider compiling, since that imports the compiler."""


class Session(ABC):
    def __init__(self, parts: SessionParts, on_device: DeviceTensors, *, constant: bool) -> None:
        flow, counts, model = parts.flow, parts.counts, parts.model
        self.dataFlow, self.replicationFactor, self.accumulationFactor = flow, counts.replicas, counts.accumulation
        self._options, self._loop, self._on_device = parts.options, parts.loop, on_device
        self._anchors = Anchors(flow, {name: on_device.info(name) for name in flow.anchors()}, counts)
        self._sources = {anchor: output_name(parsed) for anchor, parsed in parts.per_pass.items()}
        self._host = HostWeights(model, on_device.tensors(), on_device.not_transferred, constant=constant)
        self._feeds = InputFeeds(model, counts, parts.device)
        self._synthetic = self._options.syntheticDataMode != SyntheticDataMode.Off
        self._batch = self._feeds.synthetic(self._options.syntheticDataMode) if self._synthetic else []
        self._prepared = False

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Only mark the session as prepared. The engine compiles later, once it has run long enough to benefit."""
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._require_prepared("loadEngineAndConnectStreams")

    def getInfo(self, id: str) -> TensorInfo:
        with as_popart_errors():
            return self._on_device.info(id)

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
            infeed = self._feeds.from_arrays(stepio)
        elif isinstance(stepio, PyStepIOCallback):
            infeed = self._feeds.from_callbacks(stepio, prefetch=self._options.enablePrefetchDatastreams)
        else:
            raise TypeError(f"run takes a PyStepIO or a PyStepIOCallback, not a {type(stepio).__name__}")
        collector = AnchorCollector(self._anchors, self._sources, None if self._synthetic else stepio)
        with as_popart_errors(popart_runtime_error), infeed:
            self._execute(infeed, collector)
        collector.finish()

    def setRandomSeed(self, seedValue: int) -> None:
        self._require_prepared("setRandomSeed")
        self._loop.train_state.seed, self._loop.train_state.micro_steps = int(seedValue) % 2**64, 0

    def getRandomSeed(self) -> int:
        return self._loop.train_state.seed

    def getRNGState(self) -> list[int]:
        """Return the seed and the count of micro-steps, which decide all random numbers, as four 32-bit words."""
        self._require_prepared("getRNGState")
        state = self._loop.train_state
        return list(struct.unpack("<4I", struct.pack("<2Q", state.seed, state.micro_steps)))

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        self._require_prepared("setRNGState")
        try:
            packed = struct.pack("<4I", *rngValue)
        except struct.error as error:
            raise popart_runtime_error(f"setRNGState takes the 4 words that getRNGState returns: {error}") from None
        self._loop.train_state.seed, self._loop.train_state.micro_steps = struct.unpack("<2Q", packed)

    def weightsFromHost(self) -> None:
        """Under torchrun, every process uploads rank 0's weights."""
        self._loop.restore_weights()
        if not self._synthetic:
            self._on_device.upload(self._loop.mesh.world.from_rank_zero(lambda: self._host.tensors))
        self._host.uploaded = True

    def weightsToHost(self) -> None:
        self._loop.restore_weights()
        if not self._synthetic:
            self._host.download(self._on_device.tensors())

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
        with as_popart_errors():
            write_on_rank_zero(lambda: self._host.save(fn))

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"call prepareDevice before {method}")

    @abstractmethod
    def _execute(self, infeed: Infeed, collector: AnchorCollector) -> None: ...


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
        if isinstance(dataFlow, DataFlow) and not dataFlow.nAnchors():
            raise popart_exception("an inference session needs at least one anchor")
        with as_popart_errors():
            parts = SessionParts(fnModel, dataFlow, None, deviceInfo, inputShapeInfo, patterns, userOptions)
            super().__init__(parts, DeviceTensors(parts), constant=parts.options.constantWeights)

    def _execute(self, infeed: Infeed, collector: AnchorCollector) -> None:
        state = self._loop.train_state
        for step in self._loop.micro_steps(infeed):
            results = [anchors for _, anchors in self._loop.infer(step, state.micro_steps, scored=False)]
            state.micro_steps += 1
            collector.passes.add_step({name: [result[name] for result in results] for name in results[0]})


class TrainingSession(Session):
    _on_device: TrainingDeviceTensors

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
        with as_popart_errors():
            parts = SessionParts(fnModel, dataFlow, loss or "", deviceInfo, inputShapeInfo, patterns, userOptions)
            options, counts = parts.options, parts.counts
            require("optimizer", optimizer, Optimizer)
            for id in sorted(optimizer.values["learningRate"].specific.keys() - parts.model.initializers.keys()):
                hint = did_you_mean(id, parts.model.initializers)
                raise popart_exception(f"the optimizer has values for {id!r}, which is not an initializer{hint}")
            mean = options.accumulationAndReplicationReductionType == ReductionType.Mean
            self._optimizer = SessionOptimizer(
                optimizer,
                parts.program.weights(),
                parts.device,
                counts.accumulation * counts.replicas if mean else 1,
                dynamic=options.automaticLossScalingSettings.enabled,
                compiler=parts.loop.compiler,
            )
            super().__init__(parts, TrainingDeviceTensors(parts, self._optimizer), constant=False)
        self._needs_upload = bool(parts.model.weights) and not self._synthetic

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        require("optimizer", optimizer, Optimizer)
        self._optimizer.replace(optimizer)

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        if self._prepared and self._needs_upload and not self._host.uploaded:
            raise popart_runtime_error("call weightsFromHost before run, so that the device has the host's weights")
        super().run(stepio, debugName)

    def _execute(self, infeed: Infeed, collector: AnchorCollector) -> None:
        def after_update() -> bool:
            if collector.per_update:
                self._loop.broadcast_weights(self._optimizer.updater)
                self._optimizer.share_gradients(self._loop.mesh.pipeline_group)
                collector.add_update(self._on_device.snapshot(collector.per_update))
            return False

        planned = self._loop.train_state.updates + self.dataFlow.batchesPerStep()
        horizon = planned if planned >= _MIN_UPDATES_TO_COMPILE else 0
        self._loop.execute(infeed, collector.passes, self._optimizer.updater, horizon, after_update)
