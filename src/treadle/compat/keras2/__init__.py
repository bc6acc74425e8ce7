"""Puts back into Keras 3 the Keras 2 spellings that it dropped. `tf.keras` and `keras` are then one package."""
