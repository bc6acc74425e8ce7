"""The file names that Keras 2 took. What was a SavedModel or a TensorFlow checkpoint is in Keras 3's format."""

import os
from pathlib import Path
from typing import Any, NoReturn, Self

import keras
from keras.src.legacy.saving import legacy_h5_format, saving_utils
from keras.src.saving import saving_api
from keras.src.utils import io_utils
from keras.src.utils.module_utils import h5py

from treadle.compat.keras2.spelling import Function, Spelling, around
from treadle.compat.names import PORTING, provide
from treadle.errors import UnsupportedError

_HDF5 = (".h5", ".hdf5")
_IN_FOLDER = "model.keras"
_WEIGHTS = ".weights.h5"
_SAVED_MODEL = Spelling(hints=("options", "save_traces"), only={"signatures": None})


@around(saving_api, "save_model")
def _save_model(save: Function, model: Any, filepath: Any, *args: Any, save_format: Any = None, **kwargs: Any) -> None:
    path = os.fspath(filepath)
    if not path.endswith((*_HDF5, ".keras")) and kwargs.get("zipped") is not False:
        Path(path).mkdir(parents=True, exist_ok=True)
        path = str(Path(path, _IN_FOLDER))
    save(model, path, *args, **kwargs)


saving_api.save_model = _SAVED_MODEL.wrap("save", saving_api.save_model)
provide(saving_api.save_model, "keras.models.save_model")


@around(keras.models, "load_model")
def _load_model(load: Function, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    return load(_existing(filepath), *args, **kwargs)


@around(saving_utils, "try_build_compiled_arguments")
def _build_optimizer(_: Function, model: Any) -> None:
    """Next, Keras 3 would build an .h5 file's optimizer for no weights, and the model could not train on."""
    model.optimizer.build(model.trainable_variables)


@around(keras.Model, "save_weights")
def _save_weights(
    save: Function, self: Any, filepath: Any, overwrite: bool = True, save_format: Any = None, **kwargs: Any
) -> None:
    path = os.fspath(filepath)
    Path(path + _WEIGHTS).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith((_WEIGHTS, ".weights.json")):
        save(self, path, overwrite, **kwargs)
    elif not path.endswith(_HDF5):
        save(self, path + _WEIGHTS, overwrite, **kwargs)
    elif overwrite or not Path(path).exists() or io_utils.ask_to_proceed_with_overwrite(path):
        with h5py.File(path, "w") as file:
            legacy_h5_format.save_weights_to_hdf5_group(file, self)


class _LoadStatus:
    """What loading a checkpoint returns. Keras 3 has raised already if a weight was not in the file."""

    def expect_partial(self) -> Self:
        return self

    assert_existing_objects_matched = assert_nontrivial_match = expect_partial

    def assert_consumed(self) -> NoReturn:
        raise UnsupportedError(
            "assert_consumed is not supported, since Keras 3 does not look for weights that the model lacks; "
            "use assert_existing_objects_matched"
        )


@around(keras.Model, "load_weights")
def _load_weights(load: Function, self: Any, filepath: Any, by_name: bool = False, *args: Any, **kwargs: Any) -> Any:
    load(self, _existing(filepath), *args, **kwargs, **{"by_name": True} if by_name else {})
    return None if str(filepath).endswith(_HDF5) else _LoadStatus()


@around(keras.callbacks.ModelCheckpoint, "__init__")
def _checkpoint(initialise: Function, self: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    initialise(self, _WEIGHTS, *args, **kwargs)  # A name that passes both of Keras 3's checks.
    self.filepath = os.fspath(filepath)


Spelling(only={"period": 1}).teach(keras.callbacks.ModelCheckpoint)


def _existing(filepath: Any) -> Any:
    if not isinstance(filepath, (str, os.PathLike)):
        return filepath
    path = os.fspath(filepath)
    for ours in (Path(path + _WEIGHTS), Path(path, _IN_FOLDER)):
        if ours.is_file() and not Path(path).is_file():
            return str(ours)
    if Path(path + ".index").exists() or Path(path, "saved_model.pb").exists():
        raise UnsupportedError(f"{path} is in TensorFlow's own format; save it there as an .h5 file. {PORTING}")
    return path
