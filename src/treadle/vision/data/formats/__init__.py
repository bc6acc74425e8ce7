"""Readers for class folders and for the binary formats: CIFAR, IDX, TFRecord and WebDataset."""

__all__ = ["cifar", "folders", "idx", "shards", "tfrecords", "webdataset"]
