"""Loads the weights in `--checkpoint-input-dir`: treadle's checkpoints, and .h5 files of Graphcore's application."""

import re
from pathlib import Path

import numpy as np

from treadle.engine import checkpoint
from treadle.errors import DimensionError, InputError
from treadle.vision.data.dataset import Digests
from treadle.vision.data.splits.lineage import empty_digests
from treadle.vision.networks.network import Network

PROJECTION_PREFIX = "teacher_projection."
"""A student's checkpoints have weights with this prefix, which serve only its training."""


def find(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder or a run directory, sorted by the numbers in their names."""
    indexes = (index for depth in ("", "*/", "checkpoints/*/") for index in folder.glob(depth + checkpoint.INDEX))
    if not (paths := [*(index.parent for index in indexes), *folder.glob("*.h5")]):
        raise InputError(f"checkpoint-input-dir={folder} holds no checkpoints and no .h5 files")
    return sorted(paths, key=lambda path: ([float(n) for n in re.findall(r"\d+(?:\.\d+)?", path.stem)], path.name))


def load(path: Path, network: Network) -> Digests:
    """Load a checkpoint into `network`. Return the digests of the images that it was trained on, if it records them."""
    if path.is_file():
        from treadle.vision.networks.adapters import keras_model

        keras_model.load_keras_2_weights(network, path)
        return empty_digests()
    content, current = checkpoint.read(path), network.tensors()
    extra = content["extra"] or {}
    saved = {name: x for name, x in content["model"].items() if not name.startswith(PROJECTION_PREFIX)}
    saved |= extra.get("average", {})
    for name in current | saved:
        if name not in current or name not in saved or current[name].shape != saved[name].shape:
            raise DimensionError(f"{path} is from a different model: the tensor {name} does not match")
    network.restore(saved)
    return empty_digests() if (seen := extra.get("seen")) is None else seen.numpy().view(np.uint64)
