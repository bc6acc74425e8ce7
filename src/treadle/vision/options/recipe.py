"""The recipe: every option of `treadle train`, checked once. Flags, YAML keys and docs come from this table."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from treadle.engine.plan import COMPILE_MODES, PRECISIONS, SCHEDULES
from treadle.errors import InputError, either, nearest
from treadle.vision.data.catalog import DATASETS
from treadle.vision.options import values
from treadle.vision.options.values import (
    Amount,
    Count,
    Frequency,
    Listed,
    Number,
    Part,
    Place,
    Positive,
    Share,
    Size,
    Text,
    Whole,
    one_of,
)

FORMAT_VERSION = 2
HELD_OUT_SHARE = 0.1
ALIASES = {"epochs": "num-epochs", "batch-size": "micro-batch-size", "lr": "learning-rate", "model": "model-name"}
ALIASES |= {"color-jitter": "colour-jitter"}
OPTIMIZERS = {
    "sgd": ("momentum",),
    "adamw": ("beta_1", "beta_2", "epsilon"),
    "lars": ("momentum", "weight_decay", "eeta", "epsilon"),
    "rmsprop": ("momentum", "base_decay_exponent", "epsilon"),
}
LR_SCHEDULES = {
    "cosine": ("initial_learning_rate", "epochs_to_total_decay"),
    "const": ("initial_learning_rate",),
    "polynomial": ("initial_learning_rate", "epochs_to_total_decay", "end_learning_rate_ratio", "power"),
    "stepped": ("boundaries", "values"),
}

COMMON, DATA, AUGMENT, MODEL, BATCH = "most used", "data", "augmentation", "model", "batch plan and numerics"
LAYOUT, OPTIMIZER, RUN = "layout, which does not change the result", "optimizer", "run, logs and checkpoints"
HINTS = "Graphcore's hardware hints, which have no effect"


def _option(group: str, default: Any, text: str, metavar: str = "N") -> Any:
    return Field(default, description=text, json_schema_extra={"group": group, "metavar": metavar})


def _hint(default: Any = None) -> Any:
    return _option(HINTS, default, "", "X")


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("use 1 or more, or -1 for one pass over the data")
    return value


def _keys(table: Mapping[str, tuple[str, ...]]) -> str:
    return "; ".join(f"{name}: {{{', '.join(keys)}}}" for name, keys in table.items())


class Recipe(values.Options):
    """The built-in recipes set most of these again; `--dry-run` shows the result."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), protected_namespaces=())

    dataset_path: Place | None = _option(
        COMMON, None, "Class folders, a CSV list, shards, or IDX or CIFAR files. Without it, the sample.", "PATH"
    )
    dataset: Annotated[str, one_of(*DATASETS, cifar_10="cifar10", cifar_100="cifar100")] | None = _option(
        COMMON, None, f"{either(DATASETS)}. All but the last are downloaded if need be.", "NAME"
    )
    weights: values.Weights | None = _option(
        COMMON, None, "OWNER/NAME on the Hugging Face Hub, a copy of it, a safetensors file, a run, or none.", "FROM"
    )
    time_limit: values.Duration | None = _option(
        COMMON, None, "Plan the run to end in this time, such as 90s, 10m or 2h.", "TIME"
    )
    model_name: values.ModelName | None = _option(
        COMMON, None, f"{', '.join(values.MODEL_NAMES)}, a .keras or .onnx file, or module:function.", "NAME"
    )
    freeze_backbone: bool = _option(COMMON, False, "Train the last layer only.")
    num_epochs: Count = _option(COMMON, 1, "Epochs to train.")
    micro_batch_size: Count = _option(COMMON, 128, "Images in one replica's micro-batch.")
    learning_rate: Amount | None = _option(
        COMMON, None, "The peak learning rate. Without it, initial_learning_rate times the global batch.", "X"
    )
    image_size: Annotated[Count, Field(le=4096)] | None = _option(
        COMMON, None, "The side of the model's input. Without it, the model's own, the images' own, or 224."
    )
    run_dir: Place | None = _option(COMMON, None, "Where results go. Without it, a new folder in runs/.", "DIR")

    skip_unreadable: bool = _option(DATA, False, "Check every image first; leave out and count those that fail.")
    synthetic_data: Annotated[str, one_of("host", "device", ipu="device", on="host")] | None = _option(
        DATA, None, "Train on one repeated image, fed from the host or kept on the device (or ipu).", "WHERE"
    )
    validation: bool = _option(DATA, True, "Validate at the end of each logged epoch, and of the run.")
    validation_split: Annotated[Share, Field(gt=0)] | None = _option(
        DATA, None, f"The share to hold out if the data has no validation set. Without it, {HELD_OUT_SHARE}.", "X"
    )
    folds: Annotated[Count, Field(ge=2, le=20)] | None = _option(
        DATA, None, "Cross-validate the linear probe, and hold nothing out. Without it, 5 for up to 2,000 images."
    )
    max_images: Count | None = _option(DATA, None, "Train on a balanced sample of this many, and validate on fewer.")
    shuffle: bool = _option(DATA, True, "Draw a new order for each pass over the data.")
    deterministic: bool = _option(DATA, False, "Turn shuffling off. A run is repeatable without this.")
    interpolation: Annotated[str, one_of("bilinear", "bicubic", "nearest", "lanczos")] | None = _option(
        DATA, None, "bilinear, bicubic, nearest or lanczos. Without it, the model's own, or bilinear.", "NAME"
    )
    centre_crop: Part | None = _option(
        DATA, None, "The share of the short side that validation sees. Without it, the model's own, or 1.", "X"
    )
    resize_mode: Annotated[str, one_of("crop", "squash", "pad")] | None = _option(
        DATA, None, "crop, squash or pad, to fit an image to the input. Without it, the model's own, or crop.", "NAME"
    )
    aspect_ratio: Annotated[values.Frequency, Field(ge=1 / 16, le=16)] | None = _option(
        DATA, None, "The input's width over its height, as a number or a/b. Its area stays the same.", "X"
    )
    pixel_mean: Annotated[tuple[Number, ...], Listed] = _option(
        DATA, (), "Subtracted from pixels of 0 to 1. Without it, the model's own, or ImageNet's.", "X"
    )
    pixel_std: Annotated[tuple[Positive, ...], Listed] = _option(DATA, (), "What they are then divided by.", "X")
    standardise_images: bool = _option(DATA, False, "Normalise each image by its own mean and deviation instead.")
    cache_mib: Size = _option(DATA, 1024, "Memory for decoded images, for each of the two sets.")
    feature_cache_mib: Size = _option(DATA, 2048, "Disk space for the features of all runs. 0 keeps none.")
    pipeline_num_parallel: Annotated[Count, Field(le=1024)] | None = _option(
        DATA, None, "Threads that decode images. Without it, one for each core."
    )

    flip: bool = _option(AUGMENT, False, "Mirror half of the training images.")
    vertical_flip: bool = _option(AUGMENT, False, "Turn half of the training images upside down.")
    rotate: Annotated[Amount, Field(le=180)] = _option(
        AUGMENT, 0.0, "Rotate training images by up to this many degrees, either way.", "X"
    )
    colour_jitter: Share = _option(
        AUGMENT, 0.0, "Change brightness, contrast and saturation by up to this share. Try 0.3.", "X"
    )
    shift: Size = _option(AUGMENT, 0, "Move training images by up to this many pixels.")
    crop_area: Part = _option(AUGMENT, 1.0, "Train on random crops that keep at least this share of the area.", "X")
    crop_cover: Share = _option(AUGMENT, 0.0, "The share of an annotated object, or the image, that a crop keeps.", "X")
    mixup: Amount = _option(AUGMENT, 0.0, "Blend pairs of images, by a share from Beta(X, X). Try 0.2.", "X")
    cutmix: Amount = _option(AUGMENT, 0.0, "Paste a box of another image, with an area from Beta(X, X). Try 1.", "X")
    augment_on_device: bool = _option(AUGMENT, False, "Shift, flip and mix on the GPU. The pixels are the same.")
    label_smoothing: Share | None = _option(AUGMENT, None, "The share of a target spread over all classes.", "X")

    linear_probe: bool = _option(
        MODEL, False, "First fit the head on the backbone's features; keep fine-tuning only if it wins."
    )
    tune_depth: Annotated[values.Frequency, Field(le=1)] = _option(
        MODEL, 1.0, "The share of the backbone that trains, from its last layer back, as a number or a/b.", "X"
    )
    model_args: values.Arguments = _option(MODEL, {}, "Keyword arguments for module:function.", "YAML")
    norm_layer: values.NormLayer | None = _option(
        MODEL,
        None,
        "{name: custom_batch_norm or batch_norm, momentum: X} or {name: group_norm, num_groups or channels_per_group}",
        "YAML",
    )
    weight_averaging: Share = _option(
        MODEL, 0.0, "Validate and save a moving average of the weights, with this decay. Try 0.999.", "X"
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
    precision: Annotated[str, one_of("auto", *PRECISIONS)] = _option(
        BATCH, "auto", f"compute.weights: {either(PRECISIONS)}. auto is bf16.32 where that is fast.", "P"
    )
    loss_scaling: Amount | None = _option(
        BATCH, None, "A static loss scale; 0 is off. Without it, dynamic in float16.", "X"
    )
    auto_loss_scaling: bool = _option(BATCH, False, "A dynamic loss scale, in any precision.")
    stochastic_rounding: Annotated[str, one_of("ON", "OFF", "REPLICA_IDENTICAL_ONLY", true="on", false="off")] = (
        _option(BATCH, "ON", "For 16-bit weights: ON, OFF or REPLICA_IDENTICAL_ONLY, which is the same as ON.", "MODE")
    )
    fp_exceptions: bool = _option(BATCH, False, "Stop at the layer where a NaN or an infinity begins. This is slow.")
    compile: Annotated[str, one_of(*COMPILE_MODES, true="on", false="off")] = _option(
        BATCH, "auto", "on, off, or auto to compile when the run is long enough to repay it.", "MODE"
    )

    processes: Annotated[Count, Field(le=1024)] | None = _option(
        LAYOUT, None, "Processes to start on this host. Without it, one for each GPU, as far as the plan fits."
    )
    pipeline_splits: Annotated[tuple[Text, ...], Listed] = _option(
        LAYOUT, (), "The layers that start a pipeline stage. `treadle summary` lists them.", "LAYER"
    )
    pipeline_stages: Count | None = _option(LAYOUT, None, "A number of stages, to split the model automatically.")
    device_mapping: Annotated[tuple[Whole, ...], Listed] = _option(
        LAYOUT, (), "A device number for each stage. Without it, each has its own."
    )
    pipeline_schedule: Annotated[str, one_of(*SCHEDULES)] = _option(
        LAYOUT, "grouped", "grouped (GPipe), interleaved (1F1B) or sequential.", "NAME"
    )
    recomputation: bool = _option(LAYOUT, False, "Keep only each stage's inputs, and run it again going backward.")
    overlap_copies: bool = _option(LAYOUT, False, "Copy images to the GPU through pinned memory, beside the step.")
    cuda_graphs: bool = _option(LAYOUT, False, "Replay the compiled step as CUDA graphs.")

    optimizer: Annotated[str, one_of(*OPTIMIZERS)] = _option(OPTIMIZER, "sgd", f"{either(OPTIMIZERS)}.", "NAME")
    optimizer_params: values.OptimizerParams = _option(OPTIMIZER, values.OptimizerParams(), _keys(OPTIMIZERS), "YAML")
    weight_decay: Amount = _option(OPTIMIZER, 0.0, "Shrink each weight by this times the learning rate.", "X")
    l2_regularization: Amount = _option(OPTIMIZER, 0.0, "Add this times each weight to its gradient.", "X")
    head_lr_factor: Amount = _option(
        OPTIMIZER, 1.0, "The last layer's learning rate, as a multiple of the rest's.", "X"
    )
    lr_schedule: Annotated[str, one_of(*LR_SCHEDULES, constant="const")] = _option(
        OPTIMIZER, "cosine", f"{either(LR_SCHEDULES)}.", "NAME"
    )
    lr_schedule_params: values.ScheduleParams = _option(OPTIMIZER, values.ScheduleParams(), _keys(LR_SCHEDULES), "YAML")
    lr_warmup_params: values.WarmupParams | None = _option(
        OPTIMIZER, None, "{warmup_mode: shift or mask, warmup_epochs: X or a fifth of the run}", "YAML"
    )
    lr_staircase: bool = _option(OPTIMIZER, False, "Change the learning rate only between epochs.")

    seed: Annotated[Size, Field(lt=2**32)] = _option(
        RUN, 0, "Decides the first weights, the order, the augmentation, and the split of new images."
    )
    training: bool = _option(RUN, True, "With false, the run only validates.")
    patience: Count | None = _option(RUN, None, "Stop after this many validations in a row without a gain.")
    compile_only: bool = _option(RUN, False, "Fill the compiler's cache, and stop.")
    logs_per_epoch: Frequency = _option(RUN, 1.0, "A number or a/b. 0 logs the end of the run only.", "X")
    ckpts_per_epoch: Frequency = _option(RUN, 1.0, "A number or a/b. 0 saves only when interrupted.", "X")
    first_ckpt_epoch: Amount = _option(RUN, 0.0, "The epoch of the first checkpoint. 0 is after one period.", "X")
    keep_checkpoints: Size = _option(RUN, 3, "The newest checkpoints to keep, besides the best. 0 keeps all.")
    checkpoint_output_dir: Place | None = _option(RUN, None, "Keep the checkpoints here, and link to it.", "DIR")
    checkpoint_input_dir: Place | None = _option(
        RUN, None, "After training, validate each checkpoint and Keras 2 .h5 file in this folder.", "DIR"
    )
    clean_dir: bool = _option(RUN, False, "Delete this run's checkpoints when it has finished.")
    target_accuracy: Part | None = _option(RUN, None, "Report when validation first reaches this fraction.", "X")
    sweep: bool = _option(RUN, False, "Also report a score that rewards reaching the target early.")
    mlperf_logging: bool = _option(RUN, False, "Compile before the clock starts, and write mlperf.log.")
    tensorboard: bool = _option(RUN, False, "Log to the run's tensorboard folder.")
    wandb: bool = _option(RUN, False, "Log to Weights & Biases.")
    wandb_run_name: Text | None = _option(RUN, None, "The run's name there.", "NAME")
    wandb_tags: Annotated[tuple[Text, ...], Listed] = _option(RUN, (), "Its tags.", "TAG")

    accelerator_side_preprocess: bool | None = _hint()
    accelerator_side_reduction: bool | None = _hint()
    available_memory_proportion: Annotated[tuple[Amount, ...], Listed] = _hint(())
    ckpt_all_instances: bool | None = _hint()
    conv_dithering: bool | None = _hint()
    eight_bit_transfer: bool | None = _hint()
    fused_preprocessing: bool | None = _hint()
    gather_conv_output: bool | None = _hint()
    half_partials: bool | None = _hint()
    internal_exchange_optimization_target: Annotated[str, one_of("cycles", "memory", "balanced")] | None = _hint()
    max_cross_replica_buffer_size: Size | None = _hint()
    max_reduce_many_buffer_size: Size | None = _hint()
    min_remote_tensor_size: Size | None = _hint()
    nanoo: bool | None = _hint()
    on_demand: bool | None = _hint()
    optimizer_state_offloading: bool | None = _hint()
    pipeline_validation_model: bool | None = _hint()
    prefetch_depth: Count | None = _hint()
    scheduling_algorithm: Text | None = _hint()
    stable_norm: bool | None = _hint()
    validation_num_replicas: Count | None = _hint()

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
            name = ".".join(map(str, first["loc"][:2]))
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise InputError(f"{name}={reprlib.repr(first['input'])} is not valid; {reason}") from None

    @property
    def pretrained_weights(self) -> str | None:
        return None if self.weights == values.NO_WEIGHTS else self.weights

    @property
    def earlier_model(self) -> Path | None:
        """The run or the file on disk that this run starts from."""
        file = self.model_name if (self.model_name or "").lower().endswith(values.MODEL_FILES) else None
        source = file or self.pretrained_weights
        return Path(source) if source and not values.on_hub(source) else None

    @property
    def augments(self) -> bool:
        names = set(in_group(AUGMENT)) - {"label-smoothing", "augment-on-device", "crop-cover"}
        return any(getattr(self, name.replace("-", "_")) != OPTIONS[name].default for name in names)

    @property
    def states_normalisation(self) -> bool:
        return bool(self.pixel_mean or self.pixel_std or self.standardise_images)

    @property
    def hints(self) -> list[str]:
        """The hardware hints that were given."""
        return [name for name in in_group(HINTS) if getattr(self, name.replace("-", "_")) not in (None, ())]

    def to_options(self, *, places: bool = False) -> dict[str, Any]:
        """Return the options that repeat this run, in any run directory and on any number of processes."""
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
    """Quotes the texts that `values.Loader` would take for numbers."""

    yaml_implicit_resolvers = values.Loader.yaml_implicit_resolvers


OPTIONS = {str(field.alias): field for field in Recipe.model_fields.values()}


def extra(name: str) -> Any:
    """Return an option's group and metavar."""
    return OPTIONS[name].json_schema_extra


def in_group(group: str) -> list[str]:
    return [name for name in OPTIONS if extra(name)["group"] == group]
