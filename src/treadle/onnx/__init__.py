"""The ONNX front end: load a file as a torch module, train it, and write the weights back."""

# Importing these fills the registry of operators, and gives `Trainer` the program for a loaded model.
from treadle.onnx import operators, program  # noqa: F401
from treadle.onnx.backend import Backend
from treadle.onnx.module import Module, load, save

__all__ = ["Backend", "Module", "load", "save"]
