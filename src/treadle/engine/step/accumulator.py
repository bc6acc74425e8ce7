"""What the passes of one update have given so far. The model sees none of it before the update ends."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle.engine.core import Message, MicroBatch, PooledNorm, Tensors, address_of, sink_at
from treadle.engine.distributed import Group, Span, Team
from treadle.engine.step.forward_backward import Held, Pass
from treadle.engine.step.running_stats import Statistics
from treadle.errors import InputError

ByReplica = dict[str, dict[int, Any]]
"""By name and then by replica, in order."""
_GLIMPSE = 16
"""About how many values of each target the processes of a pipeline compare."""


class Turn(NamedTuple):
    """What one pass takes."""

    step: int
    """The micro-step, within the update."""
    first: int
    """The replica that `batches` starts with."""
    batches: Sequence[MicroBatch]
    key: Tensor
    span: Span | None = None


class Row(NamedTuple):
    """The results of a micro-step."""

    named: ByReplica
    messages: list[Message]

    def take(self, names: Sequence[str]) -> dict[str, list[Any]]:
        return {name: list(self.named.pop(name).values()) for name in names if name in self.named}


class Ledger:
    """`parts` are the runs of stages that this process takes in turn. Each is at a micro-step of its own."""

    def __init__(self, held: Held, pooled_norms: Mapping[str, PooledNorm], peers: Group, parts: int = 1) -> None:
        self._held = held
        self.statistics = [Statistics(held.state, pooled_norms, peers) for _ in range(parts)]
        self.gradients: Tensors = {}
        self.tallies: Tensors = {}
        self.rows: list[Row] = []
        self.samples = 0
        self._glimpses: list[Tensor] = []

    def begin_step(self) -> int:
        self.rows.append(Row({}, []))
        return len(self.rows) - 1

    def held(self, step: int, part: int = 0) -> Held:
        """Return the tensors that a pass of this micro-step starts from."""
        statistics = self.statistics[part]
        while statistics.steps < step:
            statistics.end_step()
        return Held(self._held.weights, statistics.state, self._held.tallies | self.tallies)

    def add(self, turn: Turn, result: Pass, part: int = 0) -> None:
        accumulate(self.gradients, result.gradients)
        # All processes of a span have found the same statistics.
        if turn.span is None or turn.span.before == 0:
            self.statistics[part].add_group(result.new_state, result.moments)
        self.tallies |= result.new_tallies
        self.note(turn, result.named, result.messages)

    def note(self, turn: Turn, named: Mapping[str, Sequence[Any]], messages: Sequence[Message] = ()) -> None:
        row = self.rows[turn.step]
        for name, values in named.items():
            row.named.setdefault(name, {}).update(enumerate(values, turn.first))
        row.messages.extend(message._replace(replica=turn.first + (message.replica or 0)) for message in messages)

    def glimpse(self, turn: Turn) -> None:
        """Keep some of the targets. A pipeline takes inputs from its first process, and targets from its last."""
        for leaf in pytree.tree_leaves([batch.target for batch in turn.batches]):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                self._glimpses.append(leaf.reshape(-1)[:: leaf.numel() // _GLIMPSE + 1].real.float())

    def end_steps(self) -> None:
        for step in range(min(statistics.steps for statistics in self.statistics), len(self.rows)):
            for part in range(len(self.statistics)):
                self.held(step + 1, part)

    def withhold(self) -> list[ByReplica]:
        """Take out each micro-step's named tensors, so that `share` does not send them."""
        named = [row.named for row in self.rows]
        self.rows = [Row({}, row.messages) for row in self.rows]
        return named

    def share(self, team: Team) -> None:
        """Add the other processes' samples, named tensors, messages and tallies. Tallies are taken to be sums."""
        if team.everyone.size == 1:
            return
        own = [(named, [(address_of(m.sink), m.replica, m.content) for m in messages]) for named, messages in self.rows]
        seen = torch.cat(self._glimpses or [torch.empty(0)])
        reports = team.everyone.gather((self.samples if team.device == 0 else 0, own, seen))
        _check_same_data([seen for _, _, seen in reports], team.chain.size)
        self.samples = sum(samples for samples, _, _ in reports)
        self.rows = [
            Row(
                merged([named for named, _ in parts]),
                [Message(sink_at(to), replica, content) for _, sent in parts for to, replica, content in sent],
            )
            for parts in zip(*(rows for _, rows, _ in reports), strict=True)
        ]
        if before := self._held.tallies:
            gains = team.everyone.total({name: value - before[name] for name, value in self.tallies.items()})
            self.tallies = {name: before[name] + gain for name, gain in gains.items()}


def accumulate(total: Tensors, gradients: Tensors) -> None:
    """Add a pass's gradients to `total`. Not in place: autograd may give two weights the same tensor."""
    for name in list(gradients):
        gradient = gradients.pop(name)
        total[name] = total[name] + gradient if name in total else gradient


def merged(parts: Sequence[ByReplica]) -> ByReplica:
    """Join the processes' named tensors of one micro-step."""
    whole: ByReplica = {}
    for part in parts:
        for name, values in part.items():
            whole.setdefault(name, {}).update(values)
    return whole


def _check_same_data(glimpses: Sequence[Tensor], depth: int) -> None:
    for rank, own in enumerate(glimpses):
        first = glimpses[start := rank - rank % depth]
        # Hosts may round differently.
        if rank != start and not (own.shape == first.shape and own.allclose(first, 1e-3, 1e-3, equal_nan=True)):
            raise InputError(
                f"processes {start} and {rank} are stages of one pipeline, but were given different targets; "
                "seed whatever makes, shuffles or augments the data alike on all processes"
            )
