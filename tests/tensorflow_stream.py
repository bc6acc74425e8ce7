"""Fills a model's kernels with what TensorFlow 2.6 draws for them after `tf.random.set_seed(1)`."""

import itertools
import math
import random

import keras
import numpy as np

_LOW = np.uint64(0xFFFFFFFF)


def philox(blocks, op_seed):
    """Philox4x32-10 with key (1, 0) and counters (block, 0, op_seed, 0). Returns [blocks, 4] floats in [0, 1)."""
    a, b, c, d = (np.full(len(blocks), value, np.uint64) for value in (blocks, 0, op_seed, 0))
    for turn in range(10):
        key_a, key_c = (1 + turn * 0x9E3779B9) % 2**32, turn * 0xBB67AE85 % 2**32
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key_a, second & _LOW, (first >> 32) ^ d ^ key_c, first & _LOW
    return (np.stack([a, b, c, d], 1) & 0x7FFFFF).astype(np.float32) / 2**23


def glorot_uniform(shape, op_seed):
    size, field = math.prod(shape), math.prod(shape[:-2])
    limit = math.sqrt(6 / (field * (shape[-2] + shape[-1])))
    return philox(np.arange(-(-size // 4)), op_seed).ravel()[:size].reshape(shape) * 2 * limit - limit


def truncated_normal(shape, op_seed):
    """Each four outputs have a run of 256 blocks to themselves, and read on until four draws are within 2."""
    size = math.prod(shape)
    values, filled = np.zeros((-(-size // 4), 4), np.float32), np.zeros(-(-size // 4), int)
    for block in itertools.count():
        if not len(rows := np.flatnonzero(filled < 4)):
            break
        uniform = philox(256 * rows + block, op_seed)
        radius, angle = np.sqrt(-2 * np.log(np.maximum(uniform[:, ::2], 1e-7))), 2 * np.pi * uniform[:, 1::2]
        for draws in np.stack([radius * np.sin(angle), radius * np.cos(angle)], 2).reshape(-1, 4).T:
            keep = (np.abs(draws) < 2) & (filled[rows] < 4)
            values[rows[keep], filled[rows[keep]]] = draws[keep]
            filled[rows[keep]] += 1
    return values.ravel()[:size].reshape(shape) * (math.sqrt(1 / math.prod(shape[:-1])) / 0.87962566103423978)


def fill_kernels(model, *, built_twice):
    """Graphcore's factory builds a ResNet twice, and keeps the second."""
    layers = [layer for layer in model.layers if hasattr(layer, "kernel")]
    # Draws go in the order of creation, which for these models' names is alphabetical.
    layers.sort(key=lambda layer: layer.name)
    stream = random.Random(1)
    seeds = [stream.randint(0, 2**31 - 1) for _ in range(len(layers) * (1 + built_twice))]
    for layer, seed in zip(layers, seeds[-len(layers) :], strict=True):
        glorot = isinstance(layer.kernel_initializer, keras.initializers.GlorotUniform)
        layer.kernel.assign((glorot_uniform if glorot else truncated_normal)(tuple(layer.kernel.shape), seed))
