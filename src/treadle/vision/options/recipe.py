"""`Recipe`, the table of all options of `treadle train`. The flags, --help, YAML keys and docs are built from it."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from treadle.engine.plan import COMPILE_MODES, PRECISIONS, SCHEDULES, SHARD_MODES
from treadle.errors import InputError, join_or, nearest_option
from treadle.vision.data.catalog import DATASETS
from treadle.vision.data.dataset import TASKS, TaskName
from treadle.vision.data.reading import NO_COLUMN, Reading
from treadle.vision.options import values, yaml_text
from treadle.vision.options.values import (
    AsList,
    BelowOne,
    Count,
    FullPath,
    NonNegative,
    NonNegativeInt,
    PositiveFraction,
    Ratio,
    one_of,
)

FORMAT_VERSION = 2
HELD_OUT_SHARE = 0.1
ALIASES = {"epochs": "num-epochs", "batch-size": "micro-batch-size", "lr": "learning-rate", "model": "model-name"}
ALIASES |= {"color-jitter": "colour-jitter", "unlabeled": "unlabelled"}
OPTIMIZERS = {
    "sgd": ("momentum",),
    "adamw": ("beta_1", "beta_2", "epsilon"),
    "muon": ("momentum", "beta_1", "beta_2", "epsilon"),
    "lars": ("momentum", "weight_decay", "eeta", "epsilon"),
    "rmsprop": ("momentum", "base_decay_exponent", "epsilon"),
}
LR_SCHEDULES = {
    "cosine": ("initial_learning_rate", "epochs_to_total_decay"),
    "const": ("initial_learning_rate",),
    "polynomial": ("initial_learning_rate", "epochs_to_total_decay", "end_learning_rate_ratio", "power"),
    "stepped": ("boundaries", "values"),
}
TASK_METRICS = {
    "single-label": ("accuracy", "balanced-accuracy", "macro-f1"),
    "multi-label": ("macro-f1", "micro-f1", "average-precision"),
    "regression": ("mae", "rmse", "r2"),
}
_METRICS = (*dict.fromkeys(name for names in TASK_METRICS.values() for name in names),)
_NORMS = "{name: custom_batch_norm or batch_norm, momentum: X} or {name: group_norm, num_groups or channels_per_group}"

GROUPS = {
    "common": "the flags that most runs need",
    "data": "datasets, validation, resizing and caches",
    "augmentation": "random flips, crops, colour changes and mixing",
    "model": "which layers train, norm layers, weight averaging and distillation",
    "batch": "replicas, gradient accumulation, precision and compiling",
    "layout": "processes, pipeline stages and GPU options (same result)",
    "optimizer": "the optimizer and the learning-rate schedule",
    "run": "recipe files, the seed, logs and checkpoints",
    "graphcore": "flags for users of Graphcore's CNN application",
}
"""The groups of `treadle train --help GROUP`, and what each covers."""
COMMON, DATA, AUGMENT, MODEL, BATCH, LAYOUT, OPTIMIZER, RUN, GRAPHCORE = GROUPS
HINTS = "ignored IPU tuning"
"""The group of Graphcore's hardware hints, which are accepted and have no effect. `--help graphcore` shows it too."""


def _option(group: str, default: Any, text: str, metavar: str = "N") -> Any:
    return Field(default, description=text, json_schema_extra={"group": group, "metavar": metavar})


def _hint(default: Any = None) -> Any:
    return _option(HINTS, default, "", "X")


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("use 1 or more, or -1 for one pass over the data")
    return value


def _keys(table: Mapping[str, tuple[str, ...]]) -> str:
    return "Keys for " + "; ".join(f"{name}: {{{', '.join(keys)}}}" for name, keys in table.items())


