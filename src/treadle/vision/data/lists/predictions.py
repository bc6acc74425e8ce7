"""Tells lists of predictions, which a model wrote, from lists of labels."""

from pathlib import Path

from treadle.vision.data import listing, names
from treadle.vision.data.lists import csv_table

_PREDICTED = {"prediction", "predictions", "predicted", "predict", "pred", "preds", "submission", "submissions"}
_RESULTS = {"result", "results", "output", "outputs", "scores"}
"""With the name of a held-out set, as in `test_results.csv`."""


def is_output(source: Path) -> bool:
    """Go by the name, or by the columns that `treadle predict` and `treadle evaluate` write."""
    words = set(names.words(source.stem))
    if words & _PREDICTED or (words & _RESULTS and words.intersection(names.VALIDATION + names.TEST)):
        return True
    return has_probabilities(source) or (source.name == "split.csv" and listing.is_run(source.parent))


def has_probabilities(source: Path) -> bool:
    layout = csv_table.layout_of(source, "replace")
    if layout is None or "probability" not in (headings := layout.headings):
        return False
    return "prediction" in headings or headings[:3] == ["path", "label", "probability"]
