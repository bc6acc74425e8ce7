"""`treadle evaluate`, `predict` and `export`, which use a trained model."""

import argparse
import itertools
import json
import sys
from pathlib import Path

from treadle import files
from treadle.cli import tables
from treadle.errors import InputError
from treadle.vision.data import folders, sources
from treadle.vision.data.dataset import Dataset
from treadle.vision.job import find_data
from treadle.vision.recipe import Recipe
from treadle.vision.run_directory import RunDirectory, model_in


def evaluate(arguments: argparse.Namespace) -> int:
    model, data = _model(arguments), _data(arguments)
    from treadle.vision.inference import Predictor
    from treadle.vision.report import Page

    predictor = Predictor(model, trust=arguments.trust_code)
    with predictor.scored(data) as (scores, reader):
        result = {f"validation_{name}": value for name, value in scores.summary().items()}
        result["skipped_images"] = len(data.skipped)
        if arguments.report:
            Page(predictor.card, result, scores, reader).write(_output(arguments.report, ".html"), str(model))
    classes = scores.by_class(predictor.card.class_names)
    if arguments.format == "json":
        print(json.dumps(result | {"by_class": classes}, indent=2))
    else:
        tables.print_scores([f"{model} on {data.description}", *data.notes], result, classes)
    return 0


def predict(arguments: argparse.Namespace) -> int:
    model, others = _model(arguments), list[str]()
    paths = list(itertools.chain.from_iterable(_images(name, others) for name in arguments.paths))
    if others:
        _note(f"files that are not named as images are left out: {len(others):,}, such as {others[0]}")
    from treadle.vision.inference import Predictor

    skipped = 0

    def unreadable(error: InputError) -> None:
        nonlocal skipped
        if not arguments.skip_unreadable:
            raise InputError(f"{error}; --skip-unreadable leaves it out")
        skipped += 1
        _note(error)

    predictor = Predictor(model, trust=arguments.trust_code)
    tables.PREDICTIONS[arguments.format](predictor.predict(paths, unreadable), predictor.card.class_names, paths)
    if skipped:
        _note(f"unreadable images were skipped: {skipped:,}")
    return 0


def export(arguments: argparse.Namespace) -> int:
    model, target = _model(arguments), _output(arguments.to, ".onnx")
    if target.exists() and target.samefile(model):
        raise InputError(f"{target} is the model itself; export to another file")
    import torch

    from treadle.vision.inference import Predictor

    predictor = Predictor(model, trust=arguments.trust_code, device=torch.device("cpu"))
    predictor.export(target)
    shape, classes = ", ".join(map(str, predictor.card.shape)), len(predictor.card.class_names)
    print(f"{target}: images [batch, {shape}], float32 from 0 to 255 -> probabilities [batch, {classes}]")
    return 0


def _model(arguments: argparse.Namespace) -> Path:
    return model_in(Path(arguments.run).expanduser(), best=arguments.best)


def _data(arguments: argparse.Namespace) -> Dataset:
    """Return the data that is named, or else the run's own, split as it was."""
    if arguments.dataset_path:
        return sources.find(files.absolute(arguments.dataset_path), None, skip_unreadable=arguments.skip_unreadable)
    run = RunDirectory(path if (path := Path(arguments.run).expanduser()).is_dir() else path.parent)
    if not run.config_file.exists():
        raise InputError(f"{path} is not in a run directory; name the images with --dataset-path")
    recipe = Recipe.from_options(run.saved_options() | ({"skip-unreadable": True} if arguments.skip_unreadable else {}))
    if (data := find_data(recipe)).validation is not None:
        return data
    if not recipe.validation:
        raise InputError(f"the run in {run.path} has trained on all its images; name others with --dataset-path")
    data = data.hold_out(recipe.validation_split, recipe.seed)
    if not run.trained_on(data):  # Another split would hold out images that it has seen.
        raise InputError(f"the images are no longer those of the run in {run.path}; name others with --dataset-path")
    return data


def _images(name: str, others: list[str]) -> list[str]:
    if not (path := Path(name).expanduser()).exists():
        raise InputError(f"{name} does not exist")
    if not path.is_dir():
        return [str(path) if name.startswith("~") else name]
    if not (images := folders.list_images(path, others)):
        raise InputError(f"{name} has no images")
    return images


def _output(name: str, suffix: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{name} is not the name of a {suffix} file")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _note(text: object) -> None:
    print("treadle:", tables.printable(str(text)), file=sys.stderr)
