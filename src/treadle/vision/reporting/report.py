"""Writes report.html: one self-contained page, with no JavaScript."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle import files
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.overlay import overlay, to_image
from treadle.vision.options.recipe import Recipe
from treadle.vision.reporting import charts
from treadle.vision.scoring.metrics import Metric
from treadle.vision.scoring.multi_label import MultiLabelScores
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.regression import RegressionScores
from treadle.vision.scoring.scores import ScoredSet
from treadle.vision.scoring.single_label import SingleLabelScores

MATRIX_CLASSES = 30
_THUMBNAIL = 160
_MAX_PLOTS = 24
_SET_TITLES = {"train": "Training", "validation": "Validation", "test": "Test", "cross_validation": "Linear probe"}


@dataclass(frozen=True)
class Page:
    card: ModelCard
    summary: Record
    scored: Sequence[ScoredSet]
    """Only the first set gets a confusion matrix or a scatter plot, and its worst mistakes."""
    monitored: str = "validation"
    """The set that the validation curves were measured on."""
    metric: Metric | None = None
    """The score that picked the best model, if it may differ from the task's usual one."""
    audit: dict[str, Any] | None = None
    """The leading findings, for findings.html."""
    heat_maps: Callable[[NDArray[np.uint8], Sequence[int]], NDArray[np.float32] | None] | None = None
    """Takes images, and the output to explain for each."""

    def write(self, path: Path, title: str, records: Sequence[Record] = (), recipe: Recipe | None = None) -> None:
        loader = jinja2.PackageLoader("treadle.vision.reporting", ".")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["upper_first"] = lambda text: text[:1].upper() + text[1:]
        metric = self.metric or self.card.make_task().default_metric
        content: dict[str, Any] = {"monitored": self.monitored, "metric": metric, "audit": self.audit}
        content["charts"] = charts.curves(records, metric)
        distinct = {each.description: each for each in reversed(self.scored)}
        content["sets"] = [self._section(each, metric) for each in self.scored if distinct[each.description] is each]
        for first in self.scored[:1]:
            if isinstance(first.scores, SingleLabelScores):
                content["matrix"] = self._matrix(first.scores)
            elif isinstance(first.scores, RegressionScores):
                targets = zip(self.card.class_names, first.scores.true.T, first.scores.predicted.T, strict=True)
                content["plots"] = [charts.scatter(*target) for target in islice(targets, _MAX_PLOTS)]
            content["mistakes"] = self._mistakes(first)
            content["reliability"] = first.scores.reliability()
        content |= {"title": title, "card": self.card, "summary": self.summary, "recipe": recipe and recipe.to_yaml()}
        files.write_text(path, environment.get_template("report.html").render(content))

    def _section(self, scored: ScoredSet, metric: Metric) -> dict[str, Any]:
        scores = scored.scores.summary()
        return {
            "name": _SET_TITLES[scored.name],
            "description": scored.description,
            "scores": scores,
            "metrics": self.card.make_task().shown_metrics(scores, metric),
            "by_fold": isinstance(scored.scores, MultiLabelScores) and scored.scores.by_fold,
            "columns": scored.scores.columns,
            "rows": scored.scores.weakest_first(),
        }

    def _matrix(self, scores: SingleLabelScores) -> dict[str, Any]:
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

    def _mistakes(self, scored: ScoredSet) -> list[dict[str, Any]]:
        if not (indices := scored.scores.mistakes()):
            return []
        pixels = scored.reader.read(np.array(indices))
        maps = self.heat_maps(pixels, [*map(scored.scores.worst_output, indices)]) if self.heat_maps else None
        return [
            {
                "source": _data_url(to_image(pixels[row])),
                "heat_map": None if maps is None else _data_url(overlay(pixels[row], maps[row])),
                "name": scored.reader.images.name(index),
                **dict(zip(("label", "predicted"), scored.scores.describe(index), strict=True)),
            }
            for row, index in enumerate(indices)
        ]


def _data_url(image: Image.Image) -> str:
    kind, encoded = "jpeg" if max(image.size) > _THUMBNAIL else "png", io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(encoded, kind)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
