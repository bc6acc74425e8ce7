"""Accepts Keras 2's file paths. Saving to a SavedModel or TensorFlow checkpoint path writes a Keras 3 file instead."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn, Self

import keras
import numpy as np
from keras.src.legacy.saving import legacy_h5_format, saving_utils
from keras.src.saving import saving_api
from keras.src.utils import io_utils
from keras.src.utils.module_utils import h5py

from treadle.compat.keras2.formulas import slots_of
from treadle.compat.names import PORTING, provide
from treadle.compat.patching import ArgumentMap, Function, monkeypatch
from treadle.errors import UnsupportedError

_HDF5_SUFFIXES = (".h5", ".hdf5")
_MODEL_FILE = "model.keras"
_WEIGHTS_SUFFIX = ".weights.h5"
_SAVED_MODEL = ArgumentMap(hints=("options", "save_traces"), only={"signatures": None})


@monkeypatch(saving_api, "save_model")
def _save_model(save: Function, model: Any, filepath: Any, *args: Any, save_format: Any = None, **kwargs: Any) -> None:
    path = os.fspath(filepath)
    if not path.endswith((*_HDF5_SUFFIXES, ".keras")) and kwargs.get("zipped") is not False:
        Path(path).mkdir(parents=True, exist_ok=True)
        path = str(Path(path, _MODEL_FILE))
    save(model, path, *args, **kwargs)


saving_api.save_model = _SAVED_MODEL.wrap("save", saving_api.save_model)
provide(saving_api.save_model, "keras.models.save_model")


@monkeypatch(keras.models, "load_model")
def _load_model(load: Function, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    return load(_saved_path(filepath), *args, **kwargs)


@monkeypatch(saving_utils, "try_build_compiled_arguments")
def _build_optimizer(_: Function, model: Any) -> None:
    """Build a loaded .h5 model's optimizer for its weights. Keras 3 builds it for none, so training cannot resume."""
    model.optimizer.build(model.trainable_variables)


@monkeypatch(legacy_h5_format, "load_optimizer_weights_from_hdf5_group")
def _skip_tensorflow_state(load: Function, file: Any) -> Any:
    """Keras 3 would load TensorFlow's optimizer state in the wrong order, so leave that to `_load_h5`."""
    return [] if _tensorflow_state(file) else load(file)


@monkeypatch(legacy_h5_format, "load_model_from_hdf5")
def _load_h5(load: Function, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    model = load(filepath, *args, **kwargs)
    with nullcontext(filepath) if isinstance(filepath, h5py.File) else h5py.File(filepath, "r") as file:
        state = _tensorflow_state(file)
    if not state or (optimizer := getattr(model, "optimizer", None)) is None:
        return model
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    variables = slots_of(optimizer) | {"iter": [optimizer._iterations]}
    if isinstance(optimizer, keras.optimizers.Nadam):
        variables["momentum_cache"] = [optimizer._u_product]
    for slot, values in state.items():
        if [value.shape for value in values] != [variable.shape for variable in variables.get(slot, ())]:
            raise UnsupportedError(
                f"the optimizer's {slot} in {filepath} does not fit the model's weights; load it with compile=False"
            )
        for variable, value in zip(variables[slot], values, strict=True):
            variable.assign(value)
    return model


def _tensorflow_state(file: Any) -> dict[str, list[np.ndarray]]:
    """Return the optimizer state that TensorFlow wrote, by slot. Its names are like `Adam/dense/kernel/m:0`."""
    state: dict[str, list[np.ndarray]] = {}
    if (group := file.get("optimizer_weights")) is not None:
        for name in legacy_h5_format.load_attributes_from_hdf5_group(group, "weight_names"):
            if name.endswith(":0"):
                slot = name.removesuffix(":0").rpartition("/")[2]
                state.setdefault(slot, []).append(np.asarray(legacy_h5_format.safe_get_h5_dataset(group, name)))
    return state


@monkeypatch(keras.Model, "save_weights")
def _save_weights(
    save: Function, self: Any, filepath: Any, overwrite: bool = True, save_format: Any = None, **kwargs: Any
) -> None:
    path = os.fspath(filepath)
    Path(path + _WEIGHTS_SUFFIX).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith((_WEIGHTS_SUFFIX, ".weights.json")):
        save(self, path, overwrite, **kwargs)
    elif not path.endswith(_HDF5_SUFFIXES):
        save(self, path + _WEIGHTS_SUFFIX, overwrite, **kwargs)
    elif overwrite or not Path(path).exists() or io_utils.ask_to_proceed_with_overwrite(path):
        with h5py.File(path, "w") as file:
            legacy_h5_format.save_weights_to_hdf5_group(file, self)


class _LoadStatus:
    """What `load_weights` returns. Checks for missing weights just pass, because Keras 3 would already have raised."""

    def expect_partial(self) -> Self:
        return self

    assert_existing_objects_matched = assert_nontrivial_match = expect_partial

    def assert_consumed(self) -> NoReturn:
        raise UnsupportedError(
            "assert_consumed is not supported, since Keras 3 does not look for weights that the model lacks; "
            "use assert_existing_objects_matched"
        )


@monkeypatch(keras.Model, "load_weights")
def _load_weights(load: Function, self: Any, filepath: Any, by_name: bool = False, *args: Any, **kwargs: Any) -> Any:
    load(self, _saved_path(filepath), *args, **kwargs, **{"by_name": True} if by_name else {})
    return None if str(filepath).endswith(_HDF5_SUFFIXES) else _LoadStatus()


@monkeypatch(keras.callbacks.ModelCheckpoint, "__init__")
def _init_model_checkpoint(init: Function, self: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    init(self, _WEIGHTS_SUFFIX, *args, **kwargs)  # Pass a dummy path, because Keras 3 refuses Keras 2's suffixes.
    self.filepath = os.fspath(filepath)


ArgumentMap(only={"period": 1}).patch(keras.callbacks.ModelCheckpoint)


def _saved_path(filepath: Any) -> Any:
    """Return the Keras 3 file that was written when saving to `filepath`, or else `filepath` itself."""
    if not isinstance(filepath, (str, os.PathLike)):
        return filepath
    path = os.fspath(filepath)
    for candidate in (Path(path + _WEIGHTS_SUFFIX), Path(path, _MODEL_FILE)):
        if candidate.is_file() and not Path(path).is_file():
            return str(candidate)
    if Path(path + ".index").exists() or Path(path, "saved_model.pb").exists():
        raise UnsupportedError(f"{path} is in TensorFlow's own format; use TensorFlow to save it as .h5. {PORTING}")
    return path
