"""Runs consecutive stages that are on one process, with the backward pass deferred until its gradients arrive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from treadle.engine.core import Frame, MicroBatch, Tensors
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.pipelining.partial_run import PartialRun, Partition
from treadle.engine.pipelining.placeholders import Outline, Placeholders
from treadle.engine.step import ForwardBackward, ModelTensors, PassResult, PassSpec

Gradients = tuple[Tensors, list[Tensor | None], dict[str, list[Tensor]]]
"""Gradients of the weights, of the received tensors, and of the named tensors that the outfeed asks for."""


class _Forward(NamedTuple):
    received: list[Tensor]
    """As autograd leaves."""
    sent: list[Tensor]
    transcript: bytes
    finished: Any
    """In the last group, what `finish` returned."""


@dataclass(frozen=True)
class Backward:
    """An uncompiled backward pass. Unlike a compiled one, it can be told late which sent tensors have no gradient."""

    run: Callable[[Sequence[Tensor], tuple[int, ...]], Gradients]
    expected_unused: tuple[int, ...]

    def __call__(self, grad_outputs: Sequence[Tensor], unused: tuple[int, ...] | None = None) -> Gradients:
        return self.run(grad_outputs, self.expected_unused if unused is None else unused)


@dataclass(frozen=True, eq=False)
class StageGroup:
    """Consecutive stages on one process. `entry` is None in the pipeline's first group, and `exit` in its last."""

    step: ForwardBackward
    stages: range
    entry: Boundary | None
    exit: Boundary | None
    foreign_state: frozenset[str]
    """The names of tensors that only other stage groups use. This group's changes to them are dropped."""

    def train(
        self,
        model: ModelTensors,
        batches: Sequence[MicroBatch],
        received: list[Tensor],
        transcript: bytes,
        key: Tensor,
        scale: Tensor,
        pass_spec: PassSpec,
        unused: tuple[int, ...],
    ) -> tuple[tuple[list[Tensor], bytes, PassResult], Backward]:
        """Run forward, and return ((tensors to send, transcript to send, result), backward).

        `backward` takes a gradient for each sent tensor, and ignores those at the indices `unused`.
        """
        step, frame = self.step, self.step.frame(self._on_device(model), key, pass_spec, batches)
        with step.pass_context(frame), step.rng_context(frame):
            forward = self._forward(
                batches, received, transcript, frame, lambda output: step.score(batches, output, frame, pass_spec)
            )
            loss, named = forward.finished or (None, {})
            leaves, roots = forward.received, forward.sent if loss is None else [loss * scale]
        frame.new_state = {name: value for name, value in frame.new_state.items() if self._keeps(name, value)}

        def backward(grad_outputs: Sequence[Tensor], unused: tuple[int, ...]) -> Gradients:
            outputs = [tensor.detach() if index in unused else tensor for index, tensor in enumerate(roots)]
            with step.pass_context(frame.for_backward()):
                given = grad_outputs if loss is None else None
                gradients, grad_inputs = step.backward(outputs, given, frame, pass_spec, leaves)
            return gradients, grad_inputs, step.named(frame, batches, frame.retained)

        sent = [tensor.detach() for tensor in forward.sent]
        return (sent, forward.transcript, step.result(frame, batches, named, {})), Backward(backward, unused)

    def infer(
        self,
        model: ModelTensors,
        batch: MicroBatch,
        received: list[Tensor],
        transcript: bytes,
        key: Tensor,
        scored: bool,
    ) -> tuple[list[Tensor], bytes, PassResult]:
        step, frame = self.step, self.step.frame(self._on_device(model), key, None, [batch] if scored else ())
        with step.pass_context(frame), step.rng_context(frame):
            forward = self._forward(
                [batch], received, transcript, frame, lambda output: step.inferred(batch, output, frame, scored=scored)
            )
        unfinished = PassResult({}, {}, frame.new_metric_state, {}, {}, frame.messages, step.counts(frame))
        return forward.sent, forward.transcript, forward.finished or unfinished

    def _forward(
        self,
        batches: Sequence[MicroBatch],
        received: list[Tensor],
        transcript: bytes,
        frame: Frame,
        finish: Callable[[Any], Any],
    ) -> _Forward:
        leaves = self.entry.as_autograd_leaves(received) if self.entry else []
        inputs = self.entry.unflatten(leaves, frame) if self.entry else self.step.cloned_inputs(batches)
        values = self.step.forward(inputs, frame, self.stages)
        if self.exit is None:
            return _Forward(leaves, [], b"", finish(values))
        return _Forward(leaves, self.exit.flatten(values, frame), b"", None)

    def _on_device(self, model: ModelTensors) -> ModelTensors:
        return model

    def _keeps(self, name: str, new_value: Tensor) -> bool:
        return name not in self.foreign_state


@dataclass(frozen=True, eq=False)
class ModuleStageGroup(StageGroup):
    """A group of a torch module's stages. It has no `entry` or `exit`, since it runs the whole `forward`."""

    partition: Partition
    placeholders: Placeholders

    def _forward(
        self,
        batches: Sequence[MicroBatch],
        received: list[Tensor],
        transcript: bytes,
        frame: Frame,
        finish: Callable[[Any], Any],
    ) -> _Forward:
        index = self.partition.groups.index(self.stages)
        run = PartialRun(self.step, self.partition, self.placeholders, index, frame, received, transcript)
        finished = run.run(self.step.cloned_inputs(batches), finish)
        return _Forward(run.leaves, run.sent, run.transcript(), finished)

    def _on_device(self, model: ModelTensors) -> ModelTensors:
        """Put placeholders in for the tensors that are kept on the host, since the model's code reads their device."""

        def stand_in(tensor: Tensor) -> Tensor:
            if tensor.device.type == self.placeholders.device.type:
                return tensor
            like = Outline(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, on_cpu=False)
            placeholder = self.placeholders.make(like, [], tracing=type(tensor) not in (Tensor, Parameter))
            return placeholder.requires_grad_(tensor.requires_grad)

        weights, state = ({name: stand_in(x) for name, x in tensors.items()} for tensors in model[:2])
        return ModelTensors(weights, state, model.metric_state)

    def _keeps(self, name: str, new_value: Tensor) -> bool:
        return super()._keeps(name, new_value) and new_value not in self.placeholders
