"""Chooses a built-in recipe for the data and the user's options, and fills in the other options from it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from treadle.vision.data.catalog import Shape
from treadle.vision.data.dataset import TaskName, is_small
from treadle.vision.data.splits.lineage import read_card
from treadle.vision.options import config, tasks
from treadle.vision.options.recipe import AUGMENT, LR_SCHEDULES, OPTIMIZER, Recipe, in_group
from treadle.vision.options.values import MODEL_FILES, MODEL_NAMES

_TIMM_RESNET = re.compile(r"timm/(resnet\d+)\.\w+(@.+)?")
_GRADIENT_DESCENT_OPTIONS = {"num-epochs", "learning-rate", *in_group(AUGMENT), *in_group(OPTIMIZER)}
# The preprocessing that Graphcore's CNN application hard-codes for each dataset.
_GRAPHCORE_DATA: dict[str, config.Options] = {
    "mnist": {"pixel-mean": [0], "pixel-std": [1]},
    "cifar10": {"flip": True, "shift": 4, "standardise-images": True},
    "imagenet": {"flip": True, "crop-area": 0.05, "crop-cover": 0.1, "centre-crop": 0.875, "image-size": 224},
}
# These replace the built-in recipe's optimizer settings when the user picks a different optimizer.
_OPTIMIZERS: dict[str, config.Options] = {
    "sgd": {"learning-rate": 0.01, "optimizer-params": {"momentum": 0.9}, "weight-decay": 0, "l2-regularization": 1e-4},
    "adamw": {"learning-rate": 1e-3, "weight-decay": 0.05, "l2-regularization": 0},
    "muon": {"learning-rate": 0.01, "weight-decay": 0.1, "l2-regularization": 0},
    "lars": {"learning-rate": 2, "optimizer-params": {"momentum": 0.9}, "weight-decay": 5e-5, "l2-regularization": 0},
    "rmsprop": {"learning-rate": 1e-3, "weight-decay": 0, "l2-regularization": 1e-5},
}


def complete(
    options: Mapping[str, Any], shape: Shape, name: str | None, has_gpu: Callable[[], bool], task: TaskName
) -> tuple[str, Recipe]:
    """Return the built-in recipe's name (`name`, if given), and that recipe with `options` merged over it."""
    user = Recipe.from_options(options)
    if name is None and _uses_default_backbone(user, shape):
        name = "transfer_gpu" if has_gpu() else "transfer"
    name = name or _choose_recipe(user, shape)
    base = config.read(name)
    if name == config.GRAPHCORE:
        base |= _GRAPHCORE_DATA.get(user.dataset or ("" if is_small(shape) else "imagenet"), {})
    base = tasks.adjust_recipe(name, base, task, user)
    if name != config.GRAPHCORE:
        base = _adjust_recipe(base, user, task)
    if name == "transfer_cnn" and is_small(shape):  # Small images are often letters or digits, so do not flip them.
        base |= {"flip": False, "crop-area": 1}
    if name.startswith("distil"):
        base = _for_student(base, user, task)
    if user.model_name:
        base.pop("weights", None)
    if user.pretrained_weights or user.model_name not in (None, *MODEL_NAMES):
        base = {key: value for key, value in base.items() if key not in ("model-name", "norm-layer")}
        if match := _TIMM_RESNET.fullmatch(user.weights or ""):
            base |= {"model-name": match[1]} if match[1] in MODEL_NAMES else {}
    return name, Recipe.from_options(config.merge(base, options))


def for_model(recipe: Recipe, name: str, shape: Shape, *, pretrained: bool, linear: bool, batch_norm: bool) -> str:
    """Return the built-in recipe that suits the model, now that it is built. `linear`: its head is a linear layer."""
    if not pretrained:
        return name
    if recipe.teacher and not is_small(shape):
        return "distil" if batch_norm else "distil_transformer"
    if not (linear and _can_linear_probe(recipe)):
        return _fine_tune_recipe(shape)
    return "transfer_cnn" if batch_norm else "transfer_gpu" if name == "transfer_gpu" else "transfer"


def _uses_default_backbone(user: Recipe, shape: Shape) -> bool:
    """Whether to start from DINOv2, the default for large images when no option implies another model."""
    pipelined = user.pipeline_splits or (user.pipeline_stages or 1) > 1
    chosen = user.weights or user.model_name or user.norm_layer or user.dataset or pipelined
    return bool(user.dataset_path) and not chosen and not is_small(shape) and _can_linear_probe(user)


