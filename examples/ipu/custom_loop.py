"""A custom training loop, with an infeed and an outfeed: treadle run examples/ipu/custom_loop.py"""

import clothes
import numpy as np
import tensorflow as tf
from tensorflow.python import ipu

STEPS = 100


@tf.function(experimental_compile=True)
def train(iterator, steps, outfeed, model, optimizer):
    for _ in tf.range(steps):
        images, labels = next(iterator)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.keras.losses.sparse_categorical_crossentropy(labels, model(images, training=True)))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        outfeed.enqueue(loss)


@tf.function(experimental_compile=True)
def test(iterator, steps, outfeed, model):
    for _ in tf.range(steps):
        images, labels = next(iterator)
        outfeed.enqueue(tf.equal(tf.argmax(model(images), 1, output_type=tf.int32), labels))


tf.random.set_seed(1)
training, held_out = clothes.datasets()

config = ipu.config.IPUConfig()
config.auto_select_ipus = 1
config.configure_ipu_system()

strategy = ipu.ipu_strategy.IPUStrategy()
with strategy.scope():
    model = tf.keras.Sequential(clothes.features() + clothes.classifier())
    optimizer = tf.keras.optimizers.Adam(0.003)
    iterator, losses = iter(training.repeat()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    for step in range(0, 400, STEPS):
        strategy.run(train, args=[iterator, STEPS, losses, model, optimizer])
        print(f"step {step + STEPS}: loss {sum(losses) / STEPS:.3f}")

    hits = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    strategy.run(test, args=[iter(held_out), len(held_out), hits, model])
    print(f"accuracy: {np.mean(hits.dequeue()):.3f}")
