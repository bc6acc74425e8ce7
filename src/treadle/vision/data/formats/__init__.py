"""Readers for class folders and for the binary formats: CIFAR, IDX, TFRecord and WebDataset."""