def _can_linear_probe(recipe: Recipe) -> bool:
    """Whether a linear probe is possible. A Keras or ONNX file allows one only if it came from a run that had one."""
    earlier = recipe.local_start_model
    paths = [earlier, *(earlier / f"model{suffix}" for suffix in MODEL_FILES)] if earlier else []
    file = next((x for x in paths if x.suffix.lower() in MODEL_FILES and (x == earlier or x.exists())), None)
    probed = file and file.suffix.lower() == ".keras" and (read_card(file).get("lineage") or {}).get("head")
    return recipe.training and not (recipe.synthetic_data or recipe.teacher) and bool(file is None or probed)


def _fine_tune_recipe(shape: Shape) -> str:
    return "fine_tune_small" if is_small(shape) else "fine_tune"


def _choose_recipe(user: Recipe, shape: Shape) -> str:
    pretrained = user.pretrained_weights or user.local_start_model or user.model_args.get("pretrained")
    if user.teacher and not is_small(shape) and (pretrained or not (user.weights or user.model_name)):
        return "distil"
    if pretrained:
        if not _can_linear_probe(user):
            return _fine_tune_recipe(shape)
        return "transfer_cnn" if "resnet" in (user.weights or "").lower() else "transfer"
    if user.dataset_path is None and user.synthetic_data is None and user.dataset is None:
        return "sample"
    if user.dataset in ("fashion_mnist", "cifar10") and user.synthetic_data is None:
        return user.dataset
    if not is_small(shape):
        return "photos"
    return "small_grey" if shape[2] == 1 else "small_colour"


def _for_student(base: config.Options, user: Recipe, task: TaskName) -> config.Options:
    """Fit images to a ResNet's input as the teacher does. Other models may take only the size that they came with."""
    is_resnet = not user.model_name and (user.weights is None or _TIMM_RESNET.fullmatch(user.weights))
    if not is_resnet or task != "single-label":  # The other tasks often depend on small details.
        base.pop("image-size", None)
    if not (is_resnet and user.teacher) or user.resize_mode or user.centre_crop or user.aspect_ratio:
        return base
    cards = map(read_card, [user.teacher, *(user.teacher / f"model{x}" for x in (".safetensors", *MODEL_FILES))])
    if not (card := next(filter(None, cards), None)):  # The run reports a missing teacher, if it needs one.
        return base
    height, width, _ = card["input_shape"]
    geometry = {"resize-mode": card.get("resize_mode", "crop"), "centre-crop": card["centre_crop"]}
    return base | geometry | ({"aspect-ratio": width / height} if width != height else {})


def _adjust_recipe(base: config.Options, user: Recipe, task: TaskName) -> config.Options:
    """Adjust the built-in recipe `base` to fit the options that the user gave."""
    explicit = user.model_fields_set
    if user.synthetic_data:
        base["num-epochs"] = 1
    if user.global_batch_size is not None:
        replicas = user.num_replicas if "num_replicas" in explicit else base.get("num-replicas", 1)
        base["micro-batch-size"] = max(min(base["micro-batch-size"], user.global_batch_size // replicas), 1)
    # The recipes' rates for SGD suit a softmax, whose curvature fades as it learns. They are unstable for regression.
    needs_adamw = task == "regression" and "optimizer" not in base and not user.optimizer_params.stated()
    optimizer = user.optimizer if "optimizer" in explicit else "adamw" if needs_adamw else None
    if optimizer and optimizer != base.get("optimizer", "sgd"):
        base |= {"optimizer": optimizer, "optimizer-params": {}, **_OPTIMIZERS[optimizer]}
    if base.get("linear-probe"):
        base |= _linear_probe_overrides(user)
    if user.freeze_backbone and "learning_rate" not in explicit:
        base["head-lr-factor"] = 10  # With the backbone frozen, a high rate cannot damage its features.
    if user.optimizer_params.weight_decay is not None:
        base.pop("weight-decay", None)
    if "lr_schedule" in explicit:
        used = LR_SCHEDULES[user.lr_schedule]
        base["lr-schedule-params"] = {k: v for k, v in base.get("lr-schedule-params", {}).items() if k in used}
    return base


def _linear_probe_overrides(user: Recipe) -> config.Options:
    explicit, changes = user.model_fields_set, config.Options()
    if "num_epochs" in explicit:
        changes["patience"] = None
    if user.freeze_backbone and not {name.replace("_", "-") for name in explicit} & _GRADIENT_DESCENT_OPTIONS:
        changes["tune-depth"] = 0  # Skip fine-tuning: the probe is already the optimal linear head.
    if "linear_probe" in explicit and not user.linear_probe:
        changes |= {"head-lr-factor": 20, "patience": None}  # With no probe, the head starts untrained.
    if explicit & {"keep_checkpoints", "checkpoint_output_dir", "ckpts_per_epoch", "first_ckpt_epoch"}:
        changes["clean-dir"] = False
    return changes
