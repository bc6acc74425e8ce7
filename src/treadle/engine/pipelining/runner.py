"""Runs the passes of an update when the stages are on several processes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.engine.compile import CapturedHalves, Compiler, guards
from treadle.engine.distributed import Form, Packing, Team
from treadle.engine.pipelining.ownership import Holdings
from treadle.engine.pipelining.schedules import Forward, Schedule
from treadle.engine.pipelining.shape_inference import rehearse
from treadle.engine.pipelining.stage_group import Segment
from treadle.engine.plan import Plan
from treadle.engine.step import Held, Ledger, Request, Step, Turn, accumulate
from treadle.errors import UnsupportedError

_KEPT = 8
"""Rehearsals, and schedules with their buffers, for data whose shape keeps changing."""


@dataclass(frozen=True, eq=False)
class _Route:
    """How micro-batches of one form go through the pipeline."""

    segments: dict[int, Segment]
    """This process's, by their place."""
    packings: list[Packing]
    """Of the message after each segment but the last."""
    idle: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each segment, the tensors that it sent and that the loss did not depend on, the last time."""


class Pipeline:
    def __init__(self, step: Step, plan: Plan, team: Team, compiler: Compiler, device: torch.device) -> None:
        self._step, self._plan, self._team, self._device = step, plan, team, device
        runs = [
            (rank, list(run))
            for rank, run in itertools.groupby(range(len(step.stages)), team.layout.devices.__getitem__)
        ]
        self._devices = [rank for rank, _ in runs]
        self._runs = [range(stages[0], stages[-1] + 1) for _, stages in runs]
        own = [index for index, rank in enumerate(self._devices) if rank == team.device]
        self._captured = {
            index: CapturedHalves(Segment.train, "a pipeline stage", compiler, step.watched) for index in own
        }
        self.parts = len(own)
        self.holdings = Holdings(team, device)
        self._routes: list[tuple[object, _Route]] = []
        self._schedule = functools.lru_cache(_KEPT)(self._make_schedule)
        self._settings: object = None

    @property
    def has_graph(self) -> bool:
        return any(captured.has_graph for captured in self._captured.values())

    def look_again(self) -> None:
        self._settings = guards.settings(self._step.watched())
        for captured in self._captured.values():
            captured.look_again(self._settings)

    def train(self, turns: Iterable[Turn], ledger: Ledger, held: Held, scale: Tensor, request: Request) -> None:
        def forward(route: _Route, part: int, index: int, turn: Turn, message: Tensor) -> Any:
            run = self._captured[index] if self._team.is_full(turn.batches) else Segment.train
            segment, start, idle = route.segments[index], ledger.held(turn.step, part), route.idle.get(index, ())
            received = _unpack(route, index - 1, message)[:-1]
            arguments = start._replace(state=dict(start.state)), turn.batches, received, turn.key, scale, request
            (sent, result), expected = run(segment, *arguments, idle)
            ledger.add(turn, result, part)

            def backward(message: Tensor) -> Tensor | None:
                back = _unpack(route, index, message.clone())  # A gradient may alias it.
                # Zeros would not do for an absent gradient: an optimizer leaves a weight alone only if it has none.
                route.idle[index] = found = segment.exit.idle(back[-1]) if segment.exit else ()
                finish = expected if found == idle else segment.train(*arguments, found)[1]
                gradients, returned, named = finish(back[:-1])
                accumulate(ledger.gradients, gradients)
                ledger.note(turn, named)
                return _pack(route, index - 1, returned)

            return _pack(route, index, sent), backward

        calls = self._calls(turns, ledger, held, request)
        kind = self._plan.schedule
        # Copies exchange statistics between micro-steps, and a process with two segments must do so in the same order.
        if len(self._runs) > self._team.chain.size:
            sizes = self._team.peers.gather([len(turns) for _, turns in calls])
            kind = kind if all(own == sizes[0] for own in sizes) else "sequential"
        if kind == "sequential":
            calls, kind = [(route, [turn]) for route, turns in calls for turn in turns], "grouped"
        self._run(kind, calls, forward)

    def infer(self, turns: Iterable[Turn], ledger: Ledger, held: Held, *, scored: bool) -> None:
        def forward(route: _Route, part: int, index: int, turn: Turn, message: Tensor) -> Any:
            received = _unpack(route, index - 1, message)[:-1]
            sent, result = route.segments[index].infer(ledger.held(0), turn.batches[0], received, turn.key, scored)
            ledger.add(turn, result)
            return _pack(route, index, sent), None

        self.look_again()
        self._run("forward", self._calls(turns, ledger, held, None), forward)

    def _run(self, kind: str, calls: Sequence[tuple[_Route, list[Turn]]], forward: Callable[..., Any]) -> None:
        def passes(route: _Route, part: int, index: int, turns: list[Turn]) -> Iterator[Forward]:
            return (functools.partial(forward, route, part, index, turn) for turn in turns)

        for route, turns in calls:
            schedule = self._schedule(kind, len(turns), tuple(packing.nbytes for packing in route.packings))
            schedule.run({index: passes(route, part, index, turns) for part, index in enumerate(route.segments)})

    def _make_schedule(self, kind: str, count: int, sizes: tuple[int, ...]) -> Schedule:
        return Schedule(kind, count, sizes, self._devices, self._team.chain, self._device)

    def _calls(
        self, turns: Iterable[Turn], ledger: Ledger, held: Held, request: Request | None
    ) -> list[tuple[_Route, list[Turn]]]:
        """A schedule takes micro-batches of one form, so the pipeline drains where that changes."""
        turns = list(turns)
        for turn in turns:
            ledger.glimpse(turn)
        return [(route, list(run)) for route, run in itertools.groupby(turns, lambda t: self._route(t, held, request))]

    def _route(self, turn: Turn, held: Held, request: Request | None) -> _Route:
        leaves, structure = pytree.tree_flatten([batch.inputs for batch in turn.batches])
        forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        signature = structure, forms, request, self._settings
        route = next((route for known, route in self._routes if known == signature), None)
        if route is None:
            route = self._rehearse(turn, held, request)
            self._routes = [(signature, route), *self._routes[: _KEPT - 1]]
        return route

    def _rehearse(self, turn: Turn, held: Held, request: Request | None) -> _Route:
        self.holdings.place(held, whole=True)
        found = rehearse(self._step, self._runs, held, turn.batches, turn.key, request)
        for name in sorted(found.moved) if request else ():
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
            self.holdings.note(names, device, training=request is not None)
        self.holdings.place(held)
        used, ends = set().union(*found.uses), [None, *found.boundaries, None]
        segments = {
            index: Segment(
                self._step, self._runs[index], ends[index], ends[index + 1], frozenset(used - found.uses[index])
            )
            for index in self._captured
        }
        messages = [[*x.forms, Form.like([len(x.forms)], torch.bool, self._device.type)] for x in found.boundaries]
        return _Route(segments, [Packing(forms, self._device) for forms in messages])


def _pack(route: _Route, after: int, tensors: Sequence[Tensor | None]) -> Tensor | None:
    if not 0 <= after < len(route.packings):
        return None
    absent = [tensor is None for tensor in tensors]
    return route.packings[after].pack([*tensors, torch.tensor(absent) if any(absent) else None])


def _unpack(route: _Route, after: int, message: Tensor) -> list[Tensor]:
    """These are views of a buffer that the schedule's next call fills again. The last says which were None."""
    if not 0 <= after < len(route.packings):
        return []
    packing = route.packings[after]
    return [view.to(form.device) for view, form in zip(packing.views(message), packing.forms, strict=True)]
