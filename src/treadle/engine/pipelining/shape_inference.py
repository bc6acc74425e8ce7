"""A trial forward pass through the whole model, which finds what each group of stages uses and what it outputs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import MicroBatch, TorchDispatchMode, tensors_in, with_retries
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.pipelining.torch_internals import disable_dispatch_modes
from treadle.engine.step import ForwardBackward, ModelTensors, PassSpec


@dataclass
class StageInfo:
    boundaries: list[Boundary] = field(default_factory=list)
    """The boundary after each stage group but the last."""
    uses: list[set[str]] = field(default_factory=list)
    """For each group, the names of the weights and state that it uses. The loss is part of the last group."""
    changed_state: set[str] = field(default_factory=set)
    leaked_shape: tuple[int, ...] | None = None
    """If a tensor reached a later group without crossing a `Boundary`, such as on a module, that tensor's shape."""


def infer_shapes(
    step: ForwardBackward,
    stage_groups: Sequence[range],
    model: ModelTensors,
    batches: Sequence[MicroBatch],
    key: Tensor,
    pass_spec: PassSpec | None,
    group_context: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> StageInfo:
    """Run the trial pass, in inference mode if `pass_spec` is None. It holds one group's activations at a time."""

    def trial_pass() -> StageInfo:
        info, frame, tracker = StageInfo(), step.frame(model, key, pass_spec), _UsageTracker(model)
        frame.checks = None
        with tracker, step.pass_context(frame), step.rng_context(frame):
            values = step.cloned_inputs(batches)
            received = tensors_in(values)
            for stages in stage_groups:
                info.uses.append(tracker.begin_group(received))
                if info.boundaries:
                    values = info.boundaries[-1].unflatten(received, frame)
                with group_context():
                    values = step.forward(values, frame, stages, recompute=False)
                if stages is not stage_groups[-1]:
                    info.boundaries.append(boundary := Boundary(values, frame))
                    received = boundary.as_autograd_leaves(boundary.flatten(values, frame))
                elif pass_spec is not None:
                    step.score(batches, values, frame, pass_spec)
            tracker.begin_group([])
            state_ids = {id(tensor) for tensor in (frame.new_state | frame.new_metric_state).values()}
            info.leaked_shape = next((tuple(x.shape) for x in tracker.leaked if id(x) not in state_ids), None)
        for name, value in frame.new_state.items():
            if value.shape != model.state[name].shape or not value.equal(model.state[name]):
                info.changed_state.add(name)
                tracker.producer_uses.get(value, set()).add(name)
        for name, moments in frame.moments.items():
            norm = step.program.pooled_norms[name]
            info.changed_state.add(name)
            tracker.producer_uses[moments.mean].update((norm.mean, norm.variance))
        return info

    with disable_dispatch_modes():
        return with_retries(trial_pass)


class _UsageTracker(TorchDispatchMode):
    """Records the names of the weights and state that each stage group uses, in a set that also serves as its id.

    Before the first group starts, a program may copy its state to work on. Using such a copy counts as using the state.
    """

    supports_higher_order_operators = True

    def __init__(self, model: ModelTensors) -> None:
        super().__init__()
        self._names = WeakIdKeyDictionary({tensor: name for name, tensor in (model.weights | model.state).items()})
        self._trained = {name for name, weight in model.weights.items() if weight.requires_grad}
        self._uses: set[str] | None = None
        self.producer_uses = WeakIdKeyDictionary()  # Maps each tensor to the set of names of the group that made it.
        self._activations = WeakIdKeyDictionary()  # Likewise, for tensors that depend on the data or trained weights.
        self.leaked: list[Tensor] = []  # Activations that were read outside the group that computed or received them.

    def begin_group(self, received: Sequence[Tensor]) -> set[str]:
        self._uses = set()
        for tensor in received:
            self._activations[tensor] = self._uses
        return self._uses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, inputs = func(*args, **kwargs or {}), tensors_in((args, kwargs))
        names = [self._names[tensor] for tensor in inputs if tensor in self._names]
        activations = [tensor for tensor in inputs if tensor in self._activations]
        self.leaked += [tensor for tensor in activations if self._activations[tensor] is not self._uses]
        for output in tensors_in(result):
            if self._uses is not None:
                self.producer_uses[output] = self._uses
                if (activations or not self._trained.isdisjoint(names)) and output not in self._names:
                    self._activations[output] = self._uses
            elif names:
                self._names[output] = names[0]
        if self._uses is not None:
            self._uses.update(names)
        return result
