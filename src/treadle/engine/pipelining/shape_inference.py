"""A trial forward pass through the whole model, which finds what each group of stages uses and what it outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from treadle.engine.core import Frame, MicroBatch, TorchDispatchMode, expand, tensors_in, with_retries
from treadle.engine.distributed import TensorSpec
from treadle.engine.pipelining.boundary import Boundary, Crossing
from treadle.engine.pipelining.calls import CallFollower, Name, output_tensors
from treadle.engine.pipelining.partial_run import Partition
from treadle.engine.pipelining.trials import forked_rng, undone
from treadle.engine.step import (
    ForwardBackward,
    ModelTensors,
    PassSpec,
    disable_torch_function,
    is_view,
    operands,
    storage_of,
)

Measure = Callable[[], AbstractContextManager[Callable[[], None]]]
"""Returns a context for the forward pass, which yields a function to call at the end of each stage group."""


@dataclass
class StageInfo:
    boundaries: list[Any] = field(default_factory=list)
    """The `Boundary` after each stage group but the last, or for a torch module the `Crossing`."""
    partition: Partition | None = None
    """Only for a torch module."""
    uses: list[set[str]] = field(default_factory=list)
    """For each group, the names of the weights and state that it uses. The loss is part of the last group."""
    changed_state: set[str] = field(default_factory=set)
    leaked_shape: tuple[int, ...] | None = None
    """If a tensor reached a later group without crossing a `Boundary`, such as on a layer, that tensor's shape."""
    generators: list[list[int]] = field(default_factory=list)
    """For each group, the indices of the `PythonState.generators` that it draws from."""


def infer_shapes(
    step: ForwardBackward,
    stage_groups: Sequence[range],
    model: ModelTensors,
    batches: Sequence[MicroBatch],
    key: Tensor,
    pass_spec: PassSpec | None,
    measure: Measure = lambda: nullcontext(lambda: None),
) -> StageInfo:
    """Run the trial pass, in inference mode if `pass_spec` is None, and undo its side effects."""

    def trial_pass() -> StageInfo:
        info, frame = StageInfo(), step.frame(model, key, pass_spec)
        tracker = _UsageTracker(model, is_module=bool(step.marked))
        if not step.marked:  # A module's checks stay, since their calls count in the names of its tensors.
            frame.checks = None

        def finish(output: Any) -> None:
            if pass_spec is not None:
                step.score(batches, output, frame, pass_spec)

        def start_group(received: Sequence[Tensor] = ()) -> None:
            if info.uses:
                info.generators.append(python_state.newly_used_generators())
            info.uses.append(tracker.begin_group(received))

        with undone(step.program, step.objective) as python_state:
            with tracker, step.pass_context(frame), step.rng_context(frame):
                run = _run_module if step.marked else _run_stages
                run(step, stage_groups, step.cloned_inputs(batches), frame, info, start_group, measure, finish)
                info.generators.append(python_state.newly_used_generators())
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

    with forked_rng(key.device):
        return with_retries(trial_pass)


def _run_stages(
    step: ForwardBackward,
    groups: Sequence[range],
    values: Any,
    frame: Frame,
    info: StageInfo,
    start_group: Callable[..., None],
    measure: Measure,
    finish: Callable[[Any], None],
) -> None:
    """Run the groups in turn, holding the activations of one at a time."""
    received = tensors_in(values)
    with measure() as end_group:
        for stages in groups:
            start_group(received)
            if info.boundaries:
                values = info.boundaries[-1].unflatten(received, frame)
            values = step.forward(values, frame, stages)
            end_group()
            if stages is not groups[-1]:
                info.boundaries.append(boundary := Boundary(values, frame))
                received = boundary.as_autograd_leaves(boundary.flatten(values, frame))
    finish(values)


