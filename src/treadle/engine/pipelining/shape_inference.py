"""A trial pass through the whole model, which finds what each run of stages uses and hands on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import MicroBatch, pytree, with_retries
from treadle.engine.pipelining.boundary import Boundary
from treadle.engine.step import ForwardBackward, ModelTensors, PassSpec


@dataclass
class StageInfo:
    boundaries: list[Boundary] = field(default_factory=list)
    """After each run but the last."""
    uses: list[set[str]] = field(default_factory=list)
    """The weights and state that each run reads or writes. The objective belongs to the last."""
    moved: set[str] = field(default_factory=set)
    """The state that the pass changed."""
    bypass: tuple[int, ...] | None = None
    """The shape of a tensor that one run worked out and another read, though no boundary handed it on."""


def infer_shapes(
    step: ForwardBackward,
    runs: Sequence[range],
    model: ModelTensors,
    group: Sequence[MicroBatch],
    key: Tensor,
    pass_spec: PassSpec | None,
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> StageInfo:
    """Only one run's activations exist at a time. With no `request` the pass is one of prediction."""
    with _disable_current_modes():
        return with_retries(_infer_shapes, step, runs, model, group, key, pass_spec, around)


def _infer_shapes(
    step: ForwardBackward, runs: Any, model: ModelTensors, group: Any, key: Tensor, pass_spec: Any, around: Any
) -> StageInfo:
    found, frame, usage = StageInfo(), step.frame(model, key, pass_spec), _Usage(model)
    frame.checks = None
    with usage, step.pass_context(frame), step.rng_context(frame):
        values = step.own_inputs(group)
        sources = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]
        for run in runs:
            found.uses.append(usage.begin(sources))
            if found.boundaries:
                values = found.boundaries[-1].enter(sources, frame)
            with around():
                values = step.forward(values, frame, run, recompute=False)
            if run is not runs[-1]:
                found.boundaries.append(boundary := Boundary(values, frame))
                sources = boundary.as_sources(boundary.leave(values, frame))
            elif pass_spec is not None:
                step.score(group, values, frame, pass_spec)
        usage.begin([])
        kept = {id(tensor) for tensor in (frame.new_state | frame.new_metric_state).values()}
        found.bypass = next((tuple(tensor.shape) for tensor in usage.strays if id(tensor) not in kept), None)
    for name, value in frame.new_state.items():
        if value.shape != model.state[name].shape or not value.equal(model.state[name]):
            found.moved.add(name)
            usage.makers.get(value, set()).add(name)
    for name, moments in frame.moments.items():
        norm = step.program.pooled_norms[name]
        found.moved.add(name)
        usage.makers[moments.mean].update((norm.mean, norm.variance))
    return found


class _Usage(TorchDispatchMode):
    """Before the first run, a program may copy its state to work on. The copies count as the state itself."""

    supports_higher_order_operators = True

    def __init__(self, model: ModelTensors) -> None:
        super().__init__()
        self._names = WeakIdKeyDictionary({tensor: name for name, tensor in (model.weights | model.state).items()})
        self._used: set[str] | None = None
        self.makers = WeakIdKeyDictionary()
        """For each tensor that a run has made, the set of what that run uses."""
        self._trained = {name for name, weight in model.weights.items() if weight.requires_grad}
        self._varying = WeakIdKeyDictionary()
        """The same, for only those that depend on the data or on trained weights."""
        self.strays: list[Tensor] = []
        """Those of them that another run has read."""

    def begin(self, received: Sequence[Tensor]) -> set[str]:
        self._used = set()
        for tensor in received:
            self._varying[tensor] = self._used
        return self._used

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        names = [self._names[tensor] for tensor in tensors if tensor in self._names]
        varying = [tensor for tensor in tensors if tensor in self._varying]
        self.strays += [tensor for tensor in varying if self._varying[tensor] is not self._used]
        for made in (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)):
            if self._used is not None:
                self.makers[made] = self._used
                if (varying or not self._trained.isdisjoint(names)) and made not in self._names:
                    self._varying[made] = self._used
            elif names:
                self._names[made] = names[0]
        if self._used is not None:
            self._used.update(names)
        return result
