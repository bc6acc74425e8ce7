"""Builds a session's model, program, `Plan` and `Loop` from its constructor's arguments."""

import copy
import time
from dataclasses import replace
from numbers import Integral

import torch

from popart.attributes import IPU, STAGE
from popart.dataflow import BatchCounts, DataFlow
from popart.devices import DeviceInfo
from popart.enums import DeviceType, ReductionType, ReplicatedTensorSharding, VirtualGraphMode
from popart.errors import popart_exception, require
from popart.model import Model, read_model
from popart.options import Patterns, SessionOptions
from popart.program import SessionProgram
from popart.tensor_ids import TensorIds
from popart.tensor_info import InputShapeInfo
from treadle.engine import hardware
from treadle.engine.core import FunctionObjective
from treadle.engine.distributed import world_group
from treadle.engine.layout import sharded_if_possible
from treadle.engine.loop import Loop
from treadle.engine.plan import Plan
from treadle.onnx import files


class SessionParts:
    """The parts of a session that do not depend on the optimizer. `loss` is None for inference."""

    def __init__(
        self,
        source: files.Source,
        flow: DataFlow,
        loss: str | None,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
    ) -> None:
        require("patterns", patterns, Patterns, optional=True)
        if not isinstance(device, DeviceInfo):
            raise popart_exception(f"deviceInfo must come from a DeviceManager, but is {device!r}")
        require("dataFlow", flow, DataFlow)
        require("inputShapeInfo", shapes, InputShapeInfo, optional=True)
        require("userOptions", options, SessionOptions, optional=True)
        self.flow = flow
        self.options = options = copy.copy(options or SessionOptions())
        proto = read_model(source)
        self.ids = TensorIds(proto.graph, training=loss is not None)
        if loss is not None:
            self.ids.require(loss, f"the loss {loss!r}")
        wanted, strided = self.ids.to_compute(flow.anchors()), options.groupNormStridedChannelGrouping
        shapes, patterns = shapes or InputShapeInfo(), patterns or Patterns()
        self.model = model = Model(proto, wanted, loss, shapes, patterns, strided=strided)
        self.per_pass = self.ids.per_pass(flow.anchors(), [*model.weights, *model.statistics])
        self.program = SessionProgram(model, self.per_pass.values(), pipelined=options.enablePipelining)

        float64 = any(model.info(name).torch == torch.float64 for name in model.graph.outputs)
        plan = _plan_for(options, training=loss is not None, float64=float64)
        self.counts = BatchCounts(flow.batchesPerStep(), plan.accumulation, plan.replicas)
        if options.enablePipelining:
            _check_pipeline(options, model, device, self.counts)
            plan = replace(plan, device_mapping=self.program.device_mapping())
        if loss is not None:
            plan = sharded_if_possible(plan, _shard_for(options), len(plan.device_mapping) or 1, world_group().size)
        objective = FunctionObjective({"loss": lambda value, _: value}, hardware.dtypes(plan.precision).data)
        self.device = hardware.device_for(plan.precision)
        self.loop = Loop(self.program, objective, plan, self.device)


def _plan_for(options: SessionOptions, *, training: bool, float64: bool) -> Plan:
    """Return the `Plan`. It always sums gradients, so that anchors see them unscaled; the optimizer takes any mean."""
    if options.enableDistributedReplicatedGraphs:
        raise popart_exception("enableDistributedReplicatedGraphs is not supported; give all replicas and use torchrun")
    if options.enableGradientAccumulation and not training:
        raise popart_exception("enableGradientAccumulation is for training sessions only")
    if options.accumulationAndReplicationReductionType not in (ReductionType.Sum, ReductionType.Mean):
        raise popart_exception("accumulationAndReplicationReductionType must be Sum or Mean")
    return Plan(
        1,
        accumulation=_count(options, "accumulationFactor", "enableGradientAccumulation"),
        replicas=_count(options, "replicatedGraphCount", "enableReplicatedGraphs"),
        reduction="sum",
        precision="64.64" if float64 else "32.32",
        stochastic_rounding=bool(options.enableStochasticRounding),
        check_numerics=bool(options.enableFloatingPointChecks),
        seed=world_group().from_rank_zero(time.time_ns),
        compile=options.compile,
    )


def _shard_for(options: SessionOptions) -> str:
    def is_sharded(kind: str) -> bool:
        location = getattr(options, f"{kind}TensorLocationSettings").location
        return location.replicatedTensorSharding == ReplicatedTensorSharding.On

    if is_sharded("weight"):
        return "weights"
    return "optimizer" if is_sharded("optimizerState") or is_sharded("accumulator") else "none"


def _check_pipeline(options: SessionOptions, model: Model, device: DeviceInfo, counts: BatchCounts) -> None:
    """Refuse the pipelines that Graphcore's PopART refuses, so that a program that runs here is valid there too."""
    if options.virtualGraphMode == VirtualGraphMode.Off:
        raise popart_exception("enablePipelining needs a virtualGraphMode other than Off")
    annotations = [node.annotations for node in model.graph.nodes]
    ipus, stages = ({each[key] for each in annotations if key in each} for key in (IPU, STAGE))
    if device.type != DeviceType.Cpu and device.numIpus < 2:
        raise popart_exception(f"enablePipelining needs more than 1 IPU, but the device has {device.numIpus}")
    forward = len(stages or ipus)
    if options.virtualGraphMode == VirtualGraphMode.Auto and not stages:
        forward = device.numIpus // counts.replicas
    # PopART counts forward and backward stages separately, except for the last, which does both.
    needed = forward if model.loss is None else 2 * forward - 1
    name, depth = "batchesPerStep", counts.batches
    if options.enableGradientAccumulation:
        name, depth = "accumulationFactor", counts.accumulation
    if depth < needed:
        raise popart_exception(f"the pipeline has {needed} stages, so {name} must be at least that, not {depth}")


def _count(options: SessionOptions, name: str, flag: str) -> int:
    count = getattr(options, name)
    if not isinstance(count, Integral) or int(count) < 1:
        raise popart_exception(f"{name} must be a whole number above 0, not {count!r}")
    if count != 1 and not getattr(options, flag):
        raise popart_exception(f"{name} is {count}, but {flag} is off")
    return int(count)
