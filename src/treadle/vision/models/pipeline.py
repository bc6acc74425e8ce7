"""Sets a model's accumulation and pipeline as Graphcore's CNN application does."""

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.engine.plan import SCHEDULES, Plan, check_device_mapping
from treadle.errors import DimensionError, InputError, UnsupportedError, did_you_mean, join_or


def configure_model(
    model: Any,
    gradient_accumulation_count: int,
    pipeline_splits: Sequence[str] | None = None,
    device_mapping: Sequence[int] | None = None,
    pipeline_schedule: Any = "Grouped",
    available_memory_proportion: Sequence[float] | None = None,
    optimizer_state_offloading: bool = True,
) -> Any:
    """Configure and return a model that was built in an `IPUStrategy` scope. Accumulated gradients are averaged.

    Each call replaces the options of the one before.

    Args:
        pipeline_splits: The layers that start a stage, in the order that they run. With none, the model keeps
            the stages of its `PipelineStage` blocks, if it has any.
        device_mapping: A device for each stage. An empty one gives each stage its own.
        available_memory_proportion: A hardware hint: one value, or two for each stage.
        optimizer_state_offloading: A hardware hint.

    Raises:
        NameError: A split is not a layer of the model, or is out of order.
        DimensionError: The mapping or the proportions do not fit the stages.
    """
    if not hasattr(model, "set_pipelining_options"):
        raise InputError(
            f"{model.name} was not built in an IPUStrategy scope; outside one, use accelerate with Plan(splits=...)"
        )
    if isinstance(pipeline_splits, str):
        raise InputError(f"pipeline_splits={pipeline_splits!r} is not valid; use a list of names")
    schedule = getattr(pipeline_schedule, "name", pipeline_schedule or "Grouped")
    if str(schedule).lower() not in SCHEDULES:
        raise InputError(f"pipeline_schedule={schedule!r} is not valid; use {join_or(map(str.title, SCHEDULES))}")
    plan = Plan(1, accumulation=gradient_accumulation_count, device_mapping=device_mapping or ())
    if pipeline_splits:
        assignments = model.get_pipeline_stage_assignment()
        _assign_stages(assignments, pipeline_splits)
    else:
        model.reset_pipeline_stage_assignment()
        assignments = _assignments_of_blocks(model)
    numbers = {assignment.pipeline_stage for _, assignment in _layer_calls(assignments)} - {None}
    stages, proportions = max(numbers, default=0) + 1, len(available_memory_proportion or ())
    check_device_mapping(plan.device_mapping, stages)
    if proportions not in (0, 1, 2 * stages):
        raise DimensionError(
            f"available_memory_proportion has {proportions} values for {stages} stages; give 1 or {2 * stages}"
        )
    if pipeline_splits:
        model.set_pipeline_stage_assignment(assignments)
    model.reset_accumulation_options()
    if numbers:
        model.set_pipelining_options(
            plan.accumulation,
            plan.device_mapping,
            gradient_accumulation_reduction_method="running_mean",
            pipeline_schedule=schedule,
        )
    else:
        model.set_gradient_accumulation_options(plan.accumulation, "running_mean")
    return model


def _assignments_of_blocks(model: Any) -> list[Any]:
    try:
        return list(model.get_pipeline_stage_assignment())
    except UnsupportedError:  # A subclassed model has no graph, and so no stages.
        return []


def _assign_stages(assignments: list[Any], splits: Sequence[str]) -> None:
    stage, seen = 0, list[str]()
    for names, assignment in _layer_calls(assignments):
        if seen and stage < len(splits) and splits[stage] in names and splits[stage] not in seen:
            stage += 1
        assignment.pipeline_stage = stage
        seen += names
    if stage < len(splits):
        name, previous = splits[stage], repr(splits[stage - 1]) if stage else "the start of the model"
        if name in seen:
            raise NameError(f"pipeline_splits must be in the order that they run, but {name!r} is not after {previous}")
        raise NameError(f"pipeline_splits names {name!r}, which is not a layer of the model{did_you_mean(name, seen)}")


def _layer_calls(assignments: list[Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield (names, assignment) for each layer call. The names are those of the enclosing models, then the layer's."""
    for assignment in assignments:
        if hasattr(assignment, "nested_model"):
            yield from _layer_calls(assignment.pipeline_stage_assignments, (*parents, assignment.nested_model.name))
        else:
            yield (*parents, assignment.layer.name), assignment
