"""The ONNX front end: load a file as a torch module, train it, and write the weights back."""

# Imported for their side effects: they register the operators, and the `Trainer` program for `Module`.
from treadle.onnx import operators, program  # noqa: F401
from treadle.onnx.backend import Backend
from treadle.onnx.module import Module, load, save

__all__ = ["Backend", "Module", "load", "save"]
