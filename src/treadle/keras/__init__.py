"""The Keras 3 front end."""

import os

from treadle.errors import InputError

# Checked before importing Keras, which fails obscurely if the requested backend is not installed.
if os.environ["KERAS_BACKEND"] != "torch":
    raise InputError(f"KERAS_BACKEND is {os.environ['KERAS_BACKEND']}; treadle needs KERAS_BACKEND=torch")

import keras

if keras.backend.backend() != "torch":
    raise InputError(f"Keras already runs on {keras.backend.backend()}; set KERAS_BACKEND=torch before importing it")

from treadle.keras import enqueuers, optimizers
from treadle.keras.outfeed import OutfeedQueue
from treadle.keras.program import lower
from treadle.keras.runner import accelerate

__all__ = ["OutfeedQueue", "accelerate", "enqueuers", "lower", "optimizers"]
