"""Which pipeline stage each call of a graph belongs to."""

import bisect
from collections.abc import Sequence

from treadle.engine.core import stage_starts
from treadle.errors import InputError
from treadle.keras.graph import Call


def stages_from_splits(calls: Sequence[Call], splits: Sequence[str]) -> list[int]:
    """Start a stage at the first call of each named layer or nested model."""
    first: dict[str, int] = {}
    for index, call in enumerate(calls):
        for site in call.path:
            first.setdefault(site.operation.name, index)
    starts = stage_starts(splits, first, "a layer of the model's graph")
    return [bisect.bisect(starts, index) - 1 for index in range(len(calls))]


def check_stages(calls: Sequence[Call], stages: Sequence[int]) -> None:
    """Raise unless the stages are numbered from 0 with no gap, and tensors only go forward."""
    if set(stages) != set(range(len(set(stages)))):
        raise InputError(f"pipeline stages must be numbered from 0, with no gap; found {sorted(set(stages))}")
    made = {ref: (stage, call) for call, stage in zip(calls, stages, strict=True) for ref in call.outputs}
    for call, stage in zip(calls, stages, strict=True):
        for source_stage, source in (made[ref] for ref in call.inputs if ref in made):
            if source_stage > stage:
                raise InputError(
                    f"{call.operation.name} is in stage {stage}, but takes an input from "
                    f"{source.operation.name} in the later stage {source_stage}"
                )
