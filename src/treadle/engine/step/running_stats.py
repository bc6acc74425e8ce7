"""Running statistics and other buffers: the model has one copy, whatever the number of norm groups."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.engine.core import Moments, PooledNorm, Tensors
from treadle.engine.distributed import SINGLE_PROCESS, Group


class RunningStats:
    """Tracks the program's buffers during one update, without changing the model's.

    Every norm group of a micro-step starts from the same buffers and updates them by its framework's formula. Those
    formulas are linear, so averaging the results equals one update with the groups' mean statistics. Buffers that are
    not floating point, such as `num_batches_tracked`, take the first group's value.

    A `PooledNorm` follows Graphcore's `custom_batch_norm` instead: each micro-step's moments are pooled
    over all replicas with Bessel's correction, and their mean updates the statistics once per optimizer step.
    """

    def __init__(
        self, state: Tensors, pooled_norms: Mapping[str, PooledNorm], replica_group: Group = SINGLE_PROCESS
    ) -> None:
        self.steps = 0
        self._replica_group = replica_group
        self.state = dict(state)
        self._initial = state
        self._pooled_norms = pooled_norms
        self._groups = 0
        self._updated: Tensors = {}
        self._moments: dict[str, list[Moments]] = {}
        self._pooled: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add_group(self, new_state: Tensors, moments: Mapping[str, Moments]) -> None:
        self._groups += 1
        for name, value in new_state.items():
            mean = self._updated.setdefault(name, value)
            if mean is not value and value.is_floating_point():
                # `where` keeps an unchanged buffer exact: `lerp` would turn its infinities into NaN.
                self._updated[name] = torch.where(mean == value, mean, mean.lerp(value, 1 / self._groups))
        for name, measured in moments.items():
            self._moments.setdefault(name, []).append(measured)

    def end_step(self) -> None:
        moments = {name: _pool(groups) for name, groups in self._moments.items()}
        if self._replica_group.size > 1 and self._initial:
            moments = self._all_reduce(moments)
        self.state |= self._updated
        for name, (mean, variance, count) in moments.items():
            divisor = (count - 1).clamp(min=1) if isinstance(count, Tensor) else max(count - 1, 1)
            self._pooled.setdefault(name, []).append((mean, variance * (count / divisor)))
        self.steps += 1
        self._groups, self._updated, self._moments = 0, {}, {}

    def final(self) -> Tensors:
        state = dict(self.state)
        for name, steps in self._pooled.items():
            norm = self._pooled_norms[name]
            for key, values in zip((norm.mean, norm.variance), zip(*steps, strict=True), strict=True):
                mean = values[0] if len(values) == 1 else torch.stack(values).mean(0)
                state[key] = state[key].to(mean.dtype).lerp(mean, 1 - norm.momentum)
        return state

    def _all_reduce(self, moments: Mapping[str, Moments]) -> dict[str, Moments]:
        """Average the buffers and pool the moments across processes. Summing deltas keeps an unchanged buffer exact."""
        local = {("groups", ""): torch.tensor(float(self._groups), dtype=torch.float64)}
        for name, value in self._updated.items():
            old = self.state[name]
            if value.is_floating_point():
                local["change", name] = ((value - old) * self._groups).where(value != old, 0)
            elif self._replica_group.rank == 0:
                local["value", name] = value.long()
        for name, (mean, variance, count) in moments.items():
            mean64 = mean.double()
            local["moments", name] = torch.stack([torch.ones_like(mean64), mean64, variance + mean64**2]) * count
        sums, shared = self._replica_group.all_reduce(local), {}
        for (kind, name), total in sums.items():
            if kind == "change":
                self._updated[name] = self.state[name] + total / sums["groups", ""].item()
            elif kind == "value":
                self._updated[name] = total.to(self.state[name].dtype)
            elif kind == "moments":
                mean, square = total[1:] / total[0]
                shared[name] = Moments(mean, (square - mean**2).clamp(min=0), total[0, 0])
        return shared


def _pool(groups: Sequence[Moments]) -> Moments:
    """Return the moments of all the groups' values together."""
    mean, variance, count = groups[0]
    for other in groups[1:]:
        count = count + other.values
        fraction = other.values / count
        variance = variance.lerp(other.variance, fraction) + (other.mean - mean) ** 2 * (fraction * (1 - fraction))
        mean = mean.lerp(other.mean, fraction)
    return Moments(mean, variance, count)
