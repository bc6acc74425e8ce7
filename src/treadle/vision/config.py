"""Reads recipe files, and stacks options from several sources."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from treadle.errors import InputError, either
from treadle.vision.recipe import ALIASES, Recipe

Options = dict[str, Any]

MAX_BYTES = 1 << 18
BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}

# Two ways to say one thing. Giving either sets aside what a weaker source said the other way.
_RIVALS = {"gradient-accumulation-count": "global-batch-size", "global-batch-size": "gradient-accumulation-count"}
_RIVALS |= {"pipeline-splits": "pipeline-stages", "pipeline-stages": "pipeline-splits"}


def read(name_or_file: str | Path) -> Options:
    """Return the checked options of a built-in recipe or a YAML file, keyed by flag name."""
    path = BUILT_IN.get(str(name_or_file)) or Path(name_or_file)
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is neither a file nor a built-in recipe ({either(BUILT_IN)})")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 10} KiB that a recipe may have")
    try:
        documents = [document for document in yaml.safe_load_all(data) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {_describe(error)}") from None
    if not documents:
        raise InputError(f"{path} has no options in it")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one set of `option: value` lines")
    options = {_flag_name(key): value for key, value in documents[0].items()}
    try:
        Recipe.from_options(options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return options


def stack(*sources: Mapping[str, Any]) -> Options:
    """Merge options. Later sources win, and a mapping is replaced whole."""
    merged: Options = {}
    for source in sources:
        for key, rival in _RIVALS.items():
            if source.get(key) is not None:
                merged.pop(rival, None)
        if "initial_learning_rate" in str(source.get("lr-schedule-params", "")).lower().replace("-", "_"):
            merged.pop("learning-rate", None)
        merged |= source
    return merged


def _flag_name(key: object) -> str:
    name = "-".join(str(key).lower().replace("_", " ").split()).lstrip("-")
    return ALIASES.get(name, name)


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = f"line {error.problem_mark.line + 1}: {error.problem}"
        pasted = "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or "")
        return problem + ("; replace its no-break spaces with plain ones" if pasted else "")
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position} is not text; save the file as UTF-8"
    return str(error)
