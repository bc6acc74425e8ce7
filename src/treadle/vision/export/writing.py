"""Exports a model to ONNX. The file is written only if ONNX Runtime reproduces the model's predictions."""

from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto

from treadle.engine.reporting import say
from treadle.errors import InputError, UnsupportedError, printable
from treadle.onnx import files
from treadle.vision import provenance
from treadle.vision.data.splits.lineage import IMAGE_FIELDS
from treadle.vision.export import assessment, samples, simplify
from treadle.vision.export.int8 import quantised
from treadle.vision.inference.predictor import Predictor
from treadle.vision.networks import familiarity, onnx_familiarity
from treadle.vision.networks.adapters.onnx_model import with_card
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import noise_images
from treadle.vision.options.config import Options
from treadle.vision.scoring.records import Floats

_TOLERANCE = 1e-3
"""For a probability, or in standard deviations of a regression target."""
_UNFAMILIARITY_TOLERANCE = 0.01
"""Relative to the score, or to its limit of 1 if that is more."""
_BATCH_SIZES = (3, 1)
"""Batch sizes to check the export with. Neither is the size used for tracing, so a hard-coded size is caught."""


def export(predictor: Predictor, path: Path, given: Options, *, int8: bool) -> None:
    """Write the file, and print its size, speed and score. `given` has the user's data options."""
    card = _card_to_ship(predictor)
    sample = samples.for_scoring(predictor, given) if given.get("dataset-path") else None  # A bad path fails early.
    calibration = samples.for_calibration(predictor, given) if int8 else None
    with TemporaryDirectory() as scratch:
        model = _float_model(predictor, card, Path(scratch))
        if calibration is not None:
            model = _int8_model(model, card, calibration, Path(scratch))
    files.write(files.File(with_card(model, card), external=False), path)
    exported = Predictor(path, trust=False)
    for line in assessment.describe(predictor, exported):
        say(printable(line))
    try:
        lines = [*assessment.score(predictor, exported, sample or samples.for_scoring(predictor, given))]
    except (InputError, OSError) as error:
        lines = [f"the file is written, but not scored: {error}"]
    for line in lines:
        say(printable(line))


def _card_to_ship(predictor: Predictor) -> ModelCard:
    card = predictor.torch_backend.card
    stored = card.lineage
    if stored is None and (lineage := provenance.model_lineage(predictor.path, card.model_dump(), None)):
        stored = lineage.to_dict()
    name = PureWindowsPath(card.model_name)  # It parses the paths of every system.
    return card.model_copy(
        update={
            # A patient's number is easily guessed from its hash, so a file to ship has no groups.
            "lineage": stored and {k: stored[k] for k in stored if k in IMAGE_FIELDS},
            # Nor does it need the user's folders, or their function's arguments, which may be paths or tokens.
            "model_name": name.name if name.root else card.model_name,
            "model_args": {},
        }
    )


def _float_model(predictor: Predictor, card: ModelCard, scratch: Path) -> ModelProto:
    backend, name = predictor.torch_backend, card.model_name
    batches = [noise_images(card.shape, size).numpy() for size in _BATCH_SIZES]
    with backend.on_cpu():
        results = [*map(backend.runner(), batches)]
        model = backend.network.to_onnx()
    fixed_batch_error = UnsupportedError(f"{name} cannot be exported, since its batch size is hard-coded")
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
        raise fixed_batch_error
    try:
        model = simplify.simplified(model, scratch)
        if card.familiarity:  # Added last, since constant folding would double the size of its float16 axes.
            onnx_familiarity.append(model.graph, card.familiarity)
        session = _session(model)
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise UnsupportedError(f"{name} is not exported, since ONNX Runtime cannot load it: {error}") from None
    for images, expected in zip(batches, results, strict=True):
        try:
            actual = session.run(None, {session.get_inputs()[0].name: images})
        except Exception as error:
            raise UnsupportedError(f"{fixed_batch_error}, or ONNX Runtime cannot run it: {error}") from None
        if actual[0].shape != expected.activated.shape:
            raise fixed_batch_error
        _check_close(name, "output", actual[0], expected.activated, _TOLERANCE * np.array(card.target_std or 1))
        if (scores := expected.unfamiliarity) is not None:
            _check_close(name, familiarity.OUTPUT, actual[1], scores, _UNFAMILIARITY_TOLERANCE * np.maximum(scores, 1))
    return model


def _check_close(name: str, output: str, actual: Floats, expected: Floats, tolerance: Floats) -> None:
    if not np.allclose(actual, expected, 1e-6, tolerance):
        difference = np.abs(actual - expected).max()
        raise UnsupportedError(f"{name} is not exported, since ONNX Runtime's {output} is off by {difference:.2g}")


def _int8_model(model: ModelProto, card: ModelCard, calibration: NDArray[np.uint8], scratch: Path) -> ModelProto:
    try:
        model = quantised(model, calibration, scratch)
        _session(model).run(None, {model.graph.input[0].name: calibration[:2].astype(np.float32)})
    except (InputError, OSError):
        raise
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot quantise {card.model_name}; leave out --int8: {error}") from None
    return model


def _session(model: ModelProto) -> onnxruntime.InferenceSession:
    content, options = model.SerializeToString(), simplify.session_options()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
