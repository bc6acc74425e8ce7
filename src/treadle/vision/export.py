"""Writes a model as ONNX, once ONNX Runtime has given the model's own answers with it."""

from pathlib import Path

import numpy as np
import onnxruntime

from treadle.errors import UnsupportedError
from treadle.onnx import files
from treadle.vision import ancestry
from treadle.vision.inference import Predictor
from treadle.vision.networks.adapters.onnx_model import with_card
from treadle.vision.networks.network import probe

_TOLERANCE = 1e-3
_BATCH_SIZES = (3, 1)
"""The graph is made with neither."""


def write(predictor: Predictor, path: Path) -> None:
    network, card = predictor.network, predictor.card
    if card.lineage is None and (lineage := ancestry.of_model(predictor.path, card.model_dump(), None)):
        predictor.card = network.card = card.model_copy(update={"lineage": lineage.encoded()})
    name, batches = network.card.model_name, [probe(network.card.shape, size).numpy() for size in _BATCH_SIZES]
    with predictor.on_cpu():
        answers = [predictor.activations(images).numpy() for images in batches]
        model = with_card(network.to_onnx(), network.card)
    built_in = UnsupportedError(f"{name} cannot be exported for any batch size: its own is built in")
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise built_in
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised, too.
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        raise UnsupportedError(f"{name} is not exported, since ONNX Runtime cannot load it: {error}") from None
    for images, wanted in zip(batches, answers, strict=True):
        try:
            found = session.run(None, {session.get_inputs()[0].name: images})[0]
        except Exception as error:
            raise UnsupportedError(f"{built_in}, or ONNX Runtime cannot run it: {error}") from None
        if found.shape != wanted.shape:
            raise built_in
        if not np.allclose(found, wanted, 0, _TOLERANCE):
            difference = np.abs(found - wanted).max()
            raise UnsupportedError(
                f"{name} is not exported, since its graph's probabilities are off by {difference:.2g}"
            )
    files.write(files.File(model, external=False), path)