def _run_module(
    step: ForwardBackward,
    groups: Sequence[range],
    inputs: Any,
    frame: Frame,
    info: StageInfo,
    start_group: Callable[..., None],
    measure: Measure,
    finish: Callable[[Any], None],
) -> None:
    def next_group() -> None:
        end_group()
        start_group()

    finder = _CrossingFinder(step, groups, next_group)
    start_group()
    with measure() as end_group, finder.following(inputs):
        output = step.forward(inputs, frame, range(len(step.stages)))
        with disable_torch_function():
            finder.start_group(len(groups) - 1)
            finder.group = len(groups) - 1
            end_group()
            finder.use(output_tensors(output, frame))
        finish(output)
    info.partition = finder.partition()
    info.boundaries = info.partition.crossings


class _Alive(NamedTuple):
    """A tensor as it was where a group started."""

    token: object
    name: Name
    spec: TensorSpec
    requires_grad: bool


class _CrossingFinder(CallFollower):
    """Finds the tensors that exist where a group starts, and that later code computes with or passes to a module."""

    def __init__(self, step: ForwardBackward, groups: Sequence[range], on_group: Callable[[], None]) -> None:
        super().__init__(step, groups, WeakIdKeyDictionary())
        self._on_group = on_group
        self._partition = Partition(groups)
        self._tokens = WeakIdKeyDictionary()  # For each tensor that was alive at a boundary, an id that outlives it.
        self._last_use = defaultdict[object, int](int)
        self._alive: list[list[_Alive]] = []

    def partition(self) -> Partition:
        for index, alive in enumerate(self._alive):
            used = [row for row in alive if self._last_use[row.token] > index]
            crossing = Crossing([x.name for x in used], [x.spec for x in used], [x.requires_grad for x in used])
            self._partition.crossings.append(crossing)
        return self._partition

    def use(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor in self._tokens:
                self._last_use[self._tokens[tensor]] = self.group

    def start_group(self, index: int) -> None:
        # A tensor's latest name is the least likely to depend on a branch.
        alive = {id(tensor): (name, tensor) for name, tensor in list(self.tensors.items())}
        rows = [
            _Alive(self._tokens.setdefault(tensor, object()), name, TensorSpec.of(tensor), tensor.requires_grad)
            for name, tensor in alive.values()
            if self.is_derived(tensor) and storage_of(tensor) not in self.stored
        ]
        for _ in range(index - self.group):
            self._alive.append(rows)
            self._on_group()

    def note_call(self, call: int, label: str, *, writes: bool) -> None:
        self._partition.calls.append(call)

    def enter_module(self, arguments: Any) -> None:
        self.use(tensors_in(expand(arguments)))

    def call(self, function: Any, args: Any, kwargs: Any, read: list[Tensor]) -> Any:
        self.use(read)
        return function(*args, **kwargs)

    def dispatch(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], derived: bool) -> Any:
        self.use(inputs)
        result = operator(*args, **kwargs)
        if derived and not is_view(operator) and not any(x.is_nested for x in (*inputs, *operands(result))):
            self._partition.results.learn(operator, args, kwargs, result, inputs)
        return result


class _UsageTracker(TorchDispatchMode):
    """Records the names of the weights and state that each stage group uses, in a set that also serves as its id.

    Before the first group starts, a program may copy its state to work on. Using such a copy counts as using the state.
    """

    supports_higher_order_operators = True

    def __init__(self, model: ModelTensors, *, is_module: bool) -> None:
        super().__init__()
        self._is_module = is_module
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
        result, inputs = func(*args, **kwargs or {}), operands(args, kwargs)
        names = [self._names[tensor] for tensor in inputs if tensor in self._names]
        activations = [tensor for tensor in inputs if tensor in self._activations]
        if not self._is_module:
            self.leaked += [tensor for tensor in activations if self._activations[tensor] is not self._uses]
        for output in operands(result):
            if names and self._is_module and is_view(func):  # Each process makes its own view of a weight.
                self._names.setdefault(output, names[0])
            if self._uses is not None:
                self.producer_uses[output] = self._uses
                if (activations or not self._trained.isdisjoint(names)) and output not in self._names:
                    self._activations[output] = self._uses
            elif names:
                self._names[output] = names[0]
        if self._uses is not None:
            self._uses.update(names)
        return result
