"""Runs an exported file, float or quantised, in ONNX Runtime on the CPU. It imports neither torch nor `onnx`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from treadle.errors import InputError
from treadle.vision.data.splits.lineage import CARD_KEY
from treadle.vision.inference.backend import Results, Runner
from treadle.vision.networks import familiarity
from treadle.vision.networks.model_card import ModelCard

_FATAL = 4
"""The log level. Errors also arrive as exceptions."""


class OnnxRuntimeError(InputError):
    """Stands for ONNX Runtime's own errors, which have no common base class."""


class OnnxBackend:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:
            raise OnnxRuntimeError(f"ONNX Runtime cannot load it: {error}") from None
        if (text := self._session.get_modelmeta().custom_metadata_map.get(CARD_KEY)) is None:
            raise InputError(f"{path} was not written by treadle, or has lost its metadata, so its classes are unknown")
        self.card = ModelCard.read(text, path)
        self._path, self._task, self._input = path, self.card.make_task(), self._session.get_inputs()[0]

    @property
    def has_fixed_batch(self) -> bool:
        return isinstance(self._input.shape[0], int)

    def runner(self, batches: int = 1) -> Runner:
        return self._results

    def heat_maps(self, pixels: NDArray[np.uint8], outputs: Sequence[int] | None = None) -> None:
        """ONNX Runtime computes no gradients."""

    def run(self, pixels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return all of the file's outputs, by name and in order."""
        try:
            outputs = self._session.run(None, {self._input.name: pixels.astype(np.float32)})
        except Exception as error:
            raise OnnxRuntimeError(f"ONNX Runtime cannot run {self._path}: {error}") from None
        return dict(zip((output.name for output in self._session.get_outputs()), outputs, strict=True))

    def _results(self, pixels: NDArray[Any]) -> Results:
        activated = next(iter((outputs := self.run(pixels)).values()))
        return Results(self._task.inverse_activation(activated), activated, outputs.get(familiarity.OUTPUT))
