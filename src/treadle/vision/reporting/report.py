"""Writes report.html: one self-contained page, with no JavaScript."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from treadle import files
from treadle.vision.networks.model_card import ModelCard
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
            content["mistakes"] = [self._mistake(image, first) for image in first.scores.mistakes()]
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

    def _mistake(self, index: int, scored: ScoredSet) -> dict[str, Any]:
        pixels, (label, predicted) = scored.reader.read(np.array([index]))[0], scored.scores.describe(index)
        image, encoded = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
        kind = "jpeg" if max(image.size) > _THUMBNAIL else "png"
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(encoded, kind)
        return {
            "source": f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}",
            "name": scored.reader.images.name(index),
            "label": label,
            "predicted": predicted,
        }
