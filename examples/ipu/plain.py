"""One IPU, on arrays: treadle run examples/ipu/plain.py"""

import clothes
import keras
import numpy as np
from tensorflow.python import ipu

(x_train, y_train), (x_test, y_test) = (
    (np.expand_dims(images.astype("float32") / 255, -1), keras.utils.to_categorical(labels, 10))
    for images, labels in clothes.load_data()
)

config = ipu.config.IPUConfig()
config.device_connection.type = ipu.config.DeviceConnectionType.ON_DEMAND
config.auto_select_ipus = 1
config.configure_ipu_system()

with ipu.ipu_strategy.IPUStrategy().scope():
    model = keras.Sequential([keras.Input(shape=(28, 28, 1)), *clothes.features(), *clothes.classifier()])
    model.compile(keras.optimizers.Adam(lr=0.003), "categorical_crossentropy", metrics=["accuracy"])
    model.summary()
    model.fit(x_train, y_train, epochs=2, batch_size=clothes.BATCH)
    print(f"accuracy: {model.evaluate(x_test, y_test, batch_size=clothes.BATCH)[1]:.3f}")
