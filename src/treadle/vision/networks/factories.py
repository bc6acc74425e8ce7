"""`--model-name module:function`: finding the function and calling it."""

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
from treadle.vision.networks.card import Card
from treadle.vision.options.values import MODEL_FILES


def is_factory(model_name: str) -> bool:
    return ":" in model_name and not model_name.lower().endswith(MODEL_FILES)


def module_of(name: str) -> ModuleType:
    module = name.rpartition(":")[0]
    with _running(name):
        if not module.endswith(".py"):
            return importlib.import_module(module)
        path = Path(module)
        if (spec := importlib.util.spec_from_file_location(path.stem, path)) is None or spec.loader is None:
            raise ImportError(module)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # For the files that it imports.
        loaded = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, loaded)
        spec.loader.exec_module(loaded)
        return loaded


def call(name: str, arguments: Mapping[str, Any], classes: int, shape: Shape) -> Any:
    """The function is also given the number of classes and the input shape, if it has parameters for them."""
    module = module_of(name)
    with _running(name):
        function = operator.attrgetter(name.rpartition(":")[2])(module)
        parameters = inspect.signature(function).parameters
        offered = {"num_classes": classes, "n_classes": classes, "classes": classes, "input_shape": shape}
        known = {key: value for key, value in offered.items() if key in parameters}
        if not known and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            known = {"num_classes": classes}  # timm's and torchvision's convention.
        return function(**known | dict(arguments))


def vouch_for(card: Card) -> None:
    """Note that this user has chosen to run the card's function, with its arguments."""
    with suppress(OSError):
        _mark(card).parent.mkdir(parents=True, exist_ok=True)
        _mark(card).touch()


def check_trusted(card: Card, path: Path, *, trust: bool) -> None:
    """A model file may come from anyone, so the code that it names is not run on its word alone."""
    if not (trust or _mark(card).exists()):
        raise InputError(
            f"{path} needs {card.model_name} to be run, with {card.model_args or 'no arguments'}, and was not "
            "trained here; if you trust it, add --trust-code, or to train on, name it with --model-name"
        )


def _mark(card: Card) -> Path:
    text = json.dumps([card.model_name, card.model_args], sort_keys=True)
    return cache.folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _running(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = (
            "" if last.filename == __file__ or last.filename[0] == "<" else f" ({last.filename}, line {last.lineno})"
        )
        raise InputError(f"{name} failed with {type(error).__name__}: {error}{place}") from error
