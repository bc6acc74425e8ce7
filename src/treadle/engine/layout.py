"""The ways to spread a plan's replicas and stages over processes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from treadle.engine.plan import Plan, divisors
from treadle.errors import DimensionError, UnsupportedError, join_or


@dataclass(frozen=True)
class Layout:
    """An assignment of processes to copies of the model. Each copy has consecutive ranks and consecutive replicas."""

    data_parallel_size: int
    stage_ranks: tuple[int, ...]
    """For each stage, the rank that runs it, counted from the first rank of its model copy."""

    @property
    def pipeline_size(self) -> int:
        return max(self.stage_ranks) + 1

    @property
    def allows_sharding(self) -> bool:
        return self.pipeline_size == 1 or self.data_parallel_size == 1


def layouts(plan: Plan, stages: int) -> dict[int, Layout]:
    """Return {process count: layout} for each layout that fits the plan. For equal counts, a pipelined one wins.

    A norm group must lie within one copy of the model, or span whole copies that are not pipelined.
    """
    by_size = {}
    for stage_ranks in ((0,) * stages, tuple(plan.device_mapping or range(stages))):
        for copies in divisors(plan.replicas):
            replicas, layout = plan.replicas // copies, Layout(copies, stage_ranks)
            if replicas % plan.norm_group == 0 or (plan.norm_group % replicas == 0 and layout.pipeline_size == 1):
                by_size[copies * layout.pipeline_size] = layout
    return dict(sorted(by_size.items()))


def choose_layout(plan: Plan, stages: int, processes: int) -> Layout:
    if processes not in (fitting := layouts(plan, stages)):
        raise layout_error(plan, stages, processes, fitting)
    if plan.shard != "none" and not fitting[processes].allows_sharding:
        raise UnsupportedError(
            f"shard={plan.shard!r} cannot split copies of the model that are pipelines of several processes; "
            "use shard='none', or map all stages to device 0"
        )
    return fitting[processes]


def sharded_if_possible(plan: Plan, shard: str, stages: int, processes: int) -> Plan:
    """Return the plan with `shard`, for Graphcore's options, which only save memory and so never refuse a layout."""
    if shard != "none" and (layout := layouts(plan, stages).get(processes)) and not layout.allows_sharding:
        logging.getLogger("treadle").warning("replicated tensor sharding has no effect on a pipeline of processes")
        return plan
    return replace(plan, shard=shard)


def layout_error(plan: Plan, stages: int, processes: int, fitting: Iterable[int]) -> DimensionError:
    options = [f"replicas={plan.replicas}", *[f"norm_group={plan.norm_group}"] * (plan.norm_group > 1)]
    options += [f"stages on {len(set(plan.device_mapping or range(stages)))} devices"] * (stages > 1)
    return DimensionError(f"{processes} processes do not fit a plan with {', '.join(options)}; use {join_or(fitting)}")
