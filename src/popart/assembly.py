"""Puts a session's model, program and loop together from what the user gave."""

import copy
from dataclasses import replace

import torch

from popart import planning
from popart.dataflow import Counts, DataFlow
from popart.devices import DeviceInfo
from popart.errors import popart_exception, require
from popart.model import Model, read_model
from popart.options import SessionOptions
from popart.program import SessionProgram
from popart.sources import Ids
from popart.tensor_info import InputShapeInfo
from treadle.engine import hardware
from treadle.engine.core import FunctionObjective
from treadle.engine.loop import Loop
from treadle.onnx import files


class Assembly:
    """All of a session that does not depend on an optimizer. `loss` is None in inference."""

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
        require("dataFlow", flow, DataFlow)
        require("inputShapeInfo", shapes, InputShapeInfo, optional=True)
        require("userOptions", options, SessionOptions, optional=True)
        self.flow = flow
        self.options = options = copy.copy(options or SessionOptions())
        proto = read_model(source)
        self.ids = Ids(proto.graph, training=loss is not None)
        if loss is not None:
            self.ids.require(loss, f"the loss {loss!r}")
        wanted, strided = self.ids.to_compute(flow.anchors()), options.groupNormStridedChannelGrouping
        self.model = model = Model(proto, wanted, loss, shapes or InputShapeInfo(), strided=strided)
        self.in_passes = self.ids.in_passes(flow.anchors(), [*model.weights, *model.statistics])
        self.program = SessionProgram(model, self.in_passes.values(), pipelined=options.enablePipelining)

        doubles = any(model.info(name).torch == torch.float64 for name in model.graph.outputs)
        plan = planning.plan_for(options, training=loss is not None, doubles=doubles)
        self.counts = Counts(flow.batchesPerStep(), plan.accumulation, plan.replicas)
        if options.enablePipelining:
            planning.check_pipeline(options, model, device, self.counts)
            plan = replace(plan, device_mapping=self.program.device_mapping())
        objective = FunctionObjective({"loss": lambda value, _: value}, hardware.dtypes(plan.precision).data)
        self.device = hardware.default_device()
        self.loop = Loop(self.program, objective, plan, self.device)
