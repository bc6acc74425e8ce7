"""The TensorFlow 2.6 names of `treadle run`. Importing a module below changes Keras for the whole process."""
