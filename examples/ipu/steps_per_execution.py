"""Fifty steps per execution, on an endless dataset: treadle run examples/ipu/steps_per_execution.py"""

import clothes
import tensorflow as tf
from tensorflow import keras
from tensorflow.python.ipu import config, ipu_strategy

tf.random.set_seed(1)
training, test = clothes.datasets()

system = config.IPUConfig()
system.auto_select_ipus = 1
system.configure_ipu_system()

with ipu_strategy.IPUStrategy().scope():
    model = keras.Sequential(clothes.features() + clothes.classifier())
    model.compile(
        optimizer=keras.optimizers.SGD(0.02, momentum=0.9),
        loss=keras.losses.SparseCategoricalCrossentropy(),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
        steps_per_execution=50,
    )
    model.fit(training.repeat(), steps_per_epoch=200, epochs=2)
    print(f"accuracy: {model.evaluate(test)[1]:.3f}")
