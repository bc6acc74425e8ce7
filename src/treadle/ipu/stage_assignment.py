"""Converts between Graphcore's lists of pipeline stage assignments and the stage table that a model stores."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from treadle.errors import InputError, UnsupportedError
from treadle.ipu.options import check_int
from treadle.ipu.pipeline_stage import TAG, tagged_stage
from treadle.keras.graph import Call, CallSite, Graph, functional_of
from treadle.keras.stages import check_stages

StageTable = dict[str, int]
"""Maps a call's path, such as "encoder:0/dense:1", to its stage. A nested model's entry covers all calls in it."""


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


def stages_of(model: keras.Model, table: StageTable) -> list[int]:
    """Return the stage of each call in the model's graph, or [] if the model is not pipelined."""
    if functional_of(model) is None:
        if table or any(TAG in vars(layer) for layer in model._flatten_layers(include_self=False)):
            raise _no_graph_error(model)
        return []
    calls = _calls(model)
    stages = [_stage_of(model, call, table) for call in calls]
    return [] if set(stages) <= {None} else _validated(calls, stages)


def assignments_of(model: keras.Model, table: StageTable) -> list[Assignment]:
    def at_depth(calls: Sequence[Call], depth: int) -> Iterator[Assignment]:
        for site, group in itertools.groupby(calls, lambda call: call.path[depth]):
            inner = list(group)
            if len(inner[0].path) == depth + 1:
                stage = _stage_of(model, inner[0], table)
                yield LayerAssignment(site.operation, site.node_index, site.producers, stage)
            else:
                children = list(at_depth(inner, depth + 1))
                yield NestedModelAssignment(site.operation, site.node_index, site.producers, children)

    return list(at_depth(_calls(model), 0))


def table_from_assignments(model: keras.Model, assignments: Any) -> StageTable:
    """Validate the argument of `set_pipeline_stage_assignment`, and convert it to a stage table."""
    if not isinstance(assignments, list):
        raise InputError(f"the pipeline stage assignment must be a list; found {type(assignments).__name__}")
    if isinstance(model, keras.Sequential) and not any(isinstance(item, Assignment) for item in assignments):
        return _sequential_table(model.layers, [check_int(stage, "pipeline_stage", minimum=0) for stage in assignments])
    calls, flat = _calls(model), list(_flatten(assignments))
    if len(flat) != len(calls):
        raise InputError(f"the stage assignment covers {len(flat)} layer calls, but the model has {len(calls)}")
    for call, (_, item) in zip(calls, flat, strict=True):
        if item.layer is not call.operation or item.node_index != call.path[-1].node_index:
            raise InputError(
                f"the pipeline stage assignment has {item.layer.name} where {call.operation.name} belongs; "
                "keep the order of get_pipeline_stage_assignment"
            )
    stages = _validated(calls, [item.pipeline_stage for _, item in flat])
    return {_path_key(call.path): stage for call, stage in zip(calls, stages, strict=True)}


def table_from_blocks(model: keras.Model) -> StageTable:
    """Return the stage table that results from the model's `PipelineStage` blocks."""
    calls = _calls(model) if functional_of(model) else []
    return {_path_key(call.path): stage for call in calls if (stage := tagged_stage(model, call)) is not None}


def summary_lines(name: str, assignments: list[Assignment], width: int) -> Iterator[str]:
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
        raise _no_graph_error(model)
    return Graph(functional).calls


def _no_graph_error(model: keras.Model) -> InputError:
    if isinstance(model, keras.Sequential) and not model.built:
        return InputError(f"{model.name} is not built; give it an Input")
    return UnsupportedError(
        f"pipeline stages need a functional or Sequential model, and {model.name} has a custom `call`"
    )


def _path_key(path: Sequence[CallSite]) -> str:
    return "/".join(f"{site.operation.name}:{site.node_index}" for site in path)


def _stage_of(model: keras.Model, call: Call, table: StageTable) -> int | None:
    keys = (_path_key(call.path[:end]) for end in range(len(call.path), 0, -1))
    return next((table[key] for key in keys if key in table), None) if table else tagged_stage(model, call)


def _validated(calls: Sequence[Call], stages: Sequence[int | None]) -> list[int]:
    for call, stage in zip(calls, stages, strict=True):
        if stage is None:
            raise InputError(f"{call.operation.name} has no pipeline stage; in a pipeline every layer needs one")
    checked = [check_int(stage, "pipeline_stage", minimum=0) for stage in stages]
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


def _sequential_table(layers: list[Any], stages: list[int]) -> StageTable:
    if len(stages) != len(layers):
        raise InputError(f"the pipeline stage assignment has {len(stages)} stages for {len(layers)} layers")
    if stages[:1] != [0] or any(later - earlier not in (0, 1) for earlier, later in itertools.pairwise(stages)):
        raise InputError(f"the pipeline stages {stages} must start at 0, and rise by 0 or 1")
    return {f"{layer.name}:0": stage for layer, stage in zip(layers, stages, strict=True)}
