"""The image trainer behind `treadle train`, `evaluate`, `predict` and `export`. Start reading at `launch.train`.

Each subpackage's `__all__` lists the modules that others may import. The `__init__` does not import them, because input
is checked before torch loads, and Keras and ONNX load only for models that need them.
"""
