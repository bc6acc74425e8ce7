"""A pipeline of two stages: treadle run examples/ipu/pipelined.py"""

import clothes
import keras
import tensorflow as tf
from tensorflow.python import ipu

tf.random.set_seed(1)
training, test = clothes.datasets()

config = ipu.config.IPUConfig()
config.auto_select_ipus = 2
config.configure_ipu_system()

with ipu.ipu_strategy.IPUStrategy().scope():
    x = images = keras.Input(shape=(28, 28, 1), batch_size=clothes.BATCH)
    for stage, layers in enumerate((clothes.features(), clothes.classifier())):
        with keras.ipu.PipelineStage(stage):
            for layer in layers:
                x = layer(x)
    model = keras.Model(images, x)
    model.set_pipelining_options(
        gradient_accumulation_steps_per_replica=4,
        pipeline_schedule=ipu.ops.pipelining_ops.PipelineSchedule.Grouped,
    )
    model.print_pipeline_stage_assignment_summary()
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", ["accuracy"], steps_per_execution=40)
    model.fit(training, epochs=3)
    print(f"accuracy: {model.evaluate(test)[1]:.3f}")
