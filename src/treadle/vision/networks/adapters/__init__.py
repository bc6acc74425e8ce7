"""One `Network` for each kind of model: a pretrained backbone, a torch module, Keras and ONNX."""

__all__ = ["backbone_model", "keras_model", "onnx_model", "torch_model", "user_module"]
