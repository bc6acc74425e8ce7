"""The enums and argument checks behind a model's `set_…_options` methods."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum, IntEnum
from numbers import Integral
from typing import Any, TypeVar

import keras

from treadle.engine.plan import Plan
from treadle.errors import InputError, UnsupportedError, did_you_mean, join_or
from treadle.ipu.hints import KEYWORD_HINTS

GradientAccumulationReductionMethod = IntEnum("GradientAccumulationReductionMethod", "SUM MEAN RUNNING_MEAN", start=0)
PipelineSchedule = IntEnum("PipelineSchedule", "Grouped Interleaved Sequential", start=0)
RecomputationMode = IntEnum(
    "RecomputationMode", "Auto RecomputeThenBackpropagate RecomputeAndBackpropagateInterleaved", start=0
)
ReplicatedMetricReductionMethod = IntEnum("ReplicatedMetricReductionMethod", "NONE LIST SUM MEAN", start=0)

_Member = TypeVar("_Member", bound=Enum)


def parse_enum(enum: type[_Member], value: Any, name: str) -> _Member:
    """Return the member of `enum` for `value`, a member or its name in any case. Errors call the argument `name`."""
    for candidate in enum:
        if value is candidate or (isinstance(value, str) and value.lower() == candidate.name.lower()):
            return candidate
    raise InputError(f"{name}={value!r} is not valid; use {join_or(enum.__members__)}")


def check_int(value: Any, name: str, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name}={value!r} is not valid; use a whole number, {minimum} or more")
    return int(value)


def check_hints(method: str, kwargs: Mapping[str, Any]) -> None:
    for name in kwargs:
        if name not in KEYWORD_HINTS[method]:
            raise UnsupportedError(f"{method} does not support {name}{did_you_mean(name, KEYWORD_HINTS[method])}")


@dataclass(frozen=True)
class AccumulationOptions:
    """Gradient accumulation settings. A model keeps one set for running pipelined, and one for running unpipelined."""

    steps: int | None = None
    averaged: bool = False
    device_mapping: list[int] = field(default_factory=list)
    schedule: str = "grouped"
    shard: str = "none"

    def updated(
        self, steps: int | None, method: Any, dtype: Any, mapping: Any = None, schedule: Any = None, shard: str = "none"
    ) -> "AccumulationOptions":
        """Return new settings. `steps` and `mapping` keep their old values if None; the others are always replaced."""
        if dtype is not None and keras.backend.standardize_dtype(dtype) != "float32":
            raise UnsupportedError(f"gradients are accumulated in float32, so the dtype cannot be {dtype}")
        method = parse_enum(GradientAccumulationReductionMethod, method, "gradient_accumulation_reduction_method")
        schedule = parse_enum(PipelineSchedule, schedule or "Grouped", "pipeline_schedule").name
        steps = self.steps if steps is None else steps
        mapping = self.device_mapping if mapping is None else mapping
        checked = Plan(1, accumulation=1 if steps is None else steps, device_mapping=mapping, schedule=schedule)
        averaged = method is not GradientAccumulationReductionMethod.SUM
        devices = [int(device) for device in checked.device_mapping]
        return AccumulationOptions(steps and checked.accumulation, averaged, devices, checked.schedule, shard)

    def to_json(self) -> dict[str, Any]:
        """Without sharding, this is still format 1."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("shard", "none")}
