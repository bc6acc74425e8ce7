"""Lays out the report's charts. Their coordinates run from 0 to 1, and the template draws them as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.vision.scoring.metrics import Metric, percent
from treadle.vision.scoring.records import Record

_MAX_LINE_POINTS = 500
_MAX_SCATTER_POINTS = 2000
_MAX_GRADES = 20
_JITTER = 0.3
"""The width over which the points of one grade are spread, as a fraction of the gap between grades."""


def curves(records: Sequence[Record], metric: Metric) -> list[dict[str, Any]]:
    """Return the charts by epoch: the loss, the main score and the learning rate."""
    scores = {"training": f"training_{metric.key}", "validation": metric.validation_key}
    score_label = (lambda y: f"{100 * y:g}%") if metric.format is percent else _label
    found = (
        _curve("loss", records, {"training": "loss", "validation": "validation_loss"}),
        _curve(metric.title, records, scores, score_label, from_zero=metric.is_error),
        _curve("learning rate", records, {"training": "learning_rate"}),
    )
    return [chart for chart in found if chart]


def scatter(name: str, true: NDArray[np.float64], predicted: NDArray[np.float64]) -> dict[str, Any]:
    """Return a plot of predicted against true values. Both axes have one scale, so exact points are on the diagonal."""
    generator, grades = np.random.default_rng(0), np.unique(true)
    rows = generator.permutation(len(true))[:_MAX_SCATTER_POINTS]
    rows = rows[np.isfinite(predicted[rows])]
    x, y = true[rows], predicted[rows]
    if jittered := 1 < len(grades) <= min(_MAX_GRADES, len(true) / 5):
        x = x + _JITTER * np.diff(grades).min() * (generator.random(len(x)) - 0.5)
    values = np.concatenate([x, y, grades[[0, -1]]])
    margin = 0.03 * (np.ptp(values) or abs(values[0]) or 1)
    ends = [values.min() - margin, values.max() + margin]
    return {
        "title": name,
        "ticks": [(_scaled(tick, ends), _label(tick)) for tick in _ticks(*ends) if ends[0] <= tick <= ends[1]],
        "points": [*zip(_scaled(x, ends).tolist(), _scaled(y, ends).tolist(), strict=True)],
        "jittered": jittered,
    }


def _label(value: float) -> str:
    """Format a tick with the digits that it needs, and without those of rounding errors."""
    return f"{value:.9g}" if abs(value) < 1e6 else np.format_float_scientific(value, 8, trim="-").replace("+0", "")


def _curve(
    title: str,
    records: Sequence[Record],
    keys: dict[str, str],
    label: Callable[[float], str] = _label,
    *,
    from_zero: bool = True,
) -> dict[str, Any] | None:
    series = {name: [(r["epoch"], r[key]) for r in records if r.get(key) is not None] for name, key in keys.items()}
    if not (values := [y for points in series.values() for _, y in points]):
        return None
    x_ticks, y_ticks = _ticks(0, records[-1]["epoch"]), _ticks(0 if from_zero else min(values), max(values))
    thinned = {name: line[:: -math.ceil(len(line) / _MAX_LINE_POINTS)] for name, line in series.items() if line}
    return {
        "title": title,
        "x_ticks": [(_scaled(x, x_ticks), f"{x:g}") for x in x_ticks],
        "y_ticks": [(_scaled(y, y_ticks), label(y)) for y in y_ticks],
        "lines": {n: [(_scaled(x, x_ticks), _scaled(y, y_ticks)) for x, y in line] for n, line in thinned.items()},
    }


def _scaled(value: Any, ticks: Sequence[float]) -> Any:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that span the range."""
    low = low if high > low else high - (0.1 if high else 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low or factor == 10)
    return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
