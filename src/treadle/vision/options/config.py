"""Reads YAML recipe files, and merges options from flags, files and built-in recipes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError, did_you_mean, join_or
from treadle.vision.options.recipe import ALIASES, FORMAT_VERSION, HELD_OUT_SHARE, OPTIONS, Recipe
from treadle.vision.options.yaml_text import Loader

log = logging.getLogger("treadle")

Options = dict[str, Any]

MAX_BYTES = 1 << 18
BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}
GRAPHCORE = "graphcore"
"""The built-in recipe that holds Graphcore's defaults."""
PLANNED = ("image-size", "resize-mode", "max-images", "tune-depth", "num-epochs", "weight-updates-per-epoch")
"""The options that `--time-limit` chooses, apart from any that the user gives."""
_GRAPHCORE_FILE = Path("configs.yml")
# Of its three optimizers, Graphcore's application gives `weight-decay` to sgd only.
_INSTEAD_OF_WEIGHT_DECAY = {"rmsprop": "l2-regularization", "lars": "weight_decay in optimizer-params"}

# Pairs of options that set the same thing. Giving one discards the other from lower-priority sources.
_ALTERNATIVES = {"gradient-accumulation-count": "global-batch-size", "pipeline-splits": "pipeline-stages"}
_ALTERNATIVES |= {"group-column": "group-pattern"}
_ALTERNATIVES |= {second: first for first, second in _ALTERNATIVES.items()}
# Overriding a key here discards the listed options from lower-priority sources, as they suited its old value.
_DEPENDENT = {"optimizer": ("optimizer-params",), "model-name": ("model-args",), "time-limit": PLANNED}
_ADDED_IN_FORMAT_2 = (
    *("teacher", "unlabelled", "teacher-weight", "teacher-temperature", "teacher-feature-weight", "teacher-reuse"),
    *("time-limit", "folds", "max-images", "resize-mode", "aspect-ratio", "feature-cache-mib", "vertical-flip"),
    *("rotate", "colour-jitter", "linear-probe", "tune-depth", "patience"),
    *("task", "label-column", "path-column", "image-dir", "group-column", "group-pattern"),
    *("class-weights", "metric", "int16-features", "token-cache-mib", "corrections", "shard"),
)
# Options that Graphcore's application lacks. An abbreviated key in a Graphcore file matches them only as a last resort.
_TREADLE_ONLY = {"model-args", "weights", "weight-averaging", "pipeline-stages", "validation-split"}
_TREADLE_ONLY |= {"learning-rate", "compile", *_ADDED_IN_FORMAT_2}


def gather(name: str | None, config_path: str | None, flags: Mapping[str, Any]) -> tuple[Options, str | None]:
    """Return the flags merged over `--config`, and the built-in recipe's name (None if the data is to decide)."""
    if config_path is None and name and name not in BUILT_IN and not Path(name).exists() and _GRAPHCORE_FILE.is_file():
        config_path = str(_GRAPHCORE_FILE)
    if config_path is not None:
        base, options = GRAPHCORE, _read_named(Path(config_path).expanduser(), name)
    elif name in BUILT_IN:
        base, options = name, {key: value for key, value in read(name).items() if key == "dataset"}
    else:
        base, options = None, read(name) if name else {}
    options = merge(options, flags)
    if config_path is not None:
        options = _without_unused_weight_decay(options)
    if base == GRAPHCORE and not options.get("dataset-path"):
        options = {"dataset": "cifar10"} | options
    return options, base


def _without_unused_weight_decay(options: Options) -> Options:
    """Drop `weight-decay` where Graphcore's application ignores it. A resumed run then keeps the value that it has."""
    if not options.keys() >= {"optimizer", "weight-decay"}:
        return options
    optimizer, decay = _parsed_value(options, "optimizer"), _parsed_value(options, "weight-decay")
    if not decay or optimizer not in _INSTEAD_OF_WEIGHT_DECAY:
        return options
    advice = _INSTEAD_OF_WEIGHT_DECAY[optimizer]
    log.warning("weight-decay has no effect on %s in a recipe of Graphcore's application; use %s", optimizer, advice)
    return {key: value for key, value in options.items() if key != "weight-decay"}


