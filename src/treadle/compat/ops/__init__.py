"""TensorFlow's operations, implemented in torch. Arguments have TensorFlow's names and order."""
