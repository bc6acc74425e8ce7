"""Runs the passes of evaluation and prediction, as graphs with treadle's kernels where that repays tracing them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import Compiler, InferenceGraphCache, flatten_with_signature, policy, usable_targets
from treadle.engine.core import MicroBatch
from treadle.engine.step import ForwardBackward, ModelTensors, PassResult, cloned, inference_guards


class InferenceRunner:
    """Which passes of a call run as a graph follows from that call and from the training's state.

    It never follows from earlier calls, so a resumed run's scores are the same to the bit.
    """

    def __init__(self, step: ForwardBackward, training: Compiler, device: torch.device) -> None:
        self._step = step
        plan = step.plan
        self._allowed = plan.compile != "off" and not plan.check_numerics and device.type == "cpu" and usable_targets()
        model, whole = (inference_guards(step, device, scored=scored) for scored in (False, True))
        self._outputs = {
            scored: InferenceGraphCache(ForwardBackward.output, description, training, model)
            for scored, description in ((False, "prediction"), (True, "the model in evaluation"))
        }
        self._scores = InferenceGraphCache(_scored, "evaluation", training, whole)
        self._passes_to_repay: dict[tuple[str, bool], int | None] = {}
        self.begin(0, training_is_traced=False)

    def begin(self, planned: int, *, training_is_traced: bool) -> None:
        """Start a call of `evaluate` or `predict`, which has about `planned` passes, or 0 if that is unknown."""
        self._planned, self._done = planned, 0
        self._always = training_is_traced or self._step.plan.compile == "on"
        self._signature: str | None = None

    def run(self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool) -> PassResult:
        step, counted = self._step, None
        if not self._allowed or step.objective.only_counting:
            return step.infer(model, batch, key, scored)
        self._signature, self._done = self._signature or _signature(batch), self._done + 1
        if (kind := (self._signature, scored)) not in self._passes_to_repay:
            copy = cloned(batch)  # A graph may run next. It has no side effects, but the pass may write to its data.
            with policy.OpCounter(inference=True) as counter:
                counted = step.infer(model, copy, key, scored)
            self._passes_to_repay[kind] = counter.passes_to_repay()
        passes = self._passes_to_repay[kind]
        repays = passes is not None and (self._always or max(self._done, self._planned) >= passes)
        if repays and _signature(batch) == self._signature and (result := self._run_graph(model, batch, key, scored)):
            return result
        return counted or step.infer(model, batch, key, scored)

    def _run_graph(self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool) -> PassResult | None:
        step = self._step
        if scored and not step.objective.pooled_scores:
            return self._scores.call_if_traced(step, model, [batch], key)
        # Pooled scores are kept as Python formulas, so only the model is traced.
        known = self._outputs[scored].call_if_traced(step, model, [batch], key, scored)
        return None if known is None else step.infer(model, batch, key, scored, known)


def _scored(step: ForwardBackward, model: ModelTensors, group: Sequence[MicroBatch], key: Tensor) -> PassResult:
    return step.infer(model, group[0], key, scored=True)


def _signature(batch: Any) -> str:
    return str([(x.shape, x.dtype) for x in flatten_with_signature([batch.inputs])[0]])
