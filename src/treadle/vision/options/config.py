"""Reads recipe files, and stacks options from several sources."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError, either, nearest
from treadle.vision.options.recipe import ALIASES, FORMAT_VERSION, HELD_OUT_SHARE, OPTIONS, Recipe
from treadle.vision.options.values import Loader

Options = dict[str, Any]

MAX_BYTES = 1 << 18
BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}
GRAPHCORE = "graphcore"
"""The built-in recipe that holds Graphcore's defaults."""
PLANNED = ("image-size", "resize-mode", "max-images", "tune-depth", "num-epochs", "weight-updates-per-epoch")
"""What `--time-limit` chooses, unless it is given."""
_GRAPHCORE_FILE = Path("configs.yml")

# Two ways to say one thing. Giving either sets aside what a weaker source said the other way.
_RIVALS = {"gradient-accumulation-count": "global-batch-size", "pipeline-splits": "pipeline-stages"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}
# What is set aside when an option changes, since it was meant for the old choice.
_DEPENDENT = {"optimizer": ("optimizer-params",), "model-name": ("model-args",), "time-limit": PLANNED}
_ADDED_IN_FORMAT_2 = (
    *("time-limit", "folds", "max-images", "resize-mode", "aspect-ratio", "feature-cache-mib", "vertical-flip"),
    *("rotate", "colour-jitter", "linear-probe", "tune-depth", "patience"),
)
# Options that Graphcore's files cannot mean, and that would make their abbreviations ambiguous.
_NEWER = (
    "model-args",
    "weights",
    "weight-averaging",
    "pipeline-stages",
    "validation-split",
    "learning-rate",
    "compile",
    *_ADDED_IN_FORMAT_2,
)


def gather(name: str | None, collection: str | None, flags: Mapping[str, Any]) -> tuple[Options, str | None]:
    """Return the flags over `--config`, and the built-in recipe under them, unless the data is to choose it."""
    if collection is None and name and name not in BUILT_IN and not Path(name).exists() and _GRAPHCORE_FILE.is_file():
        collection = str(_GRAPHCORE_FILE)
    if collection is not None:
        base, options = GRAPHCORE, _read_named(Path(collection).expanduser(), name)
    elif name in BUILT_IN:
        base, options = name, {key: value for key, value in read(name).items() if key == "dataset"}
    else:
        base, options = None, read(name) if name else {}
    options = stack(options, flags)
    if base == GRAPHCORE and not options.get("dataset-path"):
        options = {"dataset": "cifar10"} | options
    return options, base


def read(name_or_file: str | Path) -> Options:
    """Return the checked options of a built-in recipe or a YAML file, keyed by flag name."""
    path = BUILT_IN.get(str(name_or_file)) or Path(name_or_file)
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is neither a file nor a built-in recipe ({either(BUILT_IN)})")
    content = _parse(path)
    if all(isinstance(value, dict) and _flag_name(key) not in OPTIONS for key, value in content.items()) and any(
        _flag_name(key) in OPTIONS for value in content.values() for key in value
    ):
        raise InputError(f"{path} holds named recipes; use --config-path {path} --config {next(iter(content))}")
    return _checked(content, str(path), any_prefix=False)


def version(path: Path) -> int:
    return _parse(path).get("format-version", 1)


def stack(*sources: Mapping[str, Any]) -> Options:
    """Merge options. Later sources win, and a mapping is replaced whole."""
    merged: Options = {}
    for source in sources:
        for key, rival in _RIVALS.items():
            if source.get(key):
                merged.pop(rival, None)
        for key, dependents in _DEPENDENT.items():
            if key in source and key in merged and _value(source, key) != _value(merged, key):
                merged = {name: value for name, value in merged.items() if name not in dependents}
        if source.get("lr-schedule-params") is not None:
            params = _value(source, "lr-schedule-params")
            if params.initial_learning_rate is not None or params.values:
                merged.pop("learning-rate", None)
        if source.get("learning-rate") is not None and merged.get("lr-schedule-params"):
            stated = _value(merged, "lr-schedule-params").stated()
            merged["lr-schedule-params"] = {k: v for k, v in stated.items() if k != "initial_learning_rate"}
        merged |= source
    return merged


def _value(options: Mapping[str, Any], key: str) -> Any:
    return getattr(Recipe.from_options({key: options[key]}), key.replace("-", "_"))


def _read_named(path: Path, name: str | None) -> Options:
    """Read one recipe of a file like Graphcore's configs.yml."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    recipes = {str(key): value for key, value in _parse(path).items() if isinstance(value, dict)}
    if name is None or name not in recipes:
        if not recipes or any(_flag_name(key) in OPTIONS for key in recipes):
            raise InputError(f"{path} does not hold named recipes; use --config {path}")
        choices = nearest(name or "", recipes) or f"; use {either(list(recipes)[:12])}"
        raise InputError(
            f"{path} has no recipe {name!r}{choices}" if name else f"--config-path needs --config{choices}"
        )
    return _checked(recipes[name], f"{path}, {name}", any_prefix=True)


def _parse(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 10} KiB that a recipe may have")
    try:
        documents = [document for document in yaml.load_all(data, Loader) if document not in (None, {})]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {_describe(error)}") from None
    if not documents:
        raise InputError(f"{path} has no options in it")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one set of `option: value` lines")
    return documents[0]


def _checked(content: Mapping[Any, Any], where: str, *, any_prefix: bool) -> Options:
    options = {_flag_name(key, any_prefix=any_prefix): value for key, value in content.items()}
    if (version := options.pop("format-version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{where} has format version {version}, and this treadle reads {FORMAT_VERSION}; upgrade it")
    # An empty value puts an option back to its default, as in a recipe that inherits it.
    defaults = Recipe().to_options()
    # A whole recipe of format 1, as a run wrote it, leaves nothing to the built-in recipes.
    if version == 1 and options.keys() >= defaults.keys() - _ADDED_IN_FORMAT_2:
        options = dict.fromkeys(_ADDED_IN_FORMAT_2) | options
        if options["validation-split"] == HELD_OUT_SHARE:  # It was written whether or not it was asked for.
            options["validation-split"] = None
    options = {key: defaults.get(key) if value is None else value for key, value in options.items()}
    try:
        Recipe.from_options(options)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return options


def _flag_name(key: object, *, any_prefix: bool = False) -> str:
    """Keys may be cut short like flags: anywhere in Graphcore's files, and elsewhere after a whole word."""
    name = "-".join(str(key).lower().replace("_", " ").split()).lstrip("-")
    if name in OPTIONS or name in ALIASES:
        return ALIASES.get(name, name)
    matches = [full for full in OPTIONS if full.startswith(name if any_prefix else f"{name}-")]
    matches = [full for full in matches if not (any_prefix and full in _NEWER)] or matches
    return matches[0] if len(matches) == 1 else name


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = f"line {error.problem_mark.line + 1}: {error.problem}"
        pasted = "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or "")
        return problem + ("; replace its no-break spaces with plain ones" if pasted else "")
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position} is not text; save the file as UTF-8"
    return str(error)
