"""Tells files of a model's predictions from lists of true labels."""

from contextlib import suppress
from pathlib import Path

from treadle.errors import InputError
from treadle.vision.data import listing, names
from treadle.vision.data.reading import Reading
from treadle.vision.data.tables import readers

_SUFFIXES = (*readers.CSV.suffixes, ".jsonl")
_PREDICTION_WORDS = {"prediction", "predictions", "predicted", "predict", "pred", "preds", "submission", "submissions"}
_RESULT_WORDS = {"result", "results", "output", "outputs", "scores"}
"""Words that mark a predictions file only if its name also says validation or test, as in `test_results.csv`."""


def in_folder(folder: Path) -> list[Path]:
    lists = listing.files_in(folder, lambda name: name.lower().endswith(_SUFFIXES))
    return list(filter(is_stray, lists))


def is_stray(source: Path) -> bool:
    """Whether a file in a dataset's folder holds predictions. Names like `train.csv` or `labels.csv` are exempt."""
    return not _has_dataset_name(source) and is_prediction_file(source)


def is_prediction_file(source: Path) -> bool:
    """Whether `source` holds predictions, judging by its name or by the columns that treadle's commands write."""
    words = set(names.words(source.stem))
    if words & _PREDICTION_WORDS or (words & _RESULT_WORDS and words.intersection(names.VALIDATION + names.TEST)):
        return True
    return has_outputs(source) or (source.name == "split.csv" and listing.is_run(source.parent))


def has_outputs(source: Path) -> bool:
    """Whether `source` has the columns of `treadle predict`, `evaluate` or `audit`, for any task."""
    if not source.name.lower().endswith(_SUFFIXES):
        return False
    with suppress(InputError, OSError):
        table = readers.read([source], Reading(), 1, strict=False)
        keys = table.keys
        if {"problem", "action", "suggestion"} <= {*keys}:
            return True
        if "probabilities" in keys or ("probability" in keys and "prediction" in keys):
            return True
        if keys[:1] == ["path"] and len(keys) > 1:
            is_regression = keys[1].startswith("prediction") or (
                keys[-1] == "loss" and keys[-2].startswith("prediction")
            )
            has_probabilities = (
                any(name.startswith("p(") for name in table.header[2:]) or "probability_1" in table.header
            )
            return keys[1:3] == ["label", "probability"] or has_probabilities or is_regression
    return False


def _has_dataset_name(source: Path) -> bool:
    words = names.words(source.stem)
    return bool(words) and {*names.SETS, "labels", "set", "data"}.issuperset(words)