def read(name_or_file: str | Path) -> Options:
    """Return the checked options of a built-in recipe or a YAML file, keyed by flag name."""
    path = BUILT_IN.get(str(name_or_file)) or Path(name_or_file)
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is neither a file nor a built-in recipe ({join_or(BUILT_IN)})")
    content = _load_yaml(path)
    if all(isinstance(value, dict) and _flag_name(key) not in OPTIONS for key, value in content.items()) and any(
        _flag_name(key) in OPTIONS for value in content.values() for key in value
    ):
        raise InputError(f"{path} holds named recipes; use --config-path {path} --config {next(iter(content))}")
    return _validated(content, str(path), any_prefix=False)


def version(path: Path) -> int:
    return _load_yaml(path).get("format-version", 1)


def merge(*sources: Mapping[str, Any]) -> Options:
    """Merge options. Later sources win, and a mapping-valued option is replaced, not merged key by key."""
    merged: Options = {}
    for source in sources:
        for key, alternative in _ALTERNATIVES.items():
            if source.get(key):
                merged.pop(alternative, None)
        for key, dependents in _DEPENDENT.items():
            if key in source and key in merged and _parsed_value(source, key) != _parsed_value(merged, key):
                merged = {name: value for name, value in merged.items() if name not in dependents}
        if source.get("lr-schedule-params") is not None:
            params = _parsed_value(source, "lr-schedule-params")
            if params.initial_learning_rate is not None or params.values:
                merged.pop("learning-rate", None)
        if source.get("learning-rate") is not None and merged.get("lr-schedule-params"):
            schedule = _parsed_value(merged, "lr-schedule-params").stated()
            merged["lr-schedule-params"] = {k: v for k, v in schedule.items() if k != "initial_learning_rate"}
        merged |= source
    return merged


def _parsed_value(options: Mapping[str, Any], key: str) -> Any:
    return getattr(Recipe.from_options({key: options[key]}), key.replace("-", "_"))


def _read_named(path: Path, name: str | None) -> Options:
    """Read one recipe of a file like Graphcore's configs.yml."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    recipes = {str(key): value for key, value in _load_yaml(path).items() if isinstance(value, dict)}
    if name is None or name not in recipes:
        if not recipes or any(_flag_name(key) in OPTIONS for key in recipes):
            raise InputError(f"{path} does not hold named recipes; use --config {path}")
        choices = did_you_mean(name or "", recipes) or f"; use {join_or(list(recipes)[:12])}"
        problem = f"{path} has no recipe {name!r}" if name else "--config-path needs --config"
        raise InputError(problem + choices)
    return _validated(recipes[name], f"{path}, {name}", any_prefix=True)


def _load_yaml(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 10} KiB that a recipe may have")
    try:
        documents = [document for document in yaml.load_all(data, Loader) if document not in (None, {})]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {_describe_yaml_error(error)}") from None
    if not documents:
        raise InputError(f"{path} has no options in it")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one set of `option: value` lines")
    return documents[0]


def _validated(content: Mapping[Any, Any], where: str, *, any_prefix: bool) -> Options:
    options = {_flag_name(key, any_prefix=any_prefix): value for key, value in content.items()}
    if (version := options.pop("format-version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{where} has format version {version}, and this treadle reads {FORMAT_VERSION}; upgrade it")
    defaults = Recipe().to_options()
    # An older run's config.yaml lacks the newer options. Use their defaults, or the built-in recipe would set them.
    if options.keys() >= defaults.keys() - _ADDED_IN_FORMAT_2:
        options = dict.fromkeys(_ADDED_IN_FORMAT_2) | options
        if version == 1 and options["validation-split"] == HELD_OUT_SHARE:  # Format 1 wrote this default unasked.
            options["validation-split"] = None
    # An empty value resets an option to its default, which lets a recipe undo what it inherits.
    options = {key: defaults.get(key) if value is None else value for key, value in options.items()}
    try:
        Recipe.from_options(options)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return options


def _flag_name(key: object, *, any_prefix: bool = False) -> str:
    """Return a YAML key's flag name. The key may be the name's first words or, with `any_prefix`, any prefix of it."""
    name = "-".join(str(key).lower().replace("_", " ").split()).lstrip("-")
    if name in OPTIONS or name in ALIASES:
        return ALIASES.get(name, name)
    matches = [full for full in OPTIONS if full.startswith(name if any_prefix else f"{name}-")]
    matches = [full for full in matches if not (any_prefix and full in _TREADLE_ONLY)] or matches
    return matches[0] if len(matches) == 1 else name


def _describe_yaml_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = f"line {error.problem_mark.line + 1}: {error.problem}"
        pasted = "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or "")
        return problem + ("; replace its no-break spaces with plain ones" if pasted else "")
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position} is not text; save the file as UTF-8"
    return str(error)
