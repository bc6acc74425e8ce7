"""How a plan lies on a number of processes."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.engine.plan import Plan, divisors
from treadle.errors import DimensionError, either


@dataclass(frozen=True)
class Layout:
    """`copies` of the model, each on `depth` processes with consecutive ranks. A copy hosts consecutive replicas."""

    copies: int
    devices: tuple[int, ...]
    """For each stage, its process within a copy."""

    @property
    def depth(self) -> int:
        return max(self.devices) + 1

    @property
    def processes(self) -> int:
        return self.copies * self.depth


def layouts(plan: Plan, stages: int) -> dict[int, Layout]:
    """Return those that fit, by their number of processes. Where both kinds do, stages go to processes of their own.

    A norm group lies within a copy, or spans whole ones that are not pipelines.
    """
    found = {}
    for devices in ((0,) * stages, tuple(plan.device_mapping or range(stages))):
        for copies in divisors(plan.replicas):
            share, layout = plan.replicas // copies, Layout(copies, devices)
            if share % plan.norm_group == 0 or (plan.norm_group % share == 0 and layout.depth == 1):
                found[layout.processes] = layout
    return dict(sorted(found.items()))


def fit(plan: Plan, stages: int, processes: int) -> Layout:
    if processes not in (fitting := layouts(plan, stages)):
        raise layout_error(plan, stages, processes, fitting)
    return fitting[processes]


def layout_error(plan: Plan, stages: int, processes: int, fitting: Iterable[int]) -> DimensionError:
    given = [f"replicas={plan.replicas}", *[f"norm_group={plan.norm_group}"] * (plan.norm_group > 1)]
    given += [f"stages on {len(set(plan.device_mapping or range(stages)))} devices"] * (stages > 1)
    return DimensionError(f"{processes} processes do not fit a plan with {', '.join(given)}; use {either(fitting)}")
