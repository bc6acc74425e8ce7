"""The names of a run's model files. It imports little, so that `predict` on a file starts quickly."""

from pathlib import Path

CONFIG_NAME = "config.yaml"
_SUFFIXES = (".keras", ".safetensors", ".onnx")
"""ONNX comes last, since a user may export any run to model.onnx in its own directory."""


def model_path(run: Path, suffix: str, *, best: bool = False) -> Path:
    return run / f"{'best' if best else 'model'}{suffix}"


def existing_model(run: Path, *, best: bool = False) -> Path | None:
    return next((path for suffix in _SUFFIXES if (path := model_path(run, suffix, best=best)).is_file()), None)


def is_runs_model(path: Path) -> bool:
    """Whether training wrote this file, as opposed to an export that was put in the run directory."""
    run = path.parent
    return (run / CONFIG_NAME).is_file() and path in (existing_model(run), existing_model(run, best=True))
