"""Scores a whole dataset as if it were one batch, in one pass over it.

Each batch's scores are kept as formulas of its means. At the end, they are computed again from the pooled means.
"""

from collections import defaultdict
from typing import NamedTuple

import torch

from treadle.engine.core import Tensors
from treadle.engine.distributed import world_group
from treadle.engine.means.formulas import Formula
from treadle.engine.means.intercept import MeanInterceptor
from treadle.engine.means.pooling import Report, on_host, pool


class BatchScores(NamedTuple):
    values: Tensors
    reports: list[Report]
    kept_at: tuple[int, int]
    """The rank that holds the formulas, which cannot be sent, and their index there."""


class PooledScores:
    def __init__(self) -> None:
        self.samples = 0
        self._batches: list[tuple[int, BatchScores]] = []
        self._kept: list[tuple[dict[str, Formula], Tensors]] = []
        self._world = world_group()

    def keep(self, scores: Tensors, formulas: dict[str, Formula], means: MeanInterceptor) -> BatchScores:
        """Called in a pass. The result counts only once it is given to `add`, as a pass may be discarded."""
        self._kept.append((formulas, means.means()))
        return BatchScores(scores, means.reports(), (self._world.rank, len(self._kept) - 1))

    def add(self, samples: int, scores: BatchScores) -> None:
        self.samples += samples
        self._batches.append((samples, scores))

    def means(self) -> dict[str, float]:
        """Every process must call this. A score that only some batches have is averaged over those."""
        pooled = pool(on_host([report for _, batch in self._batches for report in batch.reports]))
        sums, samples = defaultdict[str, float](float), defaultdict[str, int](int)
        for size, (values, _, (rank, index)) in self._batches:
            for name in values:
                samples[name] += size
            if rank == self._world.rank:
                formulas, own = self._kept[index]
                # A mean that some batches skipped makes up for them in the others.
                whole = {x: torch.full_like(own[x], pooled[x].value / pooled[x].share) for x in own if x in pooled}
                for name, value in values.items():
                    score = formulas[name].recipe.run(own | whole, {}) if name in formulas else value
                    sums[name] += size * score.item()
        parts = self._world.all_gather(dict(sums))
        return {name: sum(part.get(name, 0) for part in parts) / count for name, count in samples.items()}
