"""Exports a model to ONNX. The file is written only if ONNX Runtime reproduces the model's predictions."""

from pathlib import Path

import numpy as np
import onnxruntime

from treadle.errors import UnsupportedError
from treadle.onnx import files
from treadle.vision import provenance
from treadle.vision.data.splits.lineage import IMAGE_FIELDS
from treadle.vision.inference.predictor import Predictor
from treadle.vision.networks import onnx_familiarity
from treadle.vision.networks.adapters.onnx_model import with_card
from treadle.vision.networks.network import noise_images

_TOLERANCE = 1e-3
"""For a probability, or in standard deviations of a regression target."""
_BATCH_SIZES = (3, 1)
"""Batch sizes to check the export with. Neither is the size used for tracing, so a hard-coded size is caught."""


def write(predictor: Predictor, path: Path) -> None:
    backend, card = predictor.torch_backend, predictor.card
    network = backend.network
    if card.lineage is None and (lineage := provenance.model_lineage(predictor.path, card.model_dump(), None)):
        network.card = card.model_copy(update={"lineage": lineage.to_dict()})
    # A patient's number is easily guessed from its hash, so a file to ship has no groups.
    stored = network.card.lineage
    shipped = network.card.model_copy(
        update={"lineage": stored and {k: stored[k] for k in stored if k in IMAGE_FIELDS}}
    )
    name, batches = network.card.model_name, [noise_images(network.card.shape, size).numpy() for size in _BATCH_SIZES]
    with backend.on_cpu():
        outputs = [backend.runner()(images).activated for images in batches]
        model = with_card(network.to_onnx(), shipped)
    if card.familiarity:
        onnx_familiarity.append(model.graph, card.familiarity)
    fixed_batch_error = UnsupportedError(f"{name} cannot be exported, since its batch size is hard-coded")
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise fixed_batch_error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal only: errors also arrive as exceptions.
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise UnsupportedError(f"{name} is not exported, since ONNX Runtime cannot load it: {error}") from None
    for images, expected in zip(batches, outputs, strict=True):
        try:
            actual = session.run(None, {session.get_inputs()[0].name: images})[0]
        except Exception as error:
            raise UnsupportedError(f"{fixed_batch_error}, or ONNX Runtime cannot run it: {error}") from None
        if actual.shape != expected.shape:
            raise fixed_batch_error
        if not np.allclose(actual, expected, 1e-6, _TOLERANCE * np.array(card.target_std or 1)):
            difference = np.abs(actual - expected).max()
            raise UnsupportedError(f"{name} is not exported, since ONNX Runtime's output is off by {difference:.2g}")
    files.write(files.File(model, external=False), path)
