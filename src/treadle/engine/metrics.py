"""Metrics that keep state, such as those of torchmetrics. They run after each pass, outside any compiled graph."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.core import Receiver, collapse, pytree
from treadle.engine.data import Outfeed


def is_stateful(metric: object) -> bool:
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


class StatefulMetrics(Receiver):
    """Every process sees every sample, in order, so no metric needs to synchronise its state."""

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        super().__init__()
        self._metrics = dict(metrics)
        self.outfeed: Outfeed | None = None
        """Gets each training micro-batch's value, or NaN where that is not one tensor. Collections are left out."""
        self.names = [name for name, metric in metrics.items() if not hasattr(metric, "keys")]
        for metric in metrics.values():
            for part in metric.modules() if isinstance(metric, nn.Module) else ():
                if hasattr(part, "distributed_available_fn"):  # torchmetrics would add up the processes' equal states.
                    part.distributed_available_fn = bool  # type: ignore[assignment]
        self._scratch = {name: copy.deepcopy(metrics[name]) for name in self.names}

    def observe(self, by_replica: dict[int, Any], replicas: int) -> None:
        values: dict[str, list[Tensor]] = {name: [] for name in self.names}
        for _, content in sorted(by_replica.items()):
            for name, metric in self._metrics.items():
                device = getattr(metric, "device", "cpu")
                output, target = collapse(pytree.tree_map_only(Tensor, lambda x, to=device: x.to(to), content))  # type: ignore[misc]
                metric.update(output, target)
                if self.outfeed and name in values:
                    values[name].append(_value_of_batch(self._scratch[name], output, target))
        if self.outfeed:
            self.outfeed.add_step(values)

    @contextmanager
    def evaluating(self) -> Iterator[dict[str, Any]]:
        """Use fresh copies in the block, so that training's state is kept. The dict is filled with their results."""
        kept, results = (self._metrics, self.outfeed), dict[str, Any]()
        self._metrics, self.outfeed = copy.deepcopy(self._metrics), None
        try:
            for metric in self._metrics.values():
                metric.reset()
            yield results
            for name, metric in self._metrics.items():
                value = pytree.tree_map_only(Tensor, Tensor.tolist, metric.compute())
                results |= (
                    {f"{name}/{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
                )
        finally:
            self._metrics, self.outfeed = kept


def _value_of_batch(metric: Any, output: Any, target: Any) -> Tensor:
    metric.reset()
    metric.update(output, target)
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as that a small batch lacks a class.
            value = metric.compute()
    except ValueError:  # The batch is too small, as one sample is for R².
        value = math.nan
    return torch.as_tensor(value if isinstance(value, (Tensor, int, float)) else math.nan)
