"""Trains image classifiers, PyTorch modules, Keras models and ONNX files on one engine."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from treadle.engine.plan import Plan
from treadle.errors import DimensionError, InputError, UnsupportedError
from treadle.version import __version__ as __version__

if TYPE_CHECKING:
    from treadle.engine.data import SyntheticData
    from treadle.engine.hardware import keep_freed_memory
    from treadle.engine.means import batch_mean
    from treadle.engine.trainer import Execution, Trainer
    from treadle.vision.api import Model, load, train

__all__ = [
    "DimensionError",
    "Execution",
    "InputError",
    "Model",
    "Plan",
    "SyntheticData",
    "Trainer",
    "UnsupportedError",
    "batch_mean",
    "keep_freed_memory",
    "load",
    "train",
]

# The module of each lazily imported name. These modules load torch, which `treadle --help` must not wait for.
_LAZY_IMPORTS = {
    **dict.fromkeys(("Execution", "Trainer"), "engine.trainer"),
    **dict.fromkeys(("Model", "load", "train"), "vision.api"),
    "SyntheticData": "engine.data",
    "batch_mean": "engine.means",
    "keep_freed_memory": "engine.hardware",
}

os.environ.setdefault("KERAS_BACKEND", "torch")
if sys.platform == "darwin":  # Run on the CPU each operator that MPS lacks. torch reads this when it is imported.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"treadle.{_LAZY_IMPORTS[name]}"), name)
