"""Writes report.html: one self-contained page, with no JavaScript."""

import base64
import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from treadle import files
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.options.recipe import Recipe
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import ScoredSet, Scores

MATRIX_CLASSES = 30
_THUMBNAIL = 160
_MAX_POINTS = 500
_SET_TITLES = {"train": "Training", "validation": "Validation", "test": "Test", "cross_validation": "Linear probe"}
_CHARTS = {
    "Loss": {"training": "loss", "validation": "validation_loss"},
    "Accuracy": {"training": "training_accuracy", "validation": "validation_accuracy"},
    "Learning rate": {"training": "learning_rate"},
}


@dataclass(frozen=True)
class Page:
    card: ModelCard
    summary: Record
    scored: Sequence[ScoredSet]
    """Only the first set gets a confusion matrix and its worst mistakes."""
    monitored: str = "validation"
    """The set that the validation curves were measured on."""

    def write(self, path: Path, title: str, records: Sequence[Record] = (), recipe: Recipe | None = None) -> None:
        loader = jinja2.PackageLoader("treadle.vision.reporting", ".")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
        charts = [_chart(name, records) for name in _CHARTS if records]
        content: dict[str, Any] = {"monitored": self.monitored, "charts": charts}
        distinct = {each.description: each for each in reversed(self.scored)}
        content["sets"] = [self._set_section(each) for each in self.scored if distinct[each.description] is each]
        for first in self.scored[:1]:
            content["matrix"] = self._matrix(first.scores)
            content["mistakes"] = [self._mistake(image, first) for image in first.scores.mistakes()]
        content |= {"title": title, "card": self.card, "summary": self.summary, "recipe": recipe and recipe.to_yaml()}
        files.write_text(path, environment.get_template("report.html").render(content))

    def _set_section(self, scored: ScoredSet) -> dict[str, Any]:
        classes = [row for row in scored.scores.by_class(self.card.class_names) if row["f1"] is not None]
        classes.sort(key=lambda row: row["f1"])
        about = {"name": _SET_TITLES[scored.name], "description": scored.description, "classes": classes}
        return scored.scores.summary() | about

    def _matrix(self, scores: Scores) -> dict[str, Any]:
        """Return the confusion matrix. With many classes, keep only the ones in the most frequent confusions."""
        names, totals = self.card.class_names, Counter[int]()
        for (label, _), count in scores.confusion.items():
            totals[label] += count
        pairs = sorted(scores.confusion, key=lambda pair: (pair[0] == pair[1], -scores.confusion[pair], pair))
        ranked = dict.fromkeys([*(label for pair in pairs for label in pair), *range(len(names))])
        shown = sorted(list(ranked)[:MATRIX_CLASSES])
        rows = [
            [(count := scores.confusion[label, predicted], count / (totals[label] or 1)) for predicted in shown]
            for label in shown
        ]
        return {"names": [names[label] for label in shown], "rows": rows}

    def _mistake(self, index: int, scored: ScoredSet) -> dict[str, Any]:
        pixels, results = scored.reader.read(np.array([index]))[0], scored.scores.per_image
        image, encoded = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
        kind = "jpeg" if max(image.size) > _THUMBNAIL else "png"
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(encoded, kind)
        return {
            "source": f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}",
            "name": scored.reader.images.name(index),
            "label": self.card.class_names[results.labels[index]],
            "predicted": self.card.class_names[results.predictions[index]],
            "confidence": results.probabilities[index],
        }


def _chart(title: str, records: Sequence[Record]) -> dict[str, Any]:
    """Return a chart's lines and axis ticks, with coordinates scaled from 0 to 1."""
    series = {
        name: [(record["epoch"], record[key]) for record in records if key in record]
        for name, key in _CHARTS[title].items()
    }
    values = [y for points in series.values() for _, y in points]
    x_ticks, y_ticks = _ticks(0, records[-1]["epoch"]), _ticks(min(values) if title == "Accuracy" else 0, max(values))

    def scaled(value: float, ticks: list[float]) -> float:
        return (value - ticks[0]) / (ticks[-1] - ticks[0])

    thinned = {name: points[:: -math.ceil(len(points) / _MAX_POINTS)] for name, points in series.items() if points}
    return {
        "title": title,
        "x_ticks": [(scaled(x, x_ticks), f"{x:g}") for x in x_ticks],
        "y_ticks": [(scaled(y, y_ticks), f"{100 * y:g}%" if title == "Accuracy" else f"{y:g}") for y in y_ticks],
        "lines": {name: [(scaled(x, x_ticks), scaled(y, y_ticks)) for x, y in line] for name, line in thinned.items()},
    }


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that span the range."""
    low = low if high > low else high - (0.1 if high else 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
