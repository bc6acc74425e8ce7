"""Completes the user's options from the built-in recipe that suits them and the data."""

import re
from collections.abc import Mapping
from typing import Any

from treadle.vision import config
from treadle.vision.data.dataset import SMALL
from treadle.vision.data.known import Shape
from treadle.vision.recipe import LR_SCHEDULES, Recipe
from treadle.vision.values import MODEL_FILES, MODEL_NAMES

# Graphcore's application prepares each dataset in its own way.
_GRAPHCORE_DATA: dict[str, config.Options] = {
    "mnist": {"pixel-mean": [0], "pixel-std": [1]},
    "cifar10": {"flip": True, "shift": 4, "standardise-images": True},
    "imagenet": {"flip": True, "crop-area": 0.05, "crop-cover": 0.1, "centre-crop": 0.875, "image-size": 224},
}
# What takes the place of a recipe's own settings when the user picks another optimizer.
_OPTIMIZERS: dict[str, config.Options] = {
    "sgd": {"learning-rate": 0.01, "optimizer-params": {"momentum": 0.9}, "weight-decay": 0, "l2-regularization": 1e-4},
    "adamw": {"learning-rate": 1e-3, "weight-decay": 0.05, "l2-regularization": 0},
    "lars": {"learning-rate": 2, "optimizer-params": {"momentum": 0.9}, "weight-decay": 5e-5, "l2-regularization": 0},
    "rmsprop": {"learning-rate": 1e-3, "weight-decay": 0, "l2-regularization": 1e-5},
}


def complete(options: Mapping[str, Any], shape: Shape, name: str | None) -> tuple[str, Recipe]:
    """Return the built-in recipe's name, and the options laid over it."""
    given = Recipe.from_options(options)
    name = name or _suitable(given, shape)
    base = config.read(name)
    if name == config.GRAPHCORE:
        base |= _GRAPHCORE_DATA.get(given.dataset or ("imagenet" if max(shape[:2]) > SMALL else ""), {})
    else:
        base = _adapted(base, given)
    if given.weights or given.model_name not in (None, *MODEL_NAMES):
        base = {key: value for key, value in base.items() if key not in ("model-name", "norm-layer")}
        if match := re.fullmatch(r"timm/(resnet\d+)\.\w+", given.weights or ""):
            base |= {"model-name": match[1]} if match[1] in MODEL_NAMES else {}
    return name, Recipe.from_options(config.stack(base, options))


def _suitable(given: Recipe, shape: Shape) -> str:
    if given.weights or (given.model_name or "").lower().endswith(MODEL_FILES) or given.model_args.get("pretrained"):
        return "fine_tune" if max(shape[:2]) > SMALL else "fine_tune_small"
    if given.dataset_path is None and given.synthetic_data is None and given.dataset is None:
        return "sample"
    if given.dataset in ("fashion_mnist", "cifar10") and given.synthetic_data is None:
        return given.dataset
    if max(shape[:2]) > SMALL:
        return "photos"
    return "small_grey" if shape[2] == 1 else "small_colour"


def _adapted(base: config.Options, given: Recipe) -> config.Options:
    """Fit the recipe's other choices to those that the user has made."""
    stated = given.model_fields_set
    if given.synthetic_data:
        base["num-epochs"] = 1
    if given.global_batch_size is not None:
        replicas = given.num_replicas if "num_replicas" in stated else base.get("num-replicas", 1)
        base["micro-batch-size"] = max(min(base["micro-batch-size"], given.global_batch_size // replicas), 1)
    if "optimizer" in stated and given.optimizer != base.get("optimizer", "sgd"):
        base |= {"optimizer": given.optimizer, "optimizer-params": {}, **_OPTIMIZERS[given.optimizer]}
    if given.freeze_backbone and "learning_rate" not in stated:
        base["head-lr-factor"] = 10  # A head that learns alone cannot spoil the features.
    if given.optimizer_params.weight_decay is not None:
        base.pop("weight-decay", None)
    if "lr_schedule" in stated:
        used = LR_SCHEDULES[given.lr_schedule]
        base["lr-schedule-params"] = {k: v for k, v in base.get("lr-schedule-params", {}).items() if k in used}
    return base