class Recipe(values.Options):
    """Every training option. The built-in recipes override many of these defaults; `--dry-run` shows the result."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), protected_namespaces=())

    dataset_path: FullPath | None = _option(DATA, None, "The images; the same as DATA in `treadle train DATA`.", "PATH")
    dataset: Annotated[str, one_of(*DATASETS, cifar_10="cifar10", cifar_100="cifar100")] | None = _option(
        DATA, None, f"A standard dataset: {join_or(DATASETS)}. All but imagenet are downloaded if missing.", "NAME"
    )
    weights: values.Weights | None = _option(
        COMMON, None, "Start from a Hugging Face model (OWNER/NAME), a local copy, an earlier run, or none.", "FROM"
    )
    time_limit: values.Duration | None = _option(COMMON, None, "Plan to finish in this time: 90s, 10m, 2h.", "TIME")
    model_name: values.ModelName | None = _option(
        COMMON, None, "Train a built-in network such as resnet18, a .keras or .onnx file, or module:function.", "NAME"
    )
    freeze_backbone: bool = _option(MODEL, False, "Train only the last layer, which is faster.")
    num_epochs: Count = _option(COMMON, 1, "The number of epochs to train for.")
    micro_batch_size: Count = _option(COMMON, 128, "The batch size of one replica, before gradient accumulation.")
    learning_rate: NonNegative | None = _option(COMMON, None, "The peak learning rate.", "X")
    image_size: Annotated[Count, Field(le=4096)] | None = _option(
        COMMON, None, "Resize images to N x N. Default: the pretrained model's size, or 224 unless they are tiny."
    )
    run_dir: FullPath | None = _option(COMMON, None, "The folder for the results. Default: a new one in runs/.", "DIR")

    task: Annotated[TaskName, one_of(*TASKS, multilabel="multi-label")] | None = _option(
        COMMON, None, f"{join_or(TASKS)}. Default: inferred, if the labels leave no doubt.", "NAME"
    )
    label_column: values.Columns | None = _option(
        COMMON, None, "The list's column of labels, or several 0/1 or numeric columns.", "A[,B]"
    )
    path_column: values.Text | None = _option(DATA, None, "The list's column of image paths or ids.", "NAME")
    image_dir: FullPath | None = _option(DATA, None, "The folder of a list's images. Default: the list's.", "DIR")
    group_column: values.Text | None = _option(
        DATA,
        None,
        "Keep the images of one patient, plant or video together. Default: group or patient; or none.",
        "NAME",
    )
    group_pattern: values.Pattern | None = _option(
        DATA, None, r"Group by what a regular expression captures in each file's name, as in '^(\w+?)_'.", "REGEX"
    )
    skip_unreadable: bool = _option(COMMON, False, "Check every image first, and skip any that cannot be read.")
    corrections: FullPath | None = _option(
        DATA, None, "Relabel and drop images as this CSV from `treadle audit` says. No file is changed.", "FILE"
    )
    synthetic_data: Annotated[str, one_of("host", "device", ipu="device", on="host")] | None = _option(
        DATA, None, "Measure speed on one repeated image, fed from the host or kept on the device (or ipu).", "WHERE"
    )
    validation: bool = _option(DATA, True, "Validate after each logged epoch, and at the end of the run.")
    validation_split: Annotated[BelowOne, Field(gt=0)] | None = _option(
        DATA,
        None,
        f"The fraction of images to hold out if there is no validation set. Default: {HELD_OUT_SHARE}.",
        "X",
    )
    folds: Annotated[Count, Field(ge=2, le=20)] | None = _option(
        DATA, None, "Score the linear probe by N-fold cross-validation. Default: 5, for up to 2,000 images."
    )
    max_images: Count | None = _option(DATA, None, "Train on a class-balanced sample of N, and validate on fewer.")
    class_weights: values.ClassWeights = _option(
        DATA, "none", "For unequal classes: auto, balanced, none, or loss weights such as 'hat=3,cap=2'.", "HOW"
    )
    metric: Annotated[str, one_of(*_METRICS)] | None = _option(
        DATA, None, f"The score that picks the best model: {join_or(_METRICS)}.", "NAME"
    )
    shuffle: bool = _option(DATA, True, "Shuffle the training images for each pass over them.")
    deterministic: bool = _option(GRAPHCORE, False, "Turn shuffling off. Runs are repeatable without this flag.")
    interpolation: Annotated[str, one_of("bilinear", "bicubic", "nearest", "lanczos")] | None = _option(
        DATA, None, "Resize by bilinear, bicubic, nearest or lanczos. Default: the model's, or bilinear.", "NAME"
    )
    centre_crop: PositiveFraction | None = _option(
        DATA, None, "The fraction of the short side that is kept for validation. Default: the model's, or 1.", "X"
    )
    resize_mode: Annotated[str, one_of("crop", "squash", "pad")] | None = _option(
        DATA, None, "Fit images to the input's shape by crop, squash or pad. Default: the model's, or crop.", "NAME"
    )
    aspect_ratio: Annotated[Ratio, Field(ge=1 / 16, le=16)] | None = _option(
        DATA, None, "The input's width divided by its height, as a number or a/b. Its area stays the same.", "X"
    )
    pixel_mean: Annotated[tuple[values.Number, ...], AsList] = _option(
        DATA, (), "The mean to subtract from pixels scaled to 0..1. Default: the model's, or ImageNet's.", "X"
    )
    pixel_std: Annotated[tuple[values.Positive, ...], AsList] = _option(DATA, (), "The std to divide by.", "X")
    standardise_images: bool = _option(DATA, False, "Normalise each image by its own mean and standard deviation.")
    cache_mib: NonNegativeInt = _option(
        DATA, 1024, "MiB of memory for decoded images, for each of training and validation."
    )
    feature_cache_mib: NonNegativeInt = _option(
        DATA, 2048, "MiB of disk for cached backbone features. 0 turns the cache off."
    )
    token_cache_mib: NonNegativeInt = _option(
        DATA, 2048, "MiB for the output of a transformer's frozen blocks. Above 2,048 it is kept on disk."
    )
    int16_features: bool | None = _option(
        DATA, None, "Let frozen layers multiply in int16 where float32 is slower. Default: if --precision is auto."
    )
    pipeline_num_parallel: Annotated[Count, Field(le=1024)] | None = _option(
        DATA, None, "The number of threads that decode images. Default: one for each core."
    )

    flip: bool = _option(AUGMENT, False, "Mirror half of the training images.")
    vertical_flip: bool = _option(AUGMENT, False, "Turn half of the training images upside down.")
    rotate: Annotated[NonNegative, Field(le=180)] = _option(AUGMENT, 0.0, "Rotate by up to X degrees, either way.", "X")
    colour_jitter: BelowOne = _option(AUGMENT, 0.0, "Vary brightness, contrast and saturation by X. Try 0.3.", "X")
    shift: NonNegativeInt = _option(AUGMENT, 0, "Shift training images by up to N pixels.")
    crop_area: PositiveFraction = _option(
        AUGMENT, 1.0, "Train on random crops of at least this fraction of the area.", "X"
    )
    crop_cover: BelowOne = _option(AUGMENT, 0.0, "The least fraction of the bounding box, or image, in a crop.", "X")
    mixup: NonNegative = _option(AUGMENT, 0.0, "Blend pairs of images, with a weight from Beta(X, X). Try 0.2.", "X")
    cutmix: NonNegative = _option(AUGMENT, 0.0, "Paste in a box of another image, of area Beta(X, X). Try 1.", "X")
    augment_on_device: bool = _option(AUGMENT, False, "Shift, flip and mix on the GPU, with the same result.")
    label_smoothing: BelowOne | None = _option(AUGMENT, None, "The label mass to spread over all classes.", "X")

    linear_probe: bool = _option(MODEL, False, "Fit the head on frozen features first; keep fine-tuning if better.")
    tune_depth: Annotated[Ratio, Field(le=1)] = _option(
        MODEL, 1.0, "The fraction of the backbone to fine-tune, counted from its last layer, as a number or a/b.", "X"
    )
    model_args: values.Arguments = _option(MODEL, {}, "Keyword arguments for --model-name module:function.", "YAML")
    norm_layer: values.NormLayer | None = _option(MODEL, None, f"A built-in network's norm layer: {_NORMS}.", "YAML")
    weight_averaging: BelowOne = _option(MODEL, 0.0, "Use an EMA of the weights, with decay X. Try 0.999.", "X")
    teacher: FullPath | None = _option(MODEL, None, "Distil this run, or its model file, into a small network.", "RUN")
    unlabelled: FullPath | None = _option(MODEL, None, "More images, which --teacher labels for the student.", "DIR")
    teacher_weight: Annotated[NonNegative, Field(le=1)] = _option(
        MODEL, 0.7, "The weight of the teacher's outputs in the loss. The labels have the rest.", "X"
    )
    teacher_temperature: Annotated[values.Number, Field(ge=0.1, le=100)] = _option(
        MODEL, 2.0, "Divide the teacher's and the student's logits by X before comparing them.", "X"
    )
    teacher_feature_weight: NonNegative = _option(MODEL, 6.0, "The weight of the teacher's features in the loss.", "X")
    teacher_reuse: Count = _option(MODEL, 3, "Train N times on each augmented view that the teacher has scored.")

    num_replicas: Count = _option(BATCH, 1, "The number of data-parallel replicas. One process can run several.")
    gradient_accumulation_count: Count | None = _option(BATCH, None, "Micro-batches per replica in each update.")
    global_batch_size: Count | None = _option(BATCH, None, "Images per update. Sets the nearest accumulation count.")
    dbn_replica_group_size: Count = _option(BATCH, 1, "The number of replicas that share batch-norm statistics.")
    validation_micro_batch_size: Count | None = _option(BATCH, None, "The batch size for validation, if different.")
    weight_updates_per_epoch: Annotated[values.Integer, Field(ge=-1, le=10**9), AfterValidator(_not_zero)] = _option(
        BATCH, -1, "The number of updates in an epoch. -1 means one pass over the data."
    )
    precision: Annotated[str, one_of("auto", *PRECISIONS)] = _option(
        BATCH, "auto", f"The compute and weight types: {join_or(PRECISIONS)}. auto picks bf16.32 where it is fast.", "P"
    )
    loss_scaling: NonNegative | None = _option(
        BATCH, None, "A static loss scale; 0 is off. Default: dynamic in fp16.", "X"
    )
    auto_loss_scaling: bool = _option(BATCH, False, "Use a dynamic loss scale, in any precision.")
    stochastic_rounding: Annotated[str, one_of("ON", "OFF", "REPLICA_IDENTICAL_ONLY", true="on", false="off")] = (
        _option(BATCH, "ON", "Round float16 weights at random: ON, OFF or REPLICA_IDENTICAL_ONLY (same as ON).", "MODE")
    )
    fp_exceptions: bool = _option(BATCH, False, "Stop and name the layer where a NaN or infinity first appears. Slow.")
    compile: Annotated[str, one_of(*COMPILE_MODES, true="on", false="off")] = _option(
        BATCH, "auto", "Compile the training step: on, off, or auto for runs long enough to gain by it.", "MODE"
    )

    processes: Annotated[Count, Field(le=1024)] | None = _option(
        LAYOUT, None, "The number of processes on this host. Default: one for each GPU that the batch plan can use."
    )
    pipeline_splits: Annotated[tuple[values.Text, ...], AsList] = _option(
        LAYOUT, (), "The layers that start a pipeline stage. `treadle summary` lists them.", "LAYER"
    )
    pipeline_stages: Count | None = _option(LAYOUT, None, "Split the model automatically into N pipeline stages.")
    device_mapping: Annotated[tuple[values.Integer, ...], AsList] = _option(
        LAYOUT, (), "The device number of each pipeline stage. Default: one device for each stage."
    )
    pipeline_schedule: Annotated[str, one_of(*SCHEDULES)] = _option(
        LAYOUT, "grouped", "The pipeline schedule: grouped (GPipe), interleaved (1F1B) or sequential.", "NAME"
    )
    recomputation: bool = _option(LAYOUT, False, "Save memory by recomputing each stage in the backward pass.")
    shard: Annotated[str, one_of(*SHARD_MODES)] = _option(
        LAYOUT, "none", "What the processes split among them, to save memory: none, optimizer or weights.", "WHAT"
    )
    overlap_copies: bool = _option(LAYOUT, False, "Copy images to the GPU through pinned memory, during the step.")
    cuda_graphs: bool = _option(LAYOUT, False, "Replay the compiled step as CUDA graphs.")

    optimizer: Annotated[str, one_of(*OPTIMIZERS)] = _option(OPTIMIZER, "sgd", f"One of {join_or(OPTIMIZERS)}.", "NAME")
    optimizer_params: values.OptimizerParams = _option(OPTIMIZER, values.OptimizerParams(), _keys(OPTIMIZERS), "YAML")
    weight_decay: NonNegative = _option(OPTIMIZER, 0.0, "Decoupled weight decay, multiplied by the learning rate.", "X")
    l2_regularization: NonNegative = _option(OPTIMIZER, 0.0, "Add X times each weight to its gradient.", "X")
    head_lr_factor: NonNegative = _option(OPTIMIZER, 1.0, "Multiply the last layer's learning rate by X.", "X")
    lr_schedule: Annotated[str, one_of(*LR_SCHEDULES, constant="const")] = _option(
        OPTIMIZER, "cosine", f"The learning-rate schedule: {join_or(LR_SCHEDULES)}.", "NAME"
    )
    lr_schedule_params: values.ScheduleParams = _option(OPTIMIZER, values.ScheduleParams(), _keys(LR_SCHEDULES), "YAML")
    lr_warmup_params: values.WarmupParams | None = _option(
        OPTIMIZER, None, "{warmup_mode: shift or mask, warmup_epochs: X}. X defaults to a fifth of the run.", "YAML"
    )
    lr_staircase: bool = _option(OPTIMIZER, False, "Change the learning rate only between epochs.")

    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = _option(
        RUN, 0, "Seeds the weights, shuffling, augmentation and split."
    )
    training: bool = _option(RUN, True, "Set this to false to validate without training.")
    patience: Count | None = _option(RUN, None, "Stop early after N validations in a row with no improvement.")
    compile_only: bool = _option(RUN, False, "Compile the training step into the compiler's cache, and stop.")
    logs_per_epoch: Ratio = _option(RUN, 1.0, "Logs per epoch, as a number or a/b. 0 logs only at the end.", "X")
    ckpts_per_epoch: Ratio = _option(RUN, 1.0, "Checkpoints per epoch, or a/b. 0 saves only if interrupted.", "X")
    first_ckpt_epoch: NonNegative = _option(
        RUN, 0.0, "The epoch of the first checkpoint. 0 means after one interval.", "X"
    )
    keep_checkpoints: NonNegativeInt = _option(RUN, 3, "Keep the N newest checkpoints, and the best one. 0 keeps all.")
    checkpoint_output_dir: FullPath | None = _option(RUN, None, "Keep checkpoints here; the run links to them.", "DIR")
    checkpoint_input_dir: FullPath | None = _option(
        GRAPHCORE, None, "After training, validate each checkpoint and Keras 2 .h5 file in this folder.", "DIR"
    )
    clean_dir: bool = _option(RUN, False, "Delete this run's checkpoints when it has finished.")
    target_accuracy: PositiveFraction | None = _option(
        RUN, None, "Report when validation accuracy first reaches X (0 to 1).", "X"
    )
    sweep: bool = _option(GRAPHCORE, False, "Also report sweep_score, which rewards reaching --target-accuracy early.")
    mlperf_logging: bool = _option(GRAPHCORE, False, "Compile before the clock starts, and write mlperf.log.")
    tensorboard: bool = _option(RUN, False, "Write TensorBoard logs to the run's tensorboard folder.")
    wandb: bool = _option(RUN, False, "Log to Weights & Biases.")
    wandb_run_name: values.Text | None = _option(RUN, None, "The run's name in Weights & Biases.", "NAME")
    wandb_tags: Annotated[tuple[values.Text, ...], AsList] = _option(RUN, (), "Tags for Weights & Biases.", "TAG")

    accelerator_side_preprocess: bool | None = _hint()
    accelerator_side_reduction: bool | None = _hint()
    available_memory_proportion: Annotated[tuple[NonNegative, ...], AsList] = _hint(())
    ckpt_all_instances: bool | None = _hint()
    conv_dithering: bool | None = _hint()
    eight_bit_transfer: bool | None = _hint()
    fused_preprocessing: bool | None = _hint()
    gather_conv_output: bool | None = _hint()
    half_partials: bool | None = _hint()
    internal_exchange_optimization_target: Annotated[str, one_of("cycles", "memory", "balanced")] | None = _hint()
    max_cross_replica_buffer_size: NonNegativeInt | None = _hint()
    max_reduce_many_buffer_size: NonNegativeInt | None = _hint()
    min_remote_tensor_size: NonNegativeInt | None = _hint()
    nanoo: bool | None = _hint()
    on_demand: bool | None = _hint()
    optimizer_state_offloading: bool | None = _hint()
    pipeline_validation_model: bool | None = _hint()
    prefetch_depth: Count | None = _hint()
    scheduling_algorithm: values.Text | None = _hint()
    stable_norm: bool | None = _hint()
    validation_num_replicas: Count | None = _hint()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate options that are keyed by flag name. A bad one raises `InputError`."""
        for key in options:
            if key not in OPTIONS:
                raise InputError(f"there is no option {reprlib.repr(key)}{nearest_option(key, [*OPTIONS, *ALIASES])}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"][:2]))
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise InputError(f"{name}={reprlib.repr(first['input'])} is not valid; {reason}") from None

    @property
    def has_probe(self) -> bool:
        return self.linear_probe and self.training and self.synthetic_data is None

    @property
    def reading(self) -> Reading:
        if self.group_pattern and (self.group_column or NO_COLUMN).lower() != NO_COLUMN:
            raise InputError("group-column and group-pattern set the same thing; give one")
        columns = values.split_columns(self.label_column), self.path_column, self.group_column
        return Reading(self.task, *columns, self.group_pattern, self.image_dir)

    @property
    def pretrained_weights(self) -> str | None:
        return None if self.weights == values.NO_WEIGHTS else self.weights

    @property
    def local_start_model(self) -> Path | None:
        """The run directory or local model file that this run starts from, if any."""
        file = self.model_name if (self.model_name or "").lower().endswith(values.MODEL_FILES) else None
        source = file or self.pretrained_weights
        return Path(source) if source and not values.on_hub(source) else None

    @property
    def augments(self) -> bool:
        names = set(in_group(AUGMENT)) - {"label-smoothing", "augment-on-device", "crop-cover"}
        return any(getattr(self, name.replace("-", "_")) != OPTIONS[name].default for name in names)

    @property
    def sets_normalisation(self) -> bool:
        return bool(self.pixel_mean or self.pixel_std or self.standardise_images)

    @property
    def hints(self) -> list[str]:
        return [name for name in in_group(HINTS) if getattr(self, name.replace("-", "_")) not in (None, ())]

    def to_options(self, *, places: bool = False) -> dict[str, Any]:
        """Return the options that repeat this run. `places` adds the output folders and the process count."""
        options = self.model_dump(mode="json", by_alias=True)
        for name, value in vars(self).items():
            if hasattr(value, "stated"):
                options[name.replace("_", "-")] = value.stated()
        local = (name for name in ("run-dir", "processes", "checkpoint-output-dir") if not (places and options[name]))
        left_out = {*local, *in_group(HINTS)}.difference(self.hints)
        return {name: value for name, value in options.items() if name not in left_out}

    def to_yaml(self, *, places: bool = False) -> str:
        options = {"format-version": FORMAT_VERSION} | self.to_options(places=places)
        return yaml.dump(options, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `yaml_text.Loader` would read back as numbers."""

    yaml_implicit_resolvers = yaml_text.Loader.yaml_implicit_resolvers


OPTIONS = {str(field.alias): field for field in Recipe.model_fields.values()}


def help_metadata(name: str) -> Any:
    """Return a dict with the option's "group" and "metavar"."""
    return OPTIONS[name].json_schema_extra


def in_group(group: str) -> list[str]:
    return [name for name in OPTIONS if help_metadata(name)["group"] == group]


def spellings(name: str) -> list[str]:
    return [f"--{word}" for word in (name, *(alias for alias in ALIASES if ALIASES[alias] == name))]
