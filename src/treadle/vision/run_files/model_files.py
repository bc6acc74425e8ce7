"""The names of a run's model files. It imports little, so that `predict` on a file starts quickly."""

from pathlib import Path

CONFIG_NAME, MANIFEST_NAME, SUMMARY_NAME = "config.yaml", "manifest.safetensors", "summary.json"
_RECORDS = (MANIFEST_NAME, SUMMARY_NAME, "metrics.jsonl")
_SUFFIXES = (".keras", ".safetensors", ".onnx")
"""ONNX comes last, since a user may export any run to model.onnx or best.onnx in its own directory."""


def model_path(run: Path, suffix: str, *, best: bool = False) -> Path:
    return run / f"{'best' if best else 'model'}{suffix}"


def existing_model(run: Path, *, best: bool = False) -> Path | None:
    path = model_path(run, _own_suffix(run), best=best)
    return path if path.is_file() else None


def is_run(folder: Path) -> bool:
    """A config.yaml alone says little: many projects have one, beside the model.onnx that they ship."""
    return (folder / CONFIG_NAME).is_file() and any((folder / name).is_file() for name in _RECORDS)


def is_runs_model(path: Path) -> bool:
    """Whether training writes this file, as opposed to an export that was put in the run directory."""
    return is_run(run := path.parent) and path in _both_models(run, _own_suffix(run))


def _own_suffix(run: Path) -> str:
    """A run writes its last and its best model in one format."""
    return next((x for x in _SUFFIXES if any(map(Path.is_file, _both_models(run, x)))), _SUFFIXES[0])


def _both_models(run: Path, suffix: str) -> tuple[Path, Path]:
    return model_path(run, suffix), model_path(run, suffix, best=True)
