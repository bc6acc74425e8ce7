"""Turns `SessionOptions` into the engine's plan."""

import time
from numbers import Integral

from popart.attributes import IPU, STAGE
from popart.dataflow import Counts
from popart.devices import DeviceInfo
from popart.enums import DeviceType, ReductionType, VirtualGraphMode
from popart.errors import popart_exception
from popart.model import Model
from popart.options import SessionOptions
from treadle.engine.distributed import world_group
from treadle.engine.plan import Plan


def plan_for(options: SessionOptions, *, training: bool, doubles: bool) -> Plan:
    """The engine adds the gradients up, so that an anchor has a micro-batch's own. The optimizer takes any mean."""
    if options.enableDistributedReplicatedGraphs:
        raise popart_exception(
            "enableDistributedReplicatedGraphs is not supported; state all replicas, and start with torchrun"
        )
    if options.enableGradientAccumulation and not training:
        raise popart_exception("enableGradientAccumulation is for training sessions only")
    if options.accumulationAndReplicationReductionType not in (ReductionType.Sum, ReductionType.Mean):
        raise popart_exception("accumulationAndReplicationReductionType must be Sum or Mean")
    return Plan(
        1,
        accumulation=_count(options, "accumulationFactor", "enableGradientAccumulation"),
        replicas=_count(options, "replicatedGraphCount", "enableReplicatedGraphs"),
        reduction="sum",
        precision="64.64" if doubles else "32.32",
        stochastic_rounding=bool(options.enableStochasticRounding),
        check_numerics=bool(options.enableFloatingPointChecks),
        seed=world_group().from_rank_zero(time.time_ns),
        compile=options.compile,
    )


def check_pipeline(options: SessionOptions, model: Model, device: DeviceInfo, counts: Counts) -> None:
    """Refuse what Graphcore's PopART refuses, so that a program that runs here has a plan that would run there."""
    if options.virtualGraphMode == VirtualGraphMode.Off:
        raise popart_exception("enablePipelining needs a virtualGraphMode other than Off")
    ipus, stages = ({node.notes[key] for node in model.graph.nodes if key in node.notes} for key in (IPU, STAGE))
    if device.type != DeviceType.Cpu and device.numIpus < 2:
        raise popart_exception(f"enablePipelining needs more than 1 IPU, but the device has {device.numIpus}")
    forward = len(stages or ipus)
    if options.virtualGraphMode == VirtualGraphMode.Auto and not stages:
        forward = device.numIpus // counts.replicas
    # The last stage runs its forward and backward passes together.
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
