"""The Keras 3 front end."""

import os

from treadle.errors import InputError

# Checked before the import, which fails obscurely when the other backend is not installed.
if os.environ["KERAS_BACKEND"] != "torch":
    raise InputError(f"KERAS_BACKEND is {os.environ['KERAS_BACKEND']}; treadle needs KERAS_BACKEND=torch")

import keras

if keras.backend.backend() != "torch":
    raise InputError(f"Keras was loaded on {keras.backend.backend()}; set KERAS_BACKEND=torch before that")

from treadle.keras import enqueuers, optimizers
from treadle.keras.outfeed import OutfeedQueue
from treadle.keras.program import lower
from treadle.keras.runner import accelerate

__all__ = ["OutfeedQueue", "accelerate", "enqueuers", "lower", "optimizers"]
