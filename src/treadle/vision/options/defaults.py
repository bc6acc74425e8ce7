"""Completes the user's options from the built-in recipe that suits them and the data."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import SMALL
from treadle.vision.data.splits.lineage import card_of
from treadle.vision.options import config
from treadle.vision.options.recipe import AUGMENT, LR_SCHEDULES, OPTIMIZER, Recipe, in_group
from treadle.vision.options.values import MODEL_FILES, MODEL_NAMES

_TIMM_RESNET = re.compile(r"timm/(resnet\d+)\.\w+(@.+)?")
_OF_EPOCHS = {
    name.replace("-", "_") for name in ("num-epochs", "learning-rate", *in_group(AUGMENT), *in_group(OPTIMIZER))
}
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


def complete(
    options: Mapping[str, Any], shape: Shape, name: str | None, has_gpu: Callable[[], bool] = bool
) -> tuple[str, Recipe]:
    """Return the built-in recipe's name, and the options laid over it."""
    given = Recipe.from_options(options)
    if name is None and _takes_default_backbone(given, shape):
        name = "transfer_gpu" if has_gpu() else "transfer"
    name = name or _suitable(given, shape)
    base = config.read(name)
    if name == config.GRAPHCORE:
        base |= _GRAPHCORE_DATA.get(given.dataset or ("imagenet" if max(shape[:2]) > SMALL else ""), {})
    else:
        base = _adapted(base, given)
    if name == "transfer_cnn" and max(shape[:2]) <= SMALL:  # These are often characters.
        base |= {"flip": False, "crop-area": 1}
    if given.model_name:
        base.pop("weights", None)
    if given.pretrained_weights or given.model_name not in (None, *MODEL_NAMES):
        base = {key: value for key, value in base.items() if key not in ("model-name", "norm-layer")}
        if match := _TIMM_RESNET.fullmatch(given.weights or ""):
            base |= {"model-name": match[1]} if match[1] in MODEL_NAMES else {}
    return name, Recipe.from_options(config.stack(base, options))


def for_model(recipe: Recipe, name: str, shape: Shape, *, pretrained: bool, linear: bool, batch_norm: bool) -> str:
    """Return the built-in recipe to take in place of `name`, now that the model is known."""
    if not pretrained:
        return name
    if not (linear and _may_probe(recipe)):
        return _fine_tune(shape)
    return "transfer_cnn" if batch_norm else "transfer_gpu" if name == "transfer_gpu" else "transfer"


def _takes_default_backbone(given: Recipe, shape: Shape) -> bool:
    """Any of these options is about a model that trains from random weights."""
    pipelined = given.pipeline_splits or (given.pipeline_stages or 1) > 1
    chosen = given.weights or given.model_name or given.norm_layer or given.dataset or pipelined
    return bool(given.dataset_path) and not chosen and max(shape[:2]) > SMALL and _may_probe(given)


def _may_probe(recipe: Recipe) -> bool:
    """A Keras or ONNX file trains in one phase, unless it has come from a linear probe."""
    earlier = recipe.earlier_model
    paths = [earlier, *(earlier / f"model{suffix}" for suffix in MODEL_FILES)] if earlier else []
    file = next((x for x in paths if x.suffix.lower() in MODEL_FILES and (x == earlier or x.exists())), None)
    probed = file and file.suffix.lower() == ".keras" and (card_of(file).get("lineage") or {}).get("head")
    return recipe.training and recipe.synthetic_data is None and bool(file is None or probed)


def _fine_tune(shape: Shape) -> str:
    return "fine_tune" if max(shape[:2]) > SMALL else "fine_tune_small"


def _suitable(given: Recipe, shape: Shape) -> str:
    if given.pretrained_weights or given.earlier_model or given.model_args.get("pretrained"):
        if not _may_probe(given):
            return _fine_tune(shape)
        return "transfer_cnn" if "resnet" in (given.weights or "").lower() else "transfer"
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
    if base.get("linear-probe"):
        base |= _adapted_phases(given)
    if given.freeze_backbone and "learning_rate" not in stated:
        base["head-lr-factor"] = 10  # A head that learns alone cannot spoil the features.
    if given.optimizer_params.weight_decay is not None:
        base.pop("weight-decay", None)
    if "lr_schedule" in stated:
        used = LR_SCHEDULES[given.lr_schedule]
        base["lr-schedule-params"] = {k: v for k, v in base.get("lr-schedule-params", {}).items() if k in used}
    return base


def _adapted_phases(given: Recipe) -> config.Options:
    stated, changes = given.model_fields_set, config.Options()
    if "num_epochs" in stated:
        changes["patience"] = None
    if given.freeze_backbone and not stated & _OF_EPOCHS:
        changes["tune-depth"] = 0  # The probe is the best head that there is for these features.
    if "linear_probe" in stated and not given.linear_probe:
        changes |= {"head-lr-factor": 20, "patience": None}  # The head starts from nothing.
    if stated & {"keep_checkpoints", "checkpoint_output_dir", "ckpts_per_epoch", "first_ckpt_epoch"}:
        changes["clean-dir"] = False
    return changes
