"""What a model costs to ship: its bytes, and its time for one image."""

import glob
import statistics
import time
from pathlib import Path

import numpy as np

from treadle.vision.inference.predictor import Predictor

_WARM_UP_CALLS = 2
_MIN_CALLS, _MAX_CALLS = 3, 21
_SECONDS = 1


def file_bytes(model: Path) -> int:
    """Return the file's size, with that of the external data that treadle may have written for an ONNX file."""
    return sum(path.stat().st_size for path in (model, *model.parent.glob(f"{glob.escape(model.name)}.*.data")))


def seconds_for_one_image(predictor: Predictor) -> float:
    """Return the median time of a batch of one, without decoding, over about a second."""
    run, times = predictor.backend.runner(), list[float]()
    pixels = np.random.default_rng(0).integers(256, size=(1, *predictor.card.shape), dtype=np.uint8)
    for _ in range(_WARM_UP_CALLS):
        run(pixels)
    while len(times) < _MIN_CALLS or (len(times) < _MAX_CALLS and sum(times) < _SECONDS):
        start = time.perf_counter()
        run(pixels)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 2}f} ms"
