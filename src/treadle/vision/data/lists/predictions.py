"""Tells CSV files of a model's predictions from CSV files of true labels."""

from pathlib import Path

from treadle.vision.data import listing, names
from treadle.vision.data.lists import csv_table

_PREDICTION_WORDS = {"prediction", "predictions", "predicted", "predict", "pred", "preds", "submission", "submissions"}
_RESULT_WORDS = {"result", "results", "output", "outputs", "scores"}
"""Words that mark a predictions file only if its name also says validation or test, as in `test_results.csv`."""


def is_prediction_file(source: Path) -> bool:
    """Whether `source` holds predictions, judging by its name or by the columns that treadle's commands write."""
    words = set(names.words(source.stem))
    if words & _PREDICTION_WORDS or (words & _RESULT_WORDS and words.intersection(names.VALIDATION + names.TEST)):
        return True
    return has_probabilities(source) or (source.name == "split.csv" and listing.is_run(source.parent))


def has_probabilities(source: Path) -> bool:
    layout = csv_table.detect_layout(source, "replace")
    if layout is None or "probability" not in (headings := layout.headings):
        return False
    return "prediction" in headings or headings[:3] == ["path", "label", "probability"]
