"""Restates the user's part of a pass, without the engine's frame and modes, as a function that Dynamo can trace.

The function is never run. It only has to call the same user code as the pass, on tensors of the same shapes and types.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.engine import hardware
from treadle.engine.compile import PassGuards, StockGuards, UserCode, infer_result
from treadle.engine.core import MicroBatch, Score, make_key, pytree
from treadle.engine.step.forward_backward import ForwardBackward, PassSpec
from treadle.engine.step.norm_groups import split


def pass_guards(step: ForwardBackward, device: torch.device) -> PassGuards:
    whole, scores_only = partial(_whole, step, device), partial(_scores_only, step, device)
    return PassGuards(step.program.guarded, step.objective.guarded, whole, scores_only)


def inference_guards(step: ForwardBackward, device: torch.device, *, scored: bool) -> StockGuards:
    """Guard the model alone, which may be any torch code, or a whole scored pass, which must be stock."""

    def model(group: Sequence[MicroBatch]) -> UserCode | None:
        compute, weights, _ = hardware.dtypes(step.plan.precision)
        if (forward := step.program.module_call(group[0].inputs)) is None:
            return None

        def run() -> list[Tensor]:
            with torch.no_grad():
                return _through_graph(_autocast(forward, device, compute) if compute != weights else forward())

        return run

    if scored:
        return StockGuards(lambda: [*step.program.guarded(), *step.objective.guarded()])
    return PassGuards(step.program.guarded, list, model, model)


def _whole(step: ForwardBackward, device: torch.device, group: Sequence[MicroBatch]) -> UserCode | None:
    forward, scores = step.program.module_call(step.inputs(group)), step.objective.functions()
    if forward is None or scores is None:
        return None
    compute, weights, data = hardware.dtypes(step.plan.precision)
    targets, samples, is_cast = [batch.target for batch in group], group[0].samples, compute != data

    def replica_part(index: int, tensor: Tensor) -> Tensor:
        part = tensor[index * samples : (index + 1) * samples] if tensor.ndim and len(targets) > 1 else tensor
        return part.to(data) if part.is_floating_point() else part

    def run() -> list[Tensor]:
        output = _autocast(forward, device, compute) if compute != weights else forward()
        if len(targets) == 1 and not is_cast:
            return _score(scores, [output], targets)
        parts = [pytree.tree_map_only(Tensor, partial(replica_part, n), output) for n in range(len(targets))]
        return _score(scores, parts, targets)

    return run


def _scores_only(step: ForwardBackward, device: torch.device, group: Sequence[MicroBatch]) -> UserCode | None:
    def forward() -> list[Any]:
        frame = step.frame(step.model(), make_key(0).to(device), PassSpec((), (), overflow_expected=False))
        with step.pass_context(frame), step.rng_context(frame):
            output = step.forward(step.cloned_inputs(group), frame, range(len(step.stages)))
        return split(output, [batch.samples for batch in group], "the model's output")

    if (scores := step.objective.functions()) is None:
        return None
    outputs, targets = infer_result(forward), [batch.target for batch in group]
    # Clone the outputs, because a loss may view them or change them in place.
    return lambda: _score(scores, pytree.tree_map_only(Tensor, torch.clone, outputs), targets)


def _autocast(forward: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> Any:
    with torch.autocast(device.type, dtype):
        return forward()


def _score(scores: Sequence[Score], outputs: Sequence[Any], targets: Sequence[Any]) -> list[Tensor]:
    values = [score(output, target) for output, target in zip(outputs, targets, strict=True) for score in scores]
    return _through_graph([outputs, values])


def _through_graph(value: Any) -> list[Tensor]:
    """Compute with each tensor and number in `value`, since Dynamo does not guard one that is only passed along."""
    if isinstance(value, Tensor):
        return [value.clone()]
    if isinstance(value, (int, float)):
        return [torch.full((), value, dtype=torch.float64)]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in _through_graph(item)] if isinstance(value, (list, tuple)) else []
