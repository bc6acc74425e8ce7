"""The TensorFlow 2.6 API that `treadle run` emulates. Importing its modules patches Keras for the whole process."""
