"""Expressions, one to a line. The gradient by `x` is recorded too, where there is one."""

import numpy as np
import tensorflow as tf

_random = np.random.RandomState(0)
ARRAYS = {
    "x": _random.uniform(-1, 1, (2, 3)).astype("float32"),
    "y": _random.uniform(0.5, 2, (2, 3)).astype("float32"),
    "cube": _random.uniform(-1, 1, (2, 3, 2)).astype("float32"),
    "whole": np.array([[7, -3, 2], [0, 5, -8]], "int32"),
    "image": _random.randint(0, 256, (4, 5, 1)).astype("uint8"),
}

_UNARY = "abs acos asin atan cos cosh exp floor negative round sigmoid sign sin sinh square tan tanh identity"
_BINARY = "add subtract multiply divide truediv maximum minimum equal not_equal less less_equal greater greater_equal"
_REDUCTIONS = "sum mean prod max min logsumexp std variance"
_ACTIVATIONS = "elu relu relu6 selu softsign silu swish softplus leaky_relu gelu softmax log_softmax"
_SHARED = "abs cos exp round sigmoid sign sin tanh softplus square ones_like zeros_like stop_gradient transpose flatten"

LINES = [
    *(f"tf.{name}(x)" for name in _UNARY.split()),
    *(f"tf.math.{name}(x)" for name in ("ceil", "erf", "expm1", "log1p", "reciprocal")),
    *(f"tf.math.{name}(x + y + 1)" for name in ("log", "rsqrt", "sqrt")),
    *(f"tf.math.{name}(tf.constant([0.0, 1, 2]) / [0, 0, 1])" for name in ("is_finite", "is_inf", "is_nan")),
    *(f"tf.{name}(x, y - 1), tf.{name}(2, whole), tf.{name}(x, 0.5)" for name in _BINARY.split()),
    *(f"tf.math.{name}(whole, 3), tf.math.{name}(y, 0.3)" for name in ("floordiv", "floormod", "mod")),
    *(f"tf.math.reduce_{name}(x), tf.math.reduce_{name}(cube, [0, -1], True)" for name in _REDUCTIONS.split()),
    *(f"tf.reduce_{name}(whole, axis=1), tf.reduce_{name}(whole, [])" for name in ("sum", "mean", "prod", "max")),
    *(f"tf.nn.{name}(x * 9)" for name in _ACTIVATIONS.split()),
    *(f"K.{name}(x)" for name in _SHARED.split()),
    *(f"K.{name}(x, y - 1)" for name in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")),
    *(f"K.{name}(x), K.{name}(x, -1, True)" for name in ("max", "min", "prod", "sum", "mean", "std", "var")),
    *"""
tf.constant(1), tf.constant(1.0), tf.constant([1, 2.5]), tf.constant(True), tf.constant(2**40), tf.constant(np.ones(2))
tf.constant([0.0], shape=(1, 2), dtype=tf.float16), tf.constant([1, 2, 3, 4], tf.int64, [2, 2]), tf.constant([])
tf.constant(0.1, tf.float64), tf.constant([np.ones(2), np.zeros(2)]), tf.constant(np.arange(3)[::-1])
tf.convert_to_tensor([x[0, 0], 2]), tf.convert_to_tensor([[1, 2]], dtype=tf.float32), tf.convert_to_tensor((x, y))
tf.cast(x * 3, tf.int32), tf.cast(whole, "float32"), tf.cast(whole, tf.bool), tf.cast(1.7, np.int64)
tf.cast(x, tf.half), tf.cast(x, tf.double), tf.cast(image, tf.int8), tf.cast(whole, tf.int16), tf.cast(y, tf.uint8)
tf.cast(tf.cast(x, tf.bfloat16), tf.float32)
x.dtype == tf.float32, tf.int32 == whole.dtype, x.dtype != tf.float16, tf.as_dtype(np.uint8) == tf.uint8
tf.int8.min, tf.int8.max, tf.float16.size, tf.float32.is_floating, tf.int64.is_integer, tf.float32.name
tf.float16.as_numpy_dtype(0.1), isinstance(tf.bool, tf.DType), isinstance(x, tf.Tensor), tf.is_tensor(np.ones(1))
tf.range(3), tf.range(1, 2, 0.25), tf.range(5, 0, -2, dtype=tf.int64), tf.range(tf.shape(x)[1]), tf.range(whole[0, 2])
tf.linspace(0.0, 1.0, 4), tf.linspace(0, 3, 3)
tf.zeros([2, 1]), tf.ones(2, tf.int32), tf.zeros(()), tf.fill([2], 7), tf.ones(tf.shape(x)), tf.zeros(x.shape)
tf.zeros_like(x), tf.ones_like(x, tf.int64), tf.eye(2), tf.eye(2, 3, dtype=tf.int32)
tf.one_hot([0, 2, -1, 3], 3), tf.one_hot(whole, 3, 5, -1, axis=0), tf.one_hot(1, 2, dtype=tf.float16)
tf.shape(x), tf.shape(x)[0], tf.shape(x)[1:].numpy(), tf.size(x), tf.rank(x), x.get_shape().as_list()
tf.reshape(x, [tf.shape(x)[1], -1]), tf.reshape(x, tf.concat([tf.shape(x)[1:], [2]], 0)), tf.reshape([1], [])
tf.stack([tf.shape(x)[0], 4]), tf.unstack(tf.shape(x)), x / tf.cast(tf.shape(x)[0], tf.float32)
tf.transpose(cube), tf.transpose(cube, [0, 2, 1]), tf.expand_dims(x, -1), x[:, tf.newaxis]
tf.squeeze(x[:1, :1]), tf.squeeze(x[:1, :1], [1]), tf.ensure_shape(x, [None, 3]), tf.stop_gradient(x) * x
tf.broadcast_to(x[0], [2, 3]), tf.tile(x, [2, 1]), tf.repeat(x, 2), tf.repeat(x, [1, 2], axis=0)
tf.concat([x, y], 1), tf.concat([[[1, 2, 3]], x], 0), tf.stack([x, y], -1), tf.stack([1, 2]), tf.unstack(x, axis=1)
tf.split(x, 3, 1), tf.split(x, [1, -1], axis=-1), tf.slice(x, [0, 1], [-1, 1]), tf.reverse(x, [1])
tf.pad(x, [[1, 0], [0, 2]], constant_values=3), tf.pad(x, [[1, 1], [2, 0]], "REFLECT")
tf.pad(x, tf.constant([[0, 1], [2, 2]]), "SYMMETRIC")
tf.gather(x, 1), tf.gather(x, [[2, 0]], axis=1), tf.gather(x, [2, 0], batch_dims=1), tf.gather(x[0], 2)
tf.gather(cube, [[1], [0]], axis=2, batch_dims=1)
tf.boolean_mask(x, x > 0), tf.boolean_mask(x, [True, False, True], axis=1), tf.where(x > 0), tf.where(x > 0, x, 0)
tf.sort(x), tf.argsort(x, 0, "DESCENDING"), tf.math.top_k(x, 2), tf.math.top_k([1, 3, 3], 1).indices
tf.argmax(x), tf.argmax(x, 1, tf.int32), tf.argmin(x, axis=-1), tf.cumsum(x, 1), tf.cumsum(whole, 1, True, True)
tf.pow(y, x), tf.pow(whole, 2), tf.math.squared_difference(x, y), tf.math.divide_no_nan(y, x * [0, 1, 1])
tf.maximum(x, x * 1), tf.minimum(x * 2, x + x * 1), tf.maximum(x - x + x * 0, 0) + tf.maximum(x, tf.stop_gradient(x))
tf.logical_and(x > 0, y > 1), tf.logical_or(x > 0, False), tf.logical_not(x > 0)
tf.reduce_any(x > 0, 0), tf.reduce_all(x > -1), tf.math.count_nonzero(whole), tf.math.count_nonzero(whole, 0)
tf.add_n([x, y, x]), tf.reduce_mean([x[0, 0], x[1, 1]]), tf.reduce_sum([1, 2], name="total")
tf.matmul(x, y, transpose_b=True), tf.matmul(x, y, True), tf.tensordot(x, cube, 2), tf.tensordot(x, y, [[1], [1]])
tf.einsum("ij,ijk->k", x, cube), tf.norm(x), tf.norm(x, 1, axis=1, keepdims=True), tf.norm(x, np.inf, [0, 1])
tf.math.l2_normalize(x, 1), tf.clip_by_value(x, -0.1, 0.2), tf.clip_by_norm(x, 0.5), tf.clip_by_norm(x, 0.4, [1])
tf.clip_by_global_norm([x, None, y], 1.0), tf.linalg.global_norm([x, y])
tf.nn.leaky_relu(x, 0.1), tf.nn.gelu(x * 3, True), tf.nn.softmax(x, 0), tf.nn.bias_add(x, y[0]), tf.nn.l2_loss(x)
tf.nn.moments(x, [0], keepdims=True), tf.nn.dropout(x, 0.0), tf.nn.in_top_k([2, 1], x, 2)
tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(y), x), tf.nn.sigmoid_cross_entropy_with_logits(y / 2, x)
tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=x)
tf.nn.compute_average_loss(x[0]), tf.nn.compute_average_loss(x[0], y[0], global_batch_size=12)
tf.image.convert_image_dtype(image, tf.float32), tf.image.convert_image_dtype(y / 2, tf.uint8)
tf.image.per_image_standardization(image), tf.image.flip_left_right(image)
tf.image.resize(image, [3, 7]), tf.image.resize(image[None], (6, 3), "nearest")
tf.image.resize(image, [2, 2], antialias=True)
tf.image.resize_with_crop_or_pad(image, 7, 2), tf.image.pad_to_bounding_box(image, 1, 0, 6, 6)
x - ARRAYS["y"].astype("float64"), ARRAYS["y"] * x, [1, 2, 3] / y, x @ np.ones((3, 1))
x > np.zeros(3), whole == [7, 5, 2]
np.mean(y), np.sum(y, axis=0), np.argmax(y, 1), np.exp(y), np.concatenate([y, y]), np.array([y[0, 0], y[1, 1]])
round(tf.reduce_sum(y).numpy(), 2), f"{tf.reduce_sum(y):.3f}", float(y[0, 0]), int(whole[0, 0])
tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), tf.while_loop(lambda n, z: n < 3, lambda n, z: (n + 1, z * x), [0, y])
tf.nest.map_structure(tf.square, {"a": (x, y)}), tf.nest.flatten({"b": 1, "a": [2]}), tf.nest.is_nested(x)
tf.nest.pack_sequence_as({"a": 0}, [x]), tf.TensorShape([None, 2]).as_list(), tf.TensorShape([3]).rank
tf.executing_eagerly(), tf.__version__[:4], tf.version.VERSION[:4]
K.maximum(x, 0), K.minimum(x, y - 1), K.pow(x, 2), K.log(y), K.sqrt(x), K.l2_normalize(x, 0), K.softmax(x)
K.cast(x, "int32"), K.one_hot([1], 2), K.reshape(x, [3, 2]), K.stack([x, y]), K.squeeze(x[:1], 0), K.tile(x, [1, 2])
K.all(x > 0), K.any(x > 0, 1), K.mean(x > 0), K.argmax(x), K.argmin(x), K.clip(x, 0, 0.2), K.concatenate([x, y])
K.constant([1, 2]), K.dot(x, K.transpose(y)), K.eval(y), K.get_value(K.variable([1])), K.expand_dims(x), K.shape(x)
K.int_shape(x), K.ndim(x), K.permute_dimensions(cube, (1, 0, 2)), K.relu(x, alpha=0.1, max_value=0.3)
keras.activations.hard_sigmoid(x * 4), keras.activations.relu(x, alpha=0.3), keras.regularizers.l1_l2(l1=0.5)(x)
keras.losses.MSE(y, x), keras.losses.MAE(y, x), keras.metrics.mse(y, x), keras.losses.KLD(y / 3, tf.nn.softmax(x))
keras.losses.MeanSquaredError(reduction=keras.losses.Reduction.SUM)(y, x)
keras.losses.MeanAbsoluteError(keras.losses.Reduction.NONE)(y, x)
tf.losses.Huber(reduction=keras.losses.Reduction.AUTO)(y, x)
keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum_over_batch_size")([1, 2], x)
keras.losses.binary_crossentropy([[0.0, 1], [1, 0]], [[1.0, 0], [1e-7, 0.5]]), K.binary_crossentropy(y / 2, x)
keras.utils.to_categorical([0, 2]), keras.utils.to_categorical([[1], [0]], 3, dtype="int32")
keras.preprocessing.sequence.pad_sequences([[1], [2, 3, 4]], maxlen=2)
keras.layers.AveragePooling1D()(cube), keras.layers.LeakyReLU(alpha=0.1)(x), keras.layers.Activation("hard_sigmoid")(x)
keras.layers.experimental.preprocessing.Rescaling(0.5)(x), keras.layers.Activation(tf.nn.leaky_relu)(x)
""".strip().splitlines(),
]


def evaluate(line):
    values = {name: tf.constant(array) for name, array in ARRAYS.items()}
    names = {"tf": tf, "np": np, "keras": tf.keras, "K": tf.keras.backend, "ARRAYS": ARRAYS, **values}
    with tf.GradientTape() as tape:
        tape.watch(values["x"])
        result = eval(line, names)
        floats = [leaf for leaf in tf.nest.flatten(result) if tf.is_tensor(leaf) and leaf.dtype == tf.float32]
        target = [tf.sin(leaf + number) for number, leaf in enumerate(floats)]
    return result, tape.gradient(target, values["x"], unconnected_gradients="zero") if target else None
