"""Shared by the scripts in this folder: the Fashion-MNIST sample, and a small CNN."""

import tensorflow as tf
from tensorflow.keras import layers

from treadle.vision.data import sources

BATCH = 25


def load_data():
    """Return 6,000 training and 1,000 test images, in the format of `keras.datasets.fashion_mnist.load_data`."""
    data = sources.sample()
    return [(part.items[..., 0], part.labels.astype("uint8")) for part in (data.training, data.validation)]


def datasets():
    def prepare(images, labels):
        return tf.expand_dims(tf.cast(images, tf.float32) / 255, -1), tf.cast(labels, tf.int32)

    training, test = (tf.data.Dataset.from_tensor_slices(part) for part in load_data())
    parts = training.shuffle(len(training)), test
    return [part.batch(BATCH, drop_remainder=True).map(prepare).prefetch(tf.data.AUTOTUNE) for part in parts]


def features():
    return [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]


def classifier():
    return [layers.Dropout(0.2), layers.Dense(10, activation="softmax")]
