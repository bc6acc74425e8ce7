"""Four replicas, with their gradients averaged: treadle run examples/ipu/replicated.py"""

import clothes
import tensorflow as tf
from tensorflow.python import ipu

REPLICAS = 4

tf.random.set_seed(1)
training, test = clothes.datasets()

config = ipu.config.IPUConfig()
config.auto_select_ipus = REPLICAS
config.configure_ipu_system()


def average(grads_and_vars):
    """The optimizer receives gradients summed over the replicas."""
    return [(gradient / REPLICAS, variable) for gradient, variable in grads_and_vars]


with ipu.ipu_strategy.IPUStrategy().scope():
    model = tf.keras.Sequential(clothes.features() + clothes.classifier())
    optimizer = tf.keras.optimizers.SGD(0.05, momentum=0.9, gradient_transformers=[average])
    steps = len(training) // REPLICAS
    model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"], steps_per_execution=steps)
    model.fit(training, epochs=3)
    print(f"accuracy: {model.evaluate(test)[1]:.3f}")
