"""images.safetensors: the images that a run's model has seen, by content, so that none of them is scored."""

from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from treadle import files
from treadle.errors import InputError

FILE = "images.safetensors"
DIGEST = np.dtype("V16")
Digests = NDArray[np.void]


def _none() -> Digests:
    return np.empty(0, DIGEST)


@dataclass(frozen=True)
class Lineage:
    fitted: Digests = field(default_factory=_none)
    """What any of the weights were trained on, in this run or one that it descends from."""
    tuned: Digests = field(default_factory=_none)
    """Those of them that the backbone was trained on."""
    inherited: Digests = field(default_factory=_none)
    """Those that earlier runs were trained on."""
    held_out: Digests = field(default_factory=_none)
    outputs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """For each held-out image of a cross-validation, from a model that was trained without it."""

    @staticmethod
    def file_of(model: str | Path) -> Path:
        """Take a run directory, or a model file in one."""
        return (path if (path := Path(model)).is_dir() else path.parent) / FILE

    @classmethod
    def of(cls, model: str | Path | None) -> "Lineage":
        """Return an empty one for a model that has no record."""
        if model is None or not (path := cls.file_of(model)).is_file():
            return cls()
        try:
            stored = safetensors.numpy.load_file(path)
            return cls(**{key: x if key == "outputs" else x.view(DIGEST) for key, x in stored.items()})
        except (SafetensorError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def after(self, fitted: Digests, *, tuned: Digests | None = None) -> "Lineage":
        """Return the lineage of a model that has gone on from this one's."""
        return Lineage(
            np.union1d(self.fitted, fitted), np.union1d(self.tuned, _none() if tuned is None else tuned), self.fitted
        )

    def write(self, folder: Path) -> None:
        arrays = {part.name: np.ascontiguousarray(getattr(self, part.name)) for part in fields(self)}
        with files.replacing(folder / FILE) as scratch:
            scratch.write_bytes(
                safetensors.numpy.save({k: x if k == "outputs" else x.view(np.uint8) for k, x in arrays.items()})
            )
