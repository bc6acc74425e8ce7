"""A model's pipeline stages, as the lists of assignments that Graphcore's methods take and return."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from treadle.errors import InputError, UnsupportedError
from treadle.ipu.tags import TAG, checked_stage, tagged_stage
from treadle.keras.graph import Call, Graph, Site, functional_of
from treadle.keras.stages import check_stages

Table = dict[str, int]
"""Stages by the place of a call, as in "encoder:0/dense:1". That of a nested model covers all its calls."""


@dataclass
class LayerAssignment:
    layer: Any
    node_index: int
    inbound_layers: list[Any]
    pipeline_stage: int | None


@dataclass
class NestedModelAssignment:
    nested_model: Any
    node_index: int
    inbound_layers: list[Any]
    pipeline_stage_assignments: list["Assignment"]


Assignment = LayerAssignment | NestedModelAssignment


def stages_of(model: keras.Model, table: Table) -> list[int]:
    """Return the stage of each call of the model's graph, or nothing if it is not a pipeline."""
    if functional_of(model) is None:
        if table or any(TAG in vars(layer) for layer in model._flatten_layers(include_self=False)):
            raise _no_graph(model)
        return []
    calls = _calls(model)
    stages = [_stage(model, call, table) for call in calls]
    return [] if set(stages) <= {None} else _complete(calls, stages)


def assignments_of(model: keras.Model, table: Table) -> list[Assignment]:
    def nest(calls: Sequence[Call], depth: int) -> Iterator[Assignment]:
        for site, group in itertools.groupby(calls, lambda call: call.path[depth]):
            inner = list(group)
            if len(inner[0].path) == depth + 1:
                yield LayerAssignment(site.operation, site.number, site.sources, _stage(model, inner[0], table))
            else:
                yield NestedModelAssignment(site.operation, site.number, site.sources, list(nest(inner, depth + 1)))

    return list(nest(_calls(model), 0))


def table_of(model: keras.Model, assignments: Any) -> Table:
    """Check what the user has assigned."""
    if not isinstance(assignments, list):
        raise InputError(f"the pipeline stage assignment must be a list; found {type(assignments).__name__}")
    if isinstance(model, keras.Sequential) and not any(isinstance(item, Assignment) for item in assignments):
        return _table_of_numbers(model.layers, [checked_stage(stage) for stage in assignments])
    calls, given = _calls(model), list(_flatten(assignments))
    if len(given) != len(calls):
        raise InputError(f"the stage assignment covers {len(given)} layer calls, but the model has {len(calls)}")
    for call, (_, item) in zip(calls, given, strict=True):
        if item.layer is not call.operation or item.node_index != call.path[-1].number:
            raise InputError(
                f"the pipeline stage assignment has {item.layer.name} where {call.operation.name} belongs; "
                "keep the order of get_pipeline_stage_assignment"
            )
    stages = _complete(calls, [item.pipeline_stage for _, item in given])
    return {_place(call.path): stage for call, stage in zip(calls, stages, strict=True)}


def table_of_tags(model: keras.Model) -> Table:
    """Return the stages that `PipelineStage` blocks have given."""
    calls = _calls(model) if functional_of(model) else []
    return {_place(call.path): stage for call in calls if (stage := tagged_stage(model, call)) is not None}


def summary(name: str, assignments: list[Assignment], width: int) -> Iterator[str]:
    widths = [max(width * share // 100, 8) for share in (46, 36, 18)]

    def row(*cells: str) -> Iterator[str]:
        columns = [textwrap.wrap(cell, size - 1) for cell, size in zip(cells, widths, strict=True)]
        for parts in itertools.zip_longest(*columns, fillvalue=""):
            yield "".join(map(str.ljust, parts, widths)).rstrip()

    yield f'Model: "{name}"'
    yield from row("Layer (type) (node index)", "Input layers", "Pipeline stage")
    yield "=" * width
    for prefix, item in _flatten(assignments):
        layer = f"{prefix}{item.layer.name} ({type(item.layer).__name__}) ({item.node_index})"
        yield from row(layer, ", ".join(source.name for source in item.inbound_layers), str(item.pipeline_stage))
    yield "=" * width


def _calls(model: keras.Model) -> list[Call]:
    if (functional := functional_of(model)) is None:
        raise _no_graph(model)
    return Graph(functional).calls


def _no_graph(model: keras.Model) -> InputError:
    if isinstance(model, keras.Sequential) and not model.built:
        return InputError(f"{model.name} is not built; give it an Input")
    return UnsupportedError(
        f"pipeline stages need a functional or Sequential model, and {model.name} has a `call` of its own"
    )


def _place(path: Sequence[Site]) -> str:
    return "/".join(f"{site.operation.name}:{site.number}" for site in path)


def _stage(model: keras.Model, call: Call, table: Table) -> int | None:
    places = (_place(call.path[:end]) for end in range(len(call.path), 0, -1))
    return next((table[place] for place in places if place in table), None) if table else tagged_stage(model, call)


def _complete(calls: Sequence[Call], stages: Sequence[int | None]) -> list[int]:
    for call, stage in zip(calls, stages, strict=True):
        if stage is None:
            raise InputError(f"{call.operation.name} has no pipeline stage; in a pipeline every layer needs one")
    checked = [checked_stage(stage) for stage in stages]
    check_stages(calls, checked)
    return checked


def _flatten(assignments: list[Any], prefix: str = "") -> Iterator[tuple[str, LayerAssignment]]:
    for item in assignments:
        if isinstance(item, NestedModelAssignment):
            yield from _flatten(item.pipeline_stage_assignments, f"{prefix}{item.nested_model.name}/")
        elif isinstance(item, LayerAssignment):
            yield prefix, item
        else:
            raise InputError(f"{item!r} is not one of the objects that get_pipeline_stage_assignment returns")


def _table_of_numbers(layers: list[Any], stages: list[int]) -> Table:
    if len(stages) != len(layers):
        raise InputError(f"the pipeline stage assignment has {len(stages)} stages for {len(layers)} layers")
    if stages[:1] != [0] or any(later - earlier not in (0, 1) for earlier, later in itertools.pairwise(stages)):
        raise InputError(f"the pipeline stages {stages} must start at 0, and rise by 0 or 1")
    return {f"{layer.name}:0": stage for layer, stage in zip(layers, stages, strict=True)}
