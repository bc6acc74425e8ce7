"""Sets a model's accumulation and pipeline as Graphcore's CNN application does."""

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.engine.plan import check_device_mapping
from treadle.errors import DimensionError, InputError, nearest


def configure_model(
    model: Any,
    gradient_accumulation_count: int,
    pipeline_splits: Sequence[str] = (),
    device_mapping: Sequence[int] | None = None,
    pipeline_schedule: Any = "Grouped",
    available_memory_proportion: Sequence[float] = (),
    optimizer_state_offloading: bool = True,
) -> Any:
    """Configure and return a model that was built in an `IPUStrategy` scope. Accumulated gradients are averaged.

    Args:
        pipeline_splits: The layers that start a stage, in the order that they run.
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
    assignments = model.get_pipeline_stage_assignment()
    _assign(assignments, pipeline_splits)
    stages = len(pipeline_splits) + 1
    check_device_mapping(device_mapping or (), stages)
    if len(available_memory_proportion) not in (0, 1, 2 * stages):
        raise DimensionError(
            f"available_memory_proportion has {len(available_memory_proportion)} values for {stages} stages; "
            f"give 1 or {2 * stages}"
        )
    if pipeline_splits:
        model.set_pipelining_options(
            gradient_accumulation_count,
            list(device_mapping) if device_mapping else None,
            gradient_accumulation_reduction_method="running_mean",
            pipeline_schedule=pipeline_schedule,
        )
        model.set_pipeline_stage_assignment(assignments)
    else:
        model.set_gradient_accumulation_options(gradient_accumulation_count, "running_mean")
        model.reset_pipeline_stage_assignment()
    return model


def _assign(assignments: list[Any], splits: Sequence[str]) -> None:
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
        raise NameError(f"pipeline_splits names {name!r}, which is not a layer of the model{nearest(name, seen)}")


def _layer_calls(assignments: list[Any], around: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each layer's assignment, after the names of its nested models and its own."""
    for assignment in assignments:
        if hasattr(assignment, "nested_model"):
            yield from _layer_calls(assignment.pipeline_stage_assignments, (*around, assignment.nested_model.name))
        else:
            yield (*around, assignment.layer.name), assignment
