"""The image trainer.

Each subpackage's `__all__` lists the modules that others may import. It does not import them, because input is checked
before torch loads, and Keras and ONNX load only for models that need them.
"""
