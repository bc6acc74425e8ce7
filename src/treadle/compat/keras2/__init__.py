"""Patches Keras 3 to accept the Keras 2 arguments and names that it dropped. `tf.keras` is then `keras` itself."""
