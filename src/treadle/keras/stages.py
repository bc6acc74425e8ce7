"""Assigns the calls of a Keras graph to pipeline stages, and validates an assignment."""

import bisect
from collections.abc import Sequence

from treadle.engine.core import stage_starts
from treadle.errors import InputError
from treadle.keras.graph import Call


def stages_from_splits(calls: Sequence[Call], splits: Sequence[str]) -> list[int]:
    """Return each call's stage. A new stage starts at the first call of each layer or nested model in `splits`."""
    first_calls: dict[str, int] = {}
    for index, call in enumerate(calls):
        for site in call.path:
            first_calls.setdefault(site.operation.name, index)
    starts = stage_starts(splits, first_calls, "a layer of the model's graph")
    return [bisect.bisect(starts, index) - 1 for index in range(len(calls))]


def check_stages(calls: Sequence[Call], stages: Sequence[int]) -> None:
    """Raise unless the stages are numbered from 0 with no gap, and no stage reads from a later one."""
    if set(stages) != set(range(len(set(stages)))):
        raise InputError(f"pipeline stages must be numbered from 0, with no gap; found {sorted(set(stages))}")
    producers = {ref: (stage, call) for call, stage in zip(calls, stages, strict=True) for ref in call.outputs}
    for call, stage in zip(calls, stages, strict=True):
        for source_stage, source in (producers[ref] for ref in call.inputs if ref in producers):
            if source_stage > stage:
                raise InputError(
                    f"{call.operation.name} is in stage {stage}, but takes an input from "
                    f"{source.operation.name} in the later stage {source_stage}"
                )
