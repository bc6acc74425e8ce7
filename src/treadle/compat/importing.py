"""Answers the imports of a script."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from treadle.compat import names

_PROVIDERS = (
    *("addons", "control", "dataset", "dtypes", "ipu", "seeds", "tape", "tensors"),
    *("ops.arrays", "ops.image", "ops.maths", "ops.nn", "ops.random"),
    *("keras2.backend", "keras2.layers", "keras2.losses", "keras2.models", "keras2.modules"),
    *("keras2.optimizers", "keras2.saving", "keras2.shapes"),
)
_APPLICATION = {
    **dict.fromkeys(("model", "optimizers", "utilities"), None),
    **dict.fromkeys(("model.cifar_resnet_models", "model.resnet_models", "model.toy_model"), "treadle.vision.models"),
    "model.model_factory": "treadle.compat.model_factory",
    "custom_exceptions": "treadle.errors",
    "optimizers.l2_regularizer": "treadle.keras.optimizers",
    "utilities.metric_enqueuer": "treadle.keras.enqueuers",
    "test_util": "treadle.compat.popart_testing",
}
"""Graphcore's application modules, and what each re-exports."""


def install() -> None:
    """Provide the names in this process. There is no way back."""
    if names.ROOTS:
        return
    importlib.import_module("treadle.keras")
    from keras.src.utils import module_utils

    # Keras would take these names for a whole TensorFlow, and call on the rest of it.
    module_utils.tensorflow._available = module_utils.gfile._available = False
    for provider in _PROVIDERS:
        importlib.import_module(f"treadle.compat.{provider}")
    importlib.import_module("treadle.compat.seeds").agree()
    sys.meta_path.insert(0, _First())
    sys.meta_path.append(_Last())


class _Making(Loader):
    """Puts the module that `make` returns in the place of the one that was asked for."""

    def __init__(self, make: Callable[[ModuleType], ModuleType]) -> None:
        self._make = make

    def exec_module(self, module: ModuleType) -> None:
        made = sys.modules[module.__name__] = self._make(module)
        made.__spec__ = made.__spec__ or module.__spec__


class _First(MetaPathFinder):
    """Comes before a TensorFlow that is installed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in names.ROOTS.keys() - {"keras"}:
            return None
        return _provided(name)


class _Last(MetaPathFinder):
    """Comes after the user's own modules, and after Keras's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("keras.") and not name.startswith("keras.src"):
            return _provided(name)
        if name not in _APPLICATION:
            return None
        source = _APPLICATION[name]

        def make(module: ModuleType) -> ModuleType:
            if source is not None:
                members = vars(importlib.import_module(source))
                vars(module).update({key: members[key] for key in members.get("__all__", members) if key[0] != "_"})
            names.explain_missing(module)
            return module

        return ModuleSpec(name, _Making(make), is_package=source is None)


def _provided(name: str) -> ModuleSpec:
    found = names.find(name)
    if not isinstance(found, ModuleType):
        owner, _, last = name.rpartition(".")
        # With its `name` set, `from a import b` would replace this error by a plain one.
        raise ModuleNotFoundError(names.missing(owner, last, dir(names.find(owner))))

    def make(_: ModuleType) -> ModuleType:
        if name == "tensorflow":
            importlib.import_module("treadle.compat.tensors").behave_as_tensorflow()
        return found

    return ModuleSpec(name, _Making(make), is_package=True)
