"""Runs the passes of an update when the stages are on several processes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from treadle.engine.compile import Compiler, PartitionedGraphCache, guards
from treadle.engine.core import pytree
from treadle.engine.distributed import FlatBuffer, Mesh, TensorSpec
from treadle.engine.pipelining.ownership import Ownership
from treadle.engine.pipelining.shape_inference import infer_shapes
from treadle.engine.pipelining.stage_group import StageGroup
from treadle.engine.plan import Plan
from treadle.engine.step import Accumulator, ForwardBackward, ModelTensors, PassInput, PassSpec, accumulate
from treadle.errors import UnsupportedError

_KEPT = 8
"""Rehearsals, and schedules with their buffers, for data whose shape keeps changing."""


@dataclass(frozen=True, eq=False)
class _Route:
    """How micro-batches of one form go through the pipeline."""

    stage_groups: dict[int, StageGroup]
    """This process's, by their place."""
    buffers: list[FlatBuffer]
    """Of the message after each segment but the last."""
    idle: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each segment, the tensors that it sent and that the loss did not depend on, the last time."""


class PipelineRunner:
    def __init__(self, step: ForwardBackward, plan: Plan, mesh: Mesh, compiler: Compiler, device: torch.device) -> None:
        from treadle.engine.pipelining.schedules import Schedule  # torch.distributed.pipelining is slow to import.

        self._step, self._plan, self._mesh, self._device = step, plan, mesh, device
        runs = [
            (rank, list(run))
            for rank, run in itertools.groupby(range(len(step.stages)), mesh.layout.devices.__getitem__)
        ]
        self._devices = [rank for rank, _ in runs]
        self._runs = [range(stages[0], stages[-1] + 1) for _, stages in runs]
        own = [index for index, rank in enumerate(self._devices) if rank == mesh.device]
        self._captured = {
            index: PartitionedGraphCache(StageGroup.train, "a pipeline stage", compiler, step.guarded) for index in own
        }
        self.parts = len(own)
        self.ownership = Ownership(mesh, device)
        self._routes: list[tuple[object, _Route]] = []
        self._schedule = functools.lru_cache(_KEPT)(
            functools.partial(Schedule, devices=self._devices, pipeline_group=mesh.pipeline_group, device=device)
        )
        self._settings: object = None

    @property
    def has_graph(self) -> bool:
        return any(captured.has_graph for captured in self._captured.values())

    def refresh_guards(self) -> None:
        self._settings = guards.snapshot(self._step.guarded())
        for captured in self._captured.values():
            captured.refresh_guards(self._settings)

    def train(
        self,
        passes: Iterable[PassInput],
        accumulator: Accumulator,
        model: ModelTensors,
        scale: Tensor,
        pass_spec: PassSpec,
    ) -> None:
        def forward(route: _Route, part: int, index: int, work: PassInput, message: Tensor) -> Any:
            run = self._captured[index] if self._mesh.is_full(work.batches) else StageGroup.train
            stage_group, start, idle = (
                route.stage_groups[index],
                accumulator.model(work.step, part),
                route.idle.get(index, ()),
            )
            received = _unpack(route, index - 1, message)[:-1]
            arguments = start._replace(state=dict(start.state)), work.batches, received, work.key, scale, pass_spec
            (sent, result), expected = run(stage_group, *arguments, idle)
            accumulator.add(work, result, part)

            def backward(message: Tensor) -> Tensor | None:
                back = _unpack(route, index, message.clone())  # A gradient may alias it.
                # Zeros would not do for an absent gradient: an optimizer leaves a weight alone only if it has none.
                route.idle[index] = found = stage_group.exit.idle(back[-1]) if stage_group.exit else ()
                finish = expected if found == idle else stage_group.train(*arguments, found)[1]
                gradients, returned, named = finish(back[:-1])
                accumulate(accumulator.gradients, gradients)
                accumulator.note(work, named)
                return _pack(route, index - 1, returned)

            return _pack(route, index, sent), backward

        calls = self._calls(passes, accumulator, model, pass_spec)
        kind = self._plan.schedule
        # Copies exchange statistics between micro-steps, and a process with two segments must do so in the same order.
        if len(self._runs) > self._mesh.pipeline_group.size:
            sizes = self._mesh.replica_group.all_gather([len(passes) for _, passes in calls])
            kind = kind if all(own == sizes[0] for own in sizes) else "sequential"
        if kind == "sequential":
            calls, kind = [(route, [work]) for route, passes in calls for work in passes], "grouped"
        self._run(kind, calls, forward)

    def infer(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, *, scored: bool
    ) -> None:
        def forward(route: _Route, part: int, index: int, work: PassInput, message: Tensor) -> Any:
            received = _unpack(route, index - 1, message)[:-1]
            sent, result = route.stage_groups[index].infer(
                accumulator.model(0), work.batches[0], received, work.key, scored
            )
            accumulator.add(work, result)
            return _pack(route, index, sent), None

        self.refresh_guards()
        self._run("forward", self._calls(passes, accumulator, model, None), forward)

    def _run(self, kind: str, calls: Sequence[tuple[_Route, list[PassInput]]], forward: Callable[..., Any]) -> None:
        def forwards(route: _Route, part: int, index: int, passes: list[PassInput]) -> Iterator[Any]:
            return (functools.partial(forward, route, part, index, work) for work in passes)

        for route, passes in calls:
            schedule = self._schedule(kind, len(passes), tuple(buffer.nbytes for buffer in route.buffers))
            schedule.run({index: forwards(route, part, index, passes) for part, index in enumerate(route.stage_groups)})

    def _calls(
        self, passes: Iterable[PassInput], accumulator: Accumulator, model: ModelTensors, pass_spec: PassSpec | None
    ) -> list[tuple[_Route, list[PassInput]]]:
        """A schedule takes micro-batches of one form, so the pipeline drains where that changes."""
        passes = list(passes)
        for work in passes:
            accumulator.glimpse(work)
        return [
            (route, list(run)) for route, run in itertools.groupby(passes, lambda t: self._route(t, model, pass_spec))
        ]

    def _route(self, work: PassInput, model: ModelTensors, pass_spec: PassSpec | None) -> _Route:
        leaves, structure = pytree.tree_flatten([batch.inputs for batch in work.batches])
        specs = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        signature = structure, specs, pass_spec, self._settings
        route = next((route for known, route in self._routes if known == signature), None)
        if route is None:
            route = self._infer_shapes(work, model, pass_spec)
            self._routes = [(signature, route), *self._routes[: _KEPT - 1]]
        return route

    def _infer_shapes(self, work: PassInput, model: ModelTensors, pass_spec: PassSpec | None) -> _Route:
        self.ownership.place(model, whole=True)
        found = infer_shapes(self._step, self._runs, model, work.batches, work.key, pass_spec)
        for name in sorted(found.moved) if pass_spec else ():
            if sum(name in names for names in found.uses) > 1:
                raise UnsupportedError(
                    f"stages on different devices share {name}, which a pass changes; map them to one"
                )
        if found.bypass is not None:
            raise UnsupportedError(
                f"a tensor of shape {found.bypass} reaches a later stage or the loss inside an object, "
                "such as a module, which cannot cross processes; "
                "return it, alone or in a tuple, list or dict, or move the split"
            )
        for names, device in zip(found.uses, self._devices, strict=True):
            self.ownership.note(names, device, training=pass_spec is not None)
        self.ownership.place(model)
        used, ends = set().union(*found.uses), [None, *found.boundaries, None]
        stage_groups = {
            index: StageGroup(
                self._step, self._runs[index], ends[index], ends[index + 1], frozenset(used - found.uses[index])
            )
            for index in self._captured
        }
        messages = [
            [*x.specs, TensorSpec.like([len(x.specs)], torch.bool, self._device.type)] for x in found.boundaries
        ]
        return _Route(stage_groups, [FlatBuffer(specs, self._device) for specs in messages])


def _pack(route: _Route, after: int, tensors: Sequence[Tensor | None]) -> Tensor | None:
    if not 0 <= after < len(route.buffers):
        return None
    absent = [tensor is None for tensor in tensors]
    return route.buffers[after].pack([*tensors, torch.tensor(absent) if any(absent) else None])


def _unpack(route: _Route, after: int, message: Tensor) -> list[Tensor]:
    """These are views of a buffer that the schedule's next call fills again. The last says which were None."""
    if not 0 <= after < len(route.buffers):
        return []
    buffer = route.buffers[after]
    return [view.to(spec.device) for view, spec in zip(buffer.views(message), buffer.specs, strict=True)]
