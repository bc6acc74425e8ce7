"""The Graphcore methods that a Keras model gains in an `IPUStrategy` scope, and the `Plan` built from them."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import tree

from treadle.engine.distributed import world_group
from treadle.engine.layout import sharded_if_possible
from treadle.engine.plan import Plan, check_device_mapping
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.ipu import config, stage_assignment
from treadle.ipu.options import (
    AccumulationOptions,
    RecomputationMode,
    ReplicatedMetricReductionMethod,
    check_hints,
    parse_enum,
)
from treadle.keras.data import Batch
from treadle.keras.runner import Runner
from treadle.keras.session import Setup

log = logging.getLogger("treadle")

_ASSET, _FORMAT_VERSION = "treadle_ipu.json", 2


class IPURunner(Runner):
    """Runs a model with Graphcore's options. `attach` copies the public methods that are new here onto the model."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._unpipelined = self._pipelined = AccumulationOptions()
        self._stage_table: stage_assignment.StageTable = {}
        self._asynchronous_callbacks = False
        self._warned_about: AccumulationOptions | None = None

    def attach(self) -> None:
        super().attach()
        added = [name for name in vars(IPURunner) if not name.startswith("_") and name not in vars(Runner)]
        vars(self.model).update({name: getattr(self, name) for name in added})

    def batch_size(self, requested: int | None, *, training: bool) -> int:
        return requested or 32

    def callback_interval(self) -> int:
        return 1 if self._asynchronous_callbacks else super().callback_interval()

    def transform_batch(self, batch: Batch) -> Batch:
        """Repeat a single target for every model output, as Keras 2 did."""
        inputs, (target, weights) = batch
        outputs = getattr(self.model, "_outputs_struct", None)
        if target is not None and not tree.is_nested(target) and len(tree.flatten(outputs)) > 1:
            target = tree.map_structure(lambda _: target, outputs)
        return inputs, (target, weights)

    def setup(self, micro_batch: int, *, training: bool) -> Setup:
        system, stages = config.system(), stage_assignment.stages_of(self.model, self._stage_table)
        num_stages, options = max(stages, default=0) + 1, self._pipelined if stages else self._unpipelined
        check_device_mapping(options.device_mapping, num_stages)
        needed = max(options.device_mapping, default=num_stages - 1) + 1
        if system.devices is not None and needed > system.devices:
            raise DimensionError(f"the pipeline needs {needed} devices, but auto_select_ipus={system.devices}")
        # As on IPUs, a replica's device count is rounded up to a power of two.
        replicas = max((system.devices or 1) >> (needed - 1).bit_length(), 1)
        if training:
            self._check_steps(options.steps, pipelined=bool(stages))
            self._check_unused_options(pipelined=bool(stages))
        plan = Plan(
            micro_batch,
            accumulation=options.steps or 1,
            replicas=replicas,
            norm_group=system.norm_group if training else 1,
            reduction="sum_replicas" if options.averaged else "sum",
            stochastic_rounding=system.stochastic_rounding,
            check_numerics=system.check_numerics,
            seed=system.seed,
            recompute=system.recompute and num_stages > 1,
            schedule=options.schedule,
            device_mapping=options.device_mapping,
        )
        return Setup(sharded_if_possible(plan, options.shard, num_stages, world_group().size), stages)

    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        use_v2_gradient_accumulation_optimizer: bool = False,
        *,
        dtype: Any = None,
        replicated_optimizer_state_sharding: bool | None = False,
        **hints: Any,
    ) -> None:
        """Configure gradient accumulation for a model without pipeline stages. Replicas' gradients are summed."""
        check_hints("set_gradient_accumulation_options", hints)
        steps, method = gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method
        shard = "optimizer" if replicated_optimizer_state_sharding else "none"
        self._unpipelined = self._unpipelined.updated(steps, method, dtype, shard=shard)

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        device_mapping: list[int] | None = None,
        accumulate_outfeed: bool | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        *,
        pipeline_schedule: Any = None,
        gradient_accumulation_dtype: Any = None,
        replicated_optimizer_state_sharding: bool | None = False,
        replicated_weight_sharding: bool | None = None,
        **hints: Any,
    ) -> None:
        """Configure gradient accumulation, the device mapping and the schedule for a model with pipeline stages."""
        check_hints("set_pipelining_options", hints)
        parse_enum(RecomputationMode, hints.get("recomputation_mode") or "Auto", "recomputation_mode")
        steps, method = gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method
        dtype = gradient_accumulation_dtype
        shard = "optimizer" if replicated_optimizer_state_sharding else "none"
        shard = "weights" if replicated_weight_sharding else shard
        self._pipelined = self._pipelined.updated(steps, method, dtype, device_mapping, pipeline_schedule, shard)

    def reset_accumulation_options(self) -> None:
        """Undo `set_gradient_accumulation_options` and `set_pipelining_options`. Graphcore has no such method."""
        self._unpipelined = self._pipelined = AccumulationOptions()

    def set_replication_options(self, replicated_metric_reduction_method: Any = "NONE") -> None:
        name = "replicated_metric_reduction_method"
        method = parse_enum(ReplicatedMetricReductionMethod, replicated_metric_reduction_method, name).name
        if method in ("LIST", "SUM"):
            raise UnsupportedError(f"{name}={method} is not supported: logs cover all replicas; use an outfeed queue")

    def set_infeed_queue_options(self, **hints: Any) -> None:
        check_hints("set_infeed_queue_options", hints)

    def set_outfeed_queue_options(self, **hints: Any) -> None:
        check_hints("set_outfeed_queue_options", hints)

    def set_asynchronous_callbacks(self, asynchronous: bool = False) -> None:
        """Call the batch callbacks for every update, whatever `steps_per_execution` is."""
        self._asynchronous_callbacks = asynchronous

    def get_pipeline_stage_assignment(self) -> list[stage_assignment.Assignment]:
        """Return an assignment for each layer call, in execution order, whose `pipeline_stage` the caller can set."""
        return stage_assignment.assignments_of(self.model, self._stage_table)

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment: list[Any]) -> None:
        """Set the stages from `get_pipeline_stage_assignment`'s list or, for a Sequential, from one int per layer."""
        self._stage_table = stage_assignment.table_from_assignments(self.model, pipeline_stage_assignment)

    def reset_pipeline_stage_assignment(self) -> None:
        self._stage_table = {}

    def print_pipeline_stage_assignment_summary(
        self, line_length: int | None = None, print_fn: Callable[[str], object] | None = None
    ) -> None:
        assignments = self.get_pipeline_stage_assignment()
        for line in stage_assignment.summary_lines(self.model.name, assignments, line_length or 89):
            (print_fn or print)(line)

    def save_assets(self, folder: str) -> None:
        """Keras's saving hook. It stores the IPU options in an extra file, which plain Keras ignores on loading."""
        self._call_model_hook("save_assets", folder)
        stages = self._stage_table or stage_assignment.table_from_blocks(self.model)
        if stages or not self._unpipelined == self._pipelined == AccumulationOptions():
            options = {"plain": self._unpipelined.to_json(), "pipelined": self._pipelined.to_json(), "stages": stages}
            version = 1 if self._unpipelined.shard == self._pipelined.shard == "none" else _FORMAT_VERSION
            Path(folder, _ASSET).write_text(json.dumps({"format_version": version} | options), encoding="utf-8")

    def load_assets(self, folder: str | None) -> None:
        self._call_model_hook("load_assets", folder)
        if folder and Path(folder, _ASSET).exists():
            saved = json.loads(Path(folder, _ASSET).read_text(encoding="utf-8"))
            if saved["format_version"] > _FORMAT_VERSION:
                raise InputError(f"the model's IPU options have format {saved['format_version']}; upgrade treadle")
            self._unpipelined = AccumulationOptions(**saved["plain"])
            self._pipelined = AccumulationOptions(**saved["pipelined"])
            self._stage_table = saved["stages"]

    def _call_model_hook(self, method: str, folder: str | None) -> None:
        if hasattr(type(self.model), method):
            getattr(type(self.model), method)(self.model, folder)

    def _check_unused_options(self, *, pipelined: bool) -> None:
        if not pipelined and self._unpipelined.steps is None and self._pipelined.steps is not None:
            raise InputError("set_pipelining_options was called, but the model has no pipeline stages")
        unused = self._unpipelined if pipelined else self._pipelined
        if unused not in (AccumulationOptions(), self._warned_about):
            self._warned_about = unused  # Warn only once, although `setup` runs in every epoch.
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
