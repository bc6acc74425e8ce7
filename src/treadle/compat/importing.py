"""Import hooks that resolve a script's imports of `tensorflow`, Keras 2 modules and Graphcore's application."""

import importlib
import os
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from treadle.compat import names
from treadle.engine import hardware

_API_MODULES = (
    *("addons", "control_flow", "dataset", "dtypes", "ipu", "seeds", "tape", "tensors"),
    *("ops.arrays", "ops.image", "ops.maths", "ops.nn", "ops.random"),
    *("keras2.backend", "keras2.layers", "keras2.losses", "keras2.models", "keras2.module_paths"),
    *("keras2.callbacks", "keras2.formulas", "keras2.masks", "keras2.optimizers", "keras2.saving", "keras2.shapes"),
    "keras2.weights",
    *("replicas.collectives", "replicas.optimizers", "replicas.strategy"),
)
_APPLICATION_MODULES = {
    **dict.fromkeys(("model", "optimizers", "utilities"), None),
    **dict.fromkeys(("model.cifar_resnet_models", "model.resnet_models", "model.toy_model"), "treadle.vision.models"),
    "model.model_factory": "treadle.compat.model_factory",
    "custom_exceptions": "treadle.errors",
    "optimizers.l2_regularizer": "treadle.keras.optimizers",
    "utilities.metric_enqueuer": "treadle.keras.enqueuers",
    "test_util": "treadle.compat.popart_testing",
}
"""Maps each module name in Graphcore's CNN application to the treadle module behind it. None is an empty package."""


def install() -> None:
    """Register the emulated API, and install the import hooks in this process. This cannot be undone."""
    if names.ROOTS:
        return
    if hardware.device_for("64.64") != hardware.default_device():  # Scripts get float64 from NumPy and by division.
        os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")
    importlib.import_module("treadle.keras")
    from keras.src.utils import module_utils

    # Otherwise Keras would mistake the emulated `tensorflow` for the real one, and call functions that it lacks.
    module_utils.tensorflow._available = module_utils.gfile._available = False
    for api_module in _API_MODULES:
        importlib.import_module(f"treadle.compat.{api_module}")
    importlib.import_module("treadle.compat.seeds").sync_unseeded_shuffles()
    sys.meta_path.insert(0, _TensorFlowFinder())
    sys.meta_path.append(_FallbackFinder())


class _ReplacingLoader(Loader):
    """Replaces the module being imported with the one that `make` returns."""

    def __init__(self, make: Callable[[ModuleType], ModuleType]) -> None:
        self._make = make

    def exec_module(self, module: ModuleType) -> None:
        replacement = sys.modules[module.__name__] = self._make(module)
        replacement.__spec__ = replacement.__spec__ or module.__spec__


class _TensorFlowFinder(MetaPathFinder):
    """Goes first on `sys.meta_path`, so that it shadows an installed TensorFlow."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in names.ROOTS.keys() - {"keras"}:
            return None
        return _emulated_spec(name)


class _FallbackFinder(MetaPathFinder):
    """Goes last on `sys.meta_path`, so that the user's modules and Keras's real ones take precedence."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("keras.") and not name.startswith("keras.src"):
            return _emulated_spec(name)
        if name not in _APPLICATION_MODULES:
            return None
        source = _APPLICATION_MODULES[name]

        def make(module: ModuleType) -> ModuleType:
            if source is not None:
                members = vars(importlib.import_module(source))
                vars(module).update({key: members[key] for key in members.get("__all__", members) if key[0] != "_"})
            names.explain_missing_attributes(module)
            return module

        return ModuleSpec(name, _ReplacingLoader(make), is_package=source is None)


def _emulated_spec(name: str) -> ModuleSpec:
    emulated = names.find(name)
    if not isinstance(emulated, ModuleType):
        parent, _, child = name.rpartition(".")
        # Leave the error's `name` unset, or `from a import b` would replace this message with a generic one.
        raise ModuleNotFoundError(names.missing_message(parent, child, dir(names.find(parent))))

    def make(_: ModuleType) -> ModuleType:
        if name == "tensorflow":
            importlib.import_module("treadle.compat.tensors").patch_torch_tensors()
        return emulated

    return ModuleSpec(name, _ReplacingLoader(make), is_package=True)
