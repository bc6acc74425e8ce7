"""The recipe: every option of `treadle train`, checked once. Flags, YAML keys and docs come from this table."""

import reprlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from treadle import files
from treadle.engine.plan import COMPILE_MODES, PRECISIONS, SCHEDULES
from treadle.errors import InputError, either, nearest
from treadle.vision.data.known import DATASETS

MODEL_NAMES = (
    "toy_model",
    "toy_model_bn",
    *(f"resnet{depth}" for depth in (18, 34, 50)),
    *(f"cifar_resnet{depth}" for depth in (8, 20, 32, 44, 56)),
)
ALIASES = {"epochs": "num-epochs", "batch-size": "micro-batch-size", "lr": "learning-rate"}


def _one_of(*choices: str, **synonyms: str) -> BeforeValidator:
    """Accept a word in any letter case. YAML reads `32.32` as a number and `off` as False; undo that."""

    def check(value: object) -> str:
        if isinstance(value, bool):
            value = "on" if value else "off"
        word = str(value).strip().lower() if isinstance(value, (str, int, float)) else ""
        for choice in choices:
            if choice.replace("_", "-") == synonyms.get(word, word).replace("_", "-"):
                return choice
        raise ValueError(f"use {either(choices)}")

    return BeforeValidator(check)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("use a number")
    return value


def _ratio(value: object) -> object:
    if isinstance(value, str) and "/" in value:
        try:
            return float(Fraction(value.replace(" ", "")))
        except (ValueError, ZeroDivisionError, OverflowError):
            raise ValueError("use a number, or a fraction such as 1/3") from None
    return _number(value)


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("use 1 or more, or -1 for one pass over the data")
    return value


def _path(value: object) -> object:
    if value == "":
        raise ValueError("give a folder")
    return str(value) if type(value) is int else value


