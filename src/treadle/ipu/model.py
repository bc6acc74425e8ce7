"""The methods that a model gains inside an `IPUStrategy` scope, and the plan that they add up to."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
from keras import tree

from treadle.engine.plan import Plan, check_device_mapping
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.ipu import assignment, config
from treadle.ipu.options import Accumulation, RecomputationMode, ReplicatedMetricReductionMethod, check_hints, member
from treadle.keras.data import Batch
from treadle.keras.runner import Runner
from treadle.keras.session import Setup

log = logging.getLogger("treadle")

_FILE, _FORMAT_VERSION = "treadle_ipu.json", 1
_METHODS = (
    "get_pipeline_stage_assignment",
    "load_assets",
    "print_pipeline_stage_assignment_summary",
    "reset_accumulation_options",
    "reset_pipeline_stage_assignment",
    "save_assets",
    "set_asynchronous_callbacks",
    "set_gradient_accumulation_options",
    "set_infeed_queue_options",
    "set_outfeed_queue_options",
    "set_pipeline_stage_assignment",
    "set_pipelining_options",
    "set_replication_options",
)


class IPURunner(Runner):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._plain = self._pipelined = Accumulation()
        self._table: assignment.Table = {}
        self._every_update = False
        self._warned_of: Accumulation | None = None

    def attach(self) -> None:
        super().attach()
        vars(self.model).update({name: getattr(self, name) for name in _METHODS})

    def batch_size(self, given: int | None, *, training: bool) -> int:
        return given or 32

    def period(self) -> int:
        return 1 if self._every_update else super().period()

    def adapt(self, batch: Batch) -> Batch:
        """Keras 2 gave a single target to every output."""
        inputs, (target, weights) = batch
        outputs = getattr(self.model, "_outputs_struct", None)
        if target is not None and not tree.is_nested(target) and len(tree.flatten(outputs)) > 1:
            target = tree.map_structure(lambda _: target, outputs)
        return inputs, (target, weights)

    def setup(self, micro_batch: int, *, training: bool) -> Setup:
        system, stages = config.system(), assignment.stages_of(self.model, self._table)
        count, options = max(stages, default=0) + 1, self._pipelined if stages else self._plain
        check_device_mapping(options.device_mapping, count)
        needed = max(options.device_mapping, default=count - 1) + 1
        if system.devices is not None and needed > system.devices:
            raise DimensionError(f"the pipeline needs {needed} devices, but auto_select_ipus={system.devices}")
        # A replica takes a power of two of devices.
        replicas = max((system.devices or 1) >> (needed - 1).bit_length(), 1)
        if training:
            self._check_steps(options.steps, pipelined=bool(stages))
            self._report_unused(pipelined=bool(stages))
        plan = Plan(
            micro_batch,
            accumulation=options.steps or 1,
            replicas=replicas,
            norm_group=system.norm_group if training else 1,
            reduction="sum_replicas" if options.averaged else "sum",
            stochastic_rounding=system.stochastic_rounding,
            check_numerics=system.check_numerics,
            seed=system.seed,
            recompute=system.recompute and count > 1,
            schedule=options.schedule,
            device_mapping=options.device_mapping,
        )
        return Setup(plan, stages)

    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        use_v2_gradient_accumulation_optimizer: bool = False,
        *,
        dtype: Any = None,
        **hints: Any,
    ) -> None:
        """Set the accumulation of a model that is not a pipeline. Replicas are always summed."""
        check_hints("set_gradient_accumulation_options", hints)
        steps, method = gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method
        self._plain = self._plain.changed(steps, method, dtype)

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        device_mapping: list[int] | None = None,
        accumulate_outfeed: bool | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        *,
        pipeline_schedule: Any = None,
        gradient_accumulation_dtype: Any = None,
        **hints: Any,
    ) -> None:
        """Set the accumulation and the layout of a model that has pipeline stages."""
        check_hints("set_pipelining_options", hints)
        member(RecomputationMode, hints.get("recomputation_mode") or "Auto", "recomputation_mode")
        steps, method = gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method
        dtype = gradient_accumulation_dtype
        self._pipelined = self._pipelined.changed(steps, method, dtype, device_mapping, pipeline_schedule)

    def reset_accumulation_options(self) -> None:
        """Undo `set_gradient_accumulation_options` and `set_pipelining_options`. Graphcore has no such method."""
        self._plain = self._pipelined = Accumulation()

    def set_replication_options(self, replicated_metric_reduction_method: Any = "NONE") -> None:
        name = "replicated_metric_reduction_method"
        method = member(ReplicatedMetricReductionMethod, replicated_metric_reduction_method, name).name
        if method in ("LIST", "SUM"):
            raise UnsupportedError(f"{name}={method} is not supported: logs cover all replicas; use an outfeed queue")

    def set_infeed_queue_options(self, **hints: Any) -> None:
        check_hints("set_infeed_queue_options", hints)

    def set_outfeed_queue_options(self, **hints: Any) -> None:
        check_hints("set_outfeed_queue_options", hints)

    def set_asynchronous_callbacks(self, asynchronous: bool = False) -> None:
        """Call the batch callbacks for every update, whatever `steps_per_execution` is."""
        self._every_update = asynchronous

    def get_pipeline_stage_assignment(self) -> list[assignment.Assignment]:
        """Return one object for each layer call, in the order that they run. Set their `pipeline_stage`."""
        return assignment.assignments_of(self.model, self._table)

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment: list[Any]) -> None:
        """Take what `get_pipeline_stage_assignment` returned or, for a Sequential model, a stage for each layer."""
        self._table = assignment.table_of(self.model, pipeline_stage_assignment)

    def reset_pipeline_stage_assignment(self) -> None:
        """Undo `set_pipeline_stage_assignment`."""
        self._table = {}

    def print_pipeline_stage_assignment_summary(
        self, line_length: int | None = None, print_fn: Callable[[str], object] | None = None
    ) -> None:
        for line in assignment.summary(self.model.name, self.get_pipeline_stage_assignment(), line_length or 89):
            (print_fn or print)(line)

    def save_assets(self, folder: str) -> None:
        """Keras calls this when it saves the model. Plain Keras ignores the file."""
        self._inherited("save_assets", folder)
        stages = self._table or assignment.table_of_tags(self.model)
        if stages or not self._plain == self._pipelined == Accumulation():
            options = {"plain": asdict(self._plain), "pipelined": asdict(self._pipelined), "stages": stages}
            Path(folder, _FILE).write_text(json.dumps({"format_version": _FORMAT_VERSION} | options), encoding="utf-8")

    def load_assets(self, folder: str | None) -> None:
        self._inherited("load_assets", folder)
        if folder and Path(folder, _FILE).exists():
            saved = json.loads(Path(folder, _FILE).read_text(encoding="utf-8"))
            if saved["format_version"] > _FORMAT_VERSION:
                raise InputError(f"the model's IPU options have format {saved['format_version']}; upgrade treadle")
            self._plain, self._pipelined = Accumulation(**saved["plain"]), Accumulation(**saved["pipelined"])
            self._table = saved["stages"]

    def _inherited(self, method: str, folder: str | None) -> None:
        if hasattr(type(self.model), method):
            getattr(type(self.model), method)(self.model, folder)

    def _report_unused(self, *, pipelined: bool) -> None:
        if not pipelined and self._plain.steps is None and self._pipelined.steps is not None:
            raise InputError("set_pipelining_options was called, but the model has no pipeline stages")
        unused = self._plain if pipelined else self._pipelined
        if unused not in (Accumulation(), self._warned_of):
            self._warned_of = unused  # Each epoch asks for the plan again.
            methods = "set_gradient_accumulation_options", "set_pipelining_options"
            ignored, used = methods if pipelined else methods[::-1]
            has = "has" if pipelined else "has no"
            log.warning("%s has no effect: %s %s pipeline stages, so %s applies", ignored, self.model.name, has, used)

    def _check_steps(self, accumulation: int | None, *, pipelined: bool) -> None:
        if pipelined and accumulation is None:
            raise InputError("a pipeline needs set_pipelining_options(gradient_accumulation_steps_per_replica=...)")
        steps = self.model.steps_per_execution
        if steps > 1 and steps % (accumulation or 1):
            raise RuntimeError(f"steps_per_execution={steps} is not a multiple of {accumulation} accumulation steps")
