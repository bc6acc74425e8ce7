"""TensorFlow's operations, on torch. Arguments have TensorFlow's names and order."""