def _words(value: object) -> object:
    """A list may also be typed as one text, with commas or spaces."""
    items = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return [word for item in items for word in (item.replace(",", " ").split() if isinstance(item, str) else [item])]


Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1, le=10**9)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1e30)]
Share = Annotated[Amount, Field(lt=1)]
Frequency = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_ratio)]
Folder = Annotated[Path, BeforeValidator(_path), AfterValidator(files.absolute)]


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Params(_Options):
    """Options that come as one small mapping: `--optimizer-params '{momentum: 0.9}'`."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if isinstance(value, str):
            try:
                value = yaml.safe_load(value)
            except (yaml.YAMLError, RecursionError):
                value = None
        if not isinstance(value, Mapping):
            raise ValueError(f"use a mapping, such as '{{{next(iter(cls.model_fields))}: ...}}'")
        value = {str(key).strip().lower().replace("-", "_"): item for key, item in value.items()}
        if unknown := value.keys() - cls.model_fields.keys():
            raise ValueError(f"{min(unknown)!r} is unknown; use {either(cls.model_fields)}")
        return value


class NormLayer(_Params):
    name: Annotated[str, _one_of("custom_batch_norm", "batch_norm")] = "custom_batch_norm"
    momentum: Share = 0.97
    """Graphcore's `batch_norm` ignores this and keeps Keras's 0.99. Here that is only its default."""

    @model_validator(mode="after")
    def _stock_default(self) -> Self:
        if self.name == "batch_norm" and "momentum" not in self.model_fields_set:
            object.__setattr__(self, "momentum", 0.99)
        return self


class OptimizerParams(_Params):
    momentum: Share = 0.0


class ScheduleParams(_Params):
    initial_learning_rate: Amount = 1e-4
    epochs_to_total_decay: Annotated[Amount, Field(gt=0)] | None = None


class WarmupParams(_Params):
    warmup_mode: Annotated[str, _one_of("shift", "mask")] = "shift"
    warmup_epochs: Amount | None = None


def _option(group: str, default: Any, text: str, metavar: str = "N") -> Any:
    return Field(default, description=text, json_schema_extra={"group": group, "metavar": metavar})


COMMON, DATA, BATCH, OPTIMIZER, RUN = "most used", "data", "batch plan", "model and optimizer", "run"
LAYOUT = "layout, which does not change the result"


class Recipe(_Options):
    """The built-in recipes set most of these again; `--dry-run` shows the result."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), protected_namespaces=())

    dataset_path: Folder | None = _option(
        COMMON, None, "Class folders or IDX files. Without it, the built-in Fashion-MNIST sample.", "DIR"
    )
    model_name: Annotated[str, _one_of(*MODEL_NAMES)] = _option(
        COMMON, "cifar_resnet8", f"{either(MODEL_NAMES)}.", "NAME"
    )
    num_epochs: Count = _option(COMMON, 1, "Epochs to train.")
    micro_batch_size: Count = _option(COMMON, 128, "Images in one replica's micro-batch.")
    learning_rate: Amount | None = _option(
        COMMON, None, "The peak learning rate. Without it, initial_learning_rate times the global batch.", "X"
    )
    image_size: Annotated[Count, Field(le=4096)] | None = _option(
        COMMON, None, "The side of the model's square input. Without it, the images' own size, or 224."
    )
    run_dir: Folder | None = _option(COMMON, None, "Where results go. Without it, a new folder in runs/.", "DIR")

    dataset: Annotated[str, _one_of(*DATASETS)] | None = _option(
        DATA, None, f"{either(DATASETS)}: the shape and classes of synthetic data.", "NAME"
    )
    synthetic_data: Annotated[str, _one_of("host", "device", ipu="device", on="host")] | None = _option(
        DATA, None, "Train on one repeated image, fed from the host or kept on the device (or ipu).", "WHERE"
    )
    validation: bool = _option(DATA, True, "Validate at the end of each logged epoch, and of the run.")
    validation_split: Annotated[Share, Field(gt=0)] = _option(
        DATA, 0.1, "The share of each class to hold out when the data has no validation set.", "X"
    )
    shuffle: bool = _option(DATA, True, "Draw a new order for each pass over the data.")
    flip: bool = _option(DATA, False, "Mirror half of the training images.")
    shift: Annotated[Whole, Field(ge=0)] = _option(DATA, 0, "Move training images by up to this many pixels.")
    crop_area: Annotated[Amount, Field(gt=0, le=1)] = _option(
        DATA, 1.0, "Train on random crops that keep at least this share of the area. 1 is off.", "X"
    )
    pipeline_num_parallel: Annotated[Count, Field(le=1024)] | None = _option(
        DATA, None, "Threads that decode images. Without it, one for each core."
    )

    num_replicas: Count = _option(BATCH, 1, "Logical replicas.")
    gradient_accumulation_count: Count | None = _option(BATCH, None, "Micro-steps in an update.")
    global_batch_size: Count | None = _option(
        BATCH, None, "Images in an update. It sets the accumulation count, to the nearest whole number."
    )
    dbn_replica_group_size: Count = _option(BATCH, 1, "Replicas that share batch-norm statistics.")
    validation_micro_batch_size: Count | None = _option(
        BATCH, None, "Images in a validation batch. Without it, the micro-batch size."
    )
    weight_updates_per_epoch: Annotated[Whole, Field(ge=-1, le=10**9), AfterValidator(_not_zero)] = _option(
        BATCH, -1, "Updates in an epoch. -1 is one pass over the data."
    )
    precision: Annotated[str, _one_of("auto", *PRECISIONS)] = _option(
        BATCH, "auto", f"compute.weights: {either(PRECISIONS)}. auto is bf16.32 where that is fast.", "P"
    )
    compile: Annotated[str, _one_of(*COMPILE_MODES, true="on", false="off")] = _option(
        BATCH, "auto", "on, off, or auto to compile when the run is long enough to repay it.", "MODE"
    )

    processes: Annotated[Count, Field(le=1024)] | None = _option(
        LAYOUT, None, "Processes to start on this host. Without it, one for each GPU, as far as the plan fits."
    )
    pipeline_splits: Annotated[tuple[str, ...], BeforeValidator(_words)] = _option(
        LAYOUT, (), "The layers that start a pipeline stage. `treadle summary` lists them.", "LAYER"
    )
    pipeline_stages: Count | None = _option(LAYOUT, None, "A number of stages, to split the model automatically.")
    device_mapping: Annotated[tuple[Whole, ...], BeforeValidator(_words)] = _option(
        LAYOUT, (), "A device number for each stage. Without it, each has its own."
    )
    pipeline_schedule: Annotated[str, _one_of(*SCHEDULES)] = _option(
        LAYOUT, "grouped", "grouped (GPipe), interleaved (1F1B) or sequential.", "NAME"
    )
    recomputation: bool = _option(LAYOUT, False, "Keep only each stage's inputs, and run it again going backward.")

    norm_layer: NormLayer = _option(
        OPTIMIZER, NormLayer(), "{name: custom_batch_norm or batch_norm, momentum: X}", "YAML"
    )
    label_smoothing: Share | None = _option(OPTIMIZER, None, "The share of a target spread over all classes.", "X")
    optimizer: Annotated[str, _one_of("sgd")] = _option(OPTIMIZER, "sgd", "sgd.", "NAME")
    optimizer_params: OptimizerParams = _option(OPTIMIZER, OptimizerParams(), "{momentum: X}", "YAML")
    weight_decay: Amount = _option(OPTIMIZER, 0.0, "Shrink each weight by this times the learning rate.", "X")
    l2_regularization: Amount = _option(OPTIMIZER, 0.0, "Add this times each weight to its gradient.", "X")
    lr_schedule: Annotated[str, _one_of("cosine", "const")] = _option(OPTIMIZER, "cosine", "cosine or const.", "NAME")
    lr_schedule_params: ScheduleParams = _option(
        OPTIMIZER,
        ScheduleParams(),
        "{initial_learning_rate: X for each image of an update, epochs_to_total_decay: X or the whole run}",
        "YAML",
    )
    lr_warmup_params: WarmupParams | None = _option(
        OPTIMIZER, None, "{warmup_mode: shift or mask, warmup_epochs: X or a fifth of the run}", "YAML"
    )

    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = _option(
        RUN, 0, "Decides the first weights, the split, the order and the augmentation."
    )
    logs_per_epoch: Frequency = _option(RUN, 1.0, "A number or a/b. 0 logs the end of the run only.", "X")
    ckpts_per_epoch: Frequency = _option(RUN, 1.0, "A number or a/b. 0 saves only when interrupted.", "X")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Check options keyed by flag name."""
        for key in options:
            if key not in OPTIONS:
                raise InputError(f"there is no option {reprlib.repr(key)}{nearest(key, [*OPTIONS, *ALIASES])}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise InputError(f"{name}={reprlib.repr(first['input'])} is not valid; {reason}") from None

    def to_options(self) -> dict[str, Any]:
        """Return the options that repeat this run, in any run directory and on any number of processes."""
        return self.model_dump(mode="json", by_alias=True, exclude={"run_dir", "processes"})

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_options(), sort_keys=False, allow_unicode=True)


OPTIONS = {str(field.alias): field for field in Recipe.model_fields.values()}
