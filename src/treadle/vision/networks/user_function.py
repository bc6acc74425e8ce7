"""Imports and calls the function of `--model-name module:function`, and records which functions the user trusts."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import operator
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import InputError
from treadle.vision.data import cache
from treadle.vision.data.catalog import Shape
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.options.values import MODEL_FILES


def is_function_name(model_name: str) -> bool:
    return ":" in model_name and not model_name.lower().endswith(MODEL_FILES)


def module_of(name: str) -> ModuleType:
    module = name.rpartition(":")[0]
    with _as_input_error(name):
        if not module.endswith(".py"):
            return importlib.import_module(module)
        path = Path(module)
        if (spec := importlib.util.spec_from_file_location(path.stem, path)) is None or spec.loader is None:
            raise ImportError(module)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import its sibling files.
        loaded = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, loaded)
        spec.loader.exec_module(loaded)
        return loaded


def call(name: str, arguments: Mapping[str, Any], classes: int, shape: Shape) -> Any:
    """Call the function with `arguments`, plus the class count and input shape if it has parameters for them."""
    module = module_of(name)
    with _as_input_error(name):
        function = operator.attrgetter(name.rpartition(":")[2])(module)
        parameters = inspect.signature(function).parameters
        offered = {"num_classes": classes, "n_classes": classes, "classes": classes, "input_shape": shape}
        known = {key: value for key, value in offered.items() if key in parameters}
        if not known and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            known = {"num_classes": classes}  # For **kwargs, use the name that timm and torchvision use.
        return function(**known | dict(arguments))


def mark_trusted(card: ModelCard) -> None:
    """Record in the user's cache that they chose to run this function with these arguments."""
    with suppress(OSError):
        _trust_marker(card).parent.mkdir(parents=True, exist_ok=True)
        _trust_marker(card).touch()


def check_trusted(card: ModelCard, path: Path, *, trust: bool) -> None:
    """Refuse to run the code that a model file names, unless this user has run it before or passed `--trust-code`."""
    if not (trust or _trust_marker(card).exists()):
        raise InputError(
            f"loading {path} would run {card.model_name} with {card.model_args or 'no arguments'}, which you have not "
            "run here; if you trust it, add --trust-code, or to train it further, name it with --model-name"
        )


def _trust_marker(card: ModelCard) -> Path:
    text = json.dumps([card.model_name, card.model_args], sort_keys=True)
    return cache.folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        in_user_code = last.filename != __file__ and last.filename[0] != "<"
        location = f" ({last.filename}, line {last.lineno})" if in_user_code else ""
        raise InputError(f"{name} failed with {type(error).__name__}: {error}{location}") from error
