"""Moving statistics: one copy, whatever the number of norm groups."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.engine.core import Moments, PooledNorm, Tensors, copy_into
from treadle.engine.distributed import SINGLE_PROCESS, Group


class RunningStats:
    """The program's state during one update. The model sees none of it before `commit`.

    Every group of a micro-step starts from the same state and moves it by its own framework's formula.
    Those formulas are linear, so the mean of the results is one move by the mean of the groups'
    statistics. State that is not floating point, such as a count of batches, follows the first group.

    A `PooledNorm` follows Graphcore's `custom_batch_norm` instead: each micro-step's moments are pooled
    over all replicas with Bessel's correction, and their mean moves the statistics once per update.
    """

    def __init__(
        self, state: Tensors, pooled_norms: Mapping[str, PooledNorm], replica_group: Group = SINGLE_PROCESS
    ) -> None:
        self.steps = 0
        self._replica_group = replica_group
        self.state = dict(state)
        self._own = state
        self._pooled_norms = pooled_norms
        self._groups = 0
        self._moved: Tensors = {}
        self._moments: dict[str, list[Moments]] = {}
        self._pooled: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add_group(self, new_state: Tensors, moments: Mapping[str, Moments]) -> None:
        self._groups += 1
        for name, value in new_state.items():
            mean = self._moved.setdefault(name, value)
            if mean is not value and value.is_floating_point():
                # The test keeps a constant buffer exact, even if it holds infinities.
                self._moved[name] = torch.where(mean == value, mean, mean.lerp(value, 1 / self._groups))
        for name, measured in moments.items():
            self._moments.setdefault(name, []).append(measured)

    def end_step(self) -> None:
        moments = {name: _pool(groups) for name, groups in self._moments.items()}
        if self._replica_group.size > 1 and self._own:
            moments = self._share(moments)
        self.state |= self._moved
        for name, (mean, variance, count) in moments.items():
            divisor = (count - 1).clamp(min=1) if isinstance(count, Tensor) else max(count - 1, 1)
            self._pooled.setdefault(name, []).append((mean, variance * (count / divisor)))
        self.steps += 1
        self._groups, self._moved, self._moments = 0, {}, {}

    def commit(self) -> None:
        copy_into(self._own, self.final())

    def final(self) -> Tensors:
        """Return the state that the micro-steps so far lead to."""
        state = dict(self.state)
        for name, steps in self._pooled.items():
            norm = self._pooled_norms[name]
            for key, values in zip((norm.mean, norm.variance), zip(*steps, strict=True), strict=True):
                mean = values[0] if len(values) == 1 else torch.stack(values).mean(0)
                state[key] = state[key].to(mean.dtype).lerp(mean, 1 - norm.momentum)
        return state

    def _share(self, moments: Mapping[str, Moments]) -> dict[str, Moments]:
        """Take in the groups of the other processes. Changes are sent, not values, so that a constant stays exact."""
        own = {("groups", ""): torch.tensor(float(self._groups), dtype=torch.float64)}
        for name, value in self._moved.items():
            old = self.state[name]
            if value.is_floating_point():
                own["change", name] = ((value - old) * self._groups).where(value != old, 0)
            elif self._replica_group.rank == 0:
                own["value", name] = value.long()
        for name, (mean, variance, count) in moments.items():
            wide = mean.double()
            own["moments", name] = torch.stack([torch.ones_like(wide), wide, variance + wide**2]) * count
        sums, shared = self._replica_group.all_reduce(own), {}
        for (kind, name), total in sums.items():
            if kind == "change":
                self._moved[name] = self.state[name] + total / sums["groups", ""].item()
            elif kind == "value":
                self._moved[name] = total.to(self.state[name].dtype)
            elif kind == "moments":
                mean, square = total[1:] / total[0]
                shared[name] = Moments(mean, (square - mean**2).clamp(min=0), total[0, 0])
        return shared


def _pool(groups: Sequence[Moments]) -> Moments:
    """Return the moments of all the groups' values together."""
    mean, variance, count = groups[0]
    for other in groups[1:]:
        count = count + other.values
        share = other.values / count
        variance = variance.lerp(other.variance, share) + (other.mean - mean) ** 2 * (share * (1 - share))
        mean = mean.lerp(other.mean, share)
    return Moments(mean, variance, count)
