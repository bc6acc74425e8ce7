"""One `Network` for each kind of model: a pretrained backbone, a torch module, Keras and ONNX."""
