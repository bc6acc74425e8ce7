"""Runs the passes of evaluation and prediction, as graphs with treadle's kernels where that repays tracing them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import Compiler, InferenceGraphCache, flatten_with_signature, policy, usable_targets
from treadle.engine.core import MicroBatch
from treadle.engine.step import ForwardBackward, ModelTensors, PassResult, inference_guards


class InferenceRunner:
    """Which passes of a call run as a graph follows from that call and from the training's state.

    It never follows from earlier calls, so a resumed run's scores are the same to the bit.
    """

    def __init__(self, step: ForwardBackward, training: Compiler, device: torch.device) -> None:
        self._step, self._training = step, training
        plan = step.plan
        self._allowed = (
            plan.compile != "off" and not plan.check_numerics and device.type == "cpu" and bool(usable_targets())
        )
        model, whole = (inference_guards(step, device, scored=scored) for scored in (False, True))
        self._outputs = {
            scored: InferenceGraphCache(ForwardBackward.output, description, training, model)
            for scored, description in ((False, "prediction"), (True, "the model in evaluation"))
        }
        self._scores = InferenceGraphCache(_scored, "evaluation", training, whole)
        self._passes_to_repay: dict[str, int | None] = {}
        self.begin(0)

    def begin(self, planned: int) -> None:
        """Start a call of `evaluate` or `predict`, which has about `planned` passes, or 0 if that is unknown."""
        self._planned, self._done = planned, 0
        self._signature: str | None = None

    def run(self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool) -> PassResult:
        step = self._step
        if not self._allowed or step.objective.only_counting:
            return step.infer(model, batch, key, scored)
        if self._signature is None:
            self._signature = _signature(batch)
        result = None
        if self._signature not in self._passes_to_repay:
            with policy.OpCounter(inference=True) as counter:
                result = step.infer(model, batch, key, scored)
            self._passes_to_repay = {self._signature: counter.passes_to_repay()}
        self._done += 1
        # A pass that has a graph has no side effects, so it may follow the one that was counted.
        traced = self._repays() and _signature(batch) == self._signature and self._run_graph(model, batch, key, scored)
        return traced or result or step.infer(model, batch, key, scored)

    def _repays(self) -> bool:
        assert self._signature is not None
        if (passes := self._passes_to_repay[self._signature]) is None:
            return False
        return self._step.plan.compile == "on" or self._training.enabled or max(self._done, self._planned) >= passes

    def _run_graph(self, model: ModelTensors, batch: MicroBatch, key: Tensor, scored: bool) -> PassResult | None:
        step = self._step
        if scored and not step.objective.pooled_scores:
            return self._scores.call_if_traced(step, model, [batch], key)
        # Pooled scores are kept as Python formulas, so only the model is traced.
        traced = self._outputs[scored].call_if_traced(step, model, [batch], key, scored)
        return traced and step.infer(model, batch, key, scored, traced)


def _scored(step: ForwardBackward, model: ModelTensors, group: Sequence[MicroBatch], key: Tensor) -> PassResult:
    return step.infer(model, group[0], key, scored=True)


def _signature(batch: Any) -> str:
    return str([(x.shape, x.dtype) for x in flatten_with_signature([batch.inputs])[0]])
