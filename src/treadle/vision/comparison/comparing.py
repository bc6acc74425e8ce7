"""`treadle compare`: the scores, size, speed and options of several models, each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.vision.comparison import cost, paired, shared_images
from treadle.vision.evaluation import EvalSet
from treadle.vision.inference.onnx_backend import OnnxBackend
from treadle.vision.inference.predictor import Predictor
from treadle.vision.options.config import Options
from treadle.vision.options.recipe import Recipe
from treadle.vision.run_files.directory import RunDirectory
from treadle.vision.run_files.model_files import is_runs_model
from treadle.vision.scoring.metrics import Metric
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores


@dataclass(frozen=True)
class Entry:
    name: str
    scores: Record
    difference: paired.Difference | None
    """None for the first model."""
    bytes: int
    seconds_per_image: float
    runtime: str
    options: Options
    """Its values of the options that differ between the models. An export has only those in its model card."""


@dataclass(frozen=True)
class Comparison:
    images: EvalSet
    metrics: Sequence[Metric]
    """The first is the one that the differences are of."""
    entries: Sequence[Entry]
    option_names: Sequence[str]


def compare(models: Mapping[str, Path], given: Options, split: str | None, *, trust: bool) -> Comparison:
    """`models` has each model's file by the name to show, and `given` the user's data options."""
    predictors = [Predictor(path, trust=trust) for path in models.values()]
    for other in predictors[1:]:
        _check_same_question(predictors[0], other)
    eval_sets = shared_images.select(predictors, given, split)
    scores, options = [*map(_score, predictors, eval_sets)], [*map(_options, predictors)]
    differing = [name for name in dict.fromkeys(name for each in options for name in each) if _differs(name, options)]
    entries = [
        Entry(
            name,
            own.summary(),
            None if own is scores[0] else paired.difference(scores[0], own),
            cost.file_bytes(predictor.path),
            cost.seconds_for_one_image(predictor),
            "onnxruntime" if isinstance(predictor.backend, OnnxBackend) else "torch",
            {key: values[key] for key in differing if key in values},
        )
        for name, predictor, own, values in zip(models, predictors, scores, options, strict=True)
    ]
    task = predictors[0].task
    return Comparison(eval_sets[0], task.shown_metrics(entries[0].scores, task.default_metric), entries, differing)


def _check_same_question(first: Predictor, other: Predictor) -> None:
    """Single-label models may differ in their classes, since accuracy does not average over those."""
    cards = first.card, other.card
    if cards[0].task != cards[1].task:
        raise InputError(f"{first.path} is for {cards[0].task}, but {other.path} for {cards[1].task}; compare one task")
    if cards[0].task != "single-label" and (names := set(cards[0].class_names) ^ set(cards[1].class_names)):
        raise InputError(f"only one of {first.path} and {other.path} predicts {min(names)!r}; evaluate each on its own")


def _score(predictor: Predictor, images: EvalSet) -> Scores:
    try:
        with predictor.scored(images.data, images.images, images.folds) as (scores, _):
            return scores
    except InputError as error:
        raise InputError(f"{predictor.path} cannot be scored: {error}") from None


def _options(predictor: Predictor) -> Options:
    """Return the run's options. What a run may have chosen itself, such as the image size, is read from the card."""
    card, options = predictor.card, dict[str, Any]()
    if is_runs_model(predictor.path):
        options = Recipe.from_options(RunDirectory(predictor.path.parent).saved_options()).to_options()
    return options | {
        "model-name": card.model_name,
        "image-size": "x".join(map(str, card.shape[:2])),
        **{name.replace("_", "-"): getattr(card, name) for name in ("resize_mode", "centre_crop", "interpolation")},
    }


def _differs(name: str, options: Sequence[Options]) -> bool:
    values = [each[name] for each in options if name in each]
    return any(value != values[0] for value in values)
