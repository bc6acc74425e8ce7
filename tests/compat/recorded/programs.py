"""Short programs. Each starts after `tf.random.set_seed(1)`."""

import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa
from tensorflow import keras
from tensorflow.keras import layers

Dataset = tf.data.Dataset
X = np.random.RandomState(0).randn(8, 3).astype("float32")
Y = X[:, :1] * 2 - X[:, 1:2]


def small_model():
    return keras.Sequential([layers.Dense(2, tf.nn.tanh, input_dim=3), layers.Dense(1)])


def contents(dataset):
    return list(dataset.take(12).as_numpy_iterator()), dataset.cardinality()


def trained(optimizer, **options):
    model = small_model()
    model.compile(optimizer, "mse", "mae")
    history = model.fit(Dataset.from_tensor_slices((X, Y)).batch(2), epochs=2, verbose=0, **options).history
    return model.get_weights(), history


def case_random_operations():
    draws = [tf.random.uniform([5], -1, 3), tf.random.normal([2, 3], 1, 2), tf.random.truncated_normal([21])]
    draws += [tf.random.uniform([5], 2, 9, dtype) for dtype in (tf.int32, tf.int64, tf.float16)]
    return draws, [tf.random.uniform([3], seed=5) for _ in range(2)], tf.random.normal([])


def case_seeds_of_zero_and_past_31_bits():
    draws = []
    for seed, own in ((0, 0), (0, None), (2**31 + 5, None), (-3, 2)):
        tf.random.set_seed(seed)
        draws.append(tf.random.uniform([2], seed=own))
    return draws


def case_an_operation_seed_without_a_global_seed():
    tf.random.set_seed(None)
    return tf.random.normal([3], seed=4)


def case_a_large_random_sample():
    return tf.random.truncated_normal([100_000]).numpy()[::9999]


def case_random_images():
    images = tf.reshape(tf.range(24), (6, 2, 2, 1))
    return [tf.image.random_flip_left_right(image) for image in images], tf.image.random_crop(images, [2, 1, 2, 1])


def case_a_shuffle_keeps_its_rows():
    return tf.sort(tf.random.shuffle(tf.range(9))), tf.random.uniform([2])


def case_initializers():
    names = "glorot_uniform glorot_normal he_normal he_uniform lecun_normal orthogonal random_normal truncated_normal"
    made = [keras.initializers.get(name) for name in names.split()]
    made += [keras.initializers.HeNormal(seed=7), keras.initializers.RandomUniform(-2, 1, seed=0)]
    made += [tf.random_normal_initializer(), tf.random_uniform_initializer(), tf.constant_initializer(2.0)]
    made += [tf.zeros_initializer(), tf.ones_initializer(), tf.initializers.GlorotUniform()]
    return [(make((2, 3)), make((3, 2))) for make in made], made[0]((5,), "float16")


def case_initial_weights_of_layers():
    image, words = keras.Input((4, 4, 1)), keras.Input(3, dtype=tf.int32)
    seen = layers.Dropout(0.5)(layers.BatchNormalization(fused=True)(layers.Conv2D(2, 2)(image)))
    seen = layers.Flatten()(layers.SeparableConv2D(1, 2)(seen))
    read = layers.Embedding(3, 2, input_length=3)(words)
    read = layers.GRU(1)(layers.Bidirectional(layers.LSTM(1, return_sequences=True, time_major=False))(read))
    model = keras.Model([image, words], layers.Dense(2)(layers.concatenate([seen, read])))
    return model([np.arange(16, dtype="float32").reshape(1, 4, 4, 1), np.array([[2, 0, 1]], "int32")])


def case_initial_weights_after_a_pipeline_and_in_a_function():
    data = Dataset.from_tensor_slices(X).shuffle(8).map(lambda x: x + tf.random.uniform([3])).shuffle(2, seed=3)
    model = keras.Sequential([layers.Dense(2), layers.Dense(1)])
    tf.function(lambda batch: model(batch + tf.random.normal([3])))(next(iter(data.batch(2))))
    return model.get_weights()


def case_initial_weights_of_a_model_that_fit_builds():
    model = keras.Sequential([layers.Flatten(), layers.Dense(2), layers.Dense(1)], "lazy")
    model.compile("sgd", "mse")
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return model.name, model.get_weights()


def case_dataset_sources():
    nested = {"b": X[:2, 0], "a": (np.arange(2), [[1, 2], [3, 4]])}
    sources = [Dataset.from_tensor_slices(nested), Dataset.from_tensors(([1.0, 2.0], 3)), Dataset.range(1, 7, 2)]
    return [contents(source) for source in sources], len(sources[0]), tuple(sources[1].element_spec[0].shape)


def case_generators():
    def rows(count):
        yield from (([row] * 2, {"half": row / 2}) for row in range(count))

    signature = tf.TensorSpec([None], tf.int64), {"half": tf.TensorSpec((), tf.float32)}
    by_types = Dataset.from_generator(lambda: rows(1), (tf.int32, {"half": tf.float64}), ([2], {"half": []}))
    return contents(Dataset.from_generator(rows, args=[2], output_signature=signature).repeat(2)), contents(by_types)


def case_dataset_transformations():
    five = Dataset.range(5)
    unknown = five.filter(lambda n: n != 1)
    made = [five.batch(2), five.batch(2, drop_remainder=True), five.repeat().batch(3), five.batch(3).repeat(2)]
    made += [five.repeat(0), five.take(0).repeat(), unknown.repeat(), unknown.repeat(2), unknown.take(2)]
    made += [five.take(9), five.take(-1), five.skip(3), five.skip(9), five.skip(-1), five.repeat().skip(3)]
    made += [five.shard(2, 1), five.concatenate(unknown), five.concatenate(five.repeat()), five.enumerate(1)]
    made += [Dataset.zip((five, {"other": five.repeat().skip(1)})), Dataset.zip((five, unknown))]
    made += [five.flat_map(Dataset.range), five.cache().prefetch(tf.data.AUTOTUNE), five.apply(lambda d: d.take(1))]
    made += [five.shuffle(1), five.map(lambda n: [n, (1,), {"list": [1.5, 2]}], tf.data.experimental.AUTOTUNE)]
    constants = tf.data.INFINITE_CARDINALITY, tf.data.UNKNOWN_CARDINALITY, tf.data.experimental.cardinality(five)
    return [contents(dataset) for dataset in made], contents(five.batch(2).unbatch())[0], constants


def case_augmented_assignment_leaves_the_source_alone():
    def scale(row):
        row /= 2
        return row

    first = second = tf.constant([1.0])
    second += 1
    return contents(Dataset.from_tensor_slices(X[:2]).map(scale).repeat(2)), first, second


def case_an_array_from_a_tensor_is_a_copy():
    tensor = tf.constant(source := np.zeros(2))
    tensor.numpy()[0] = source[1] = 1
    return tensor


def case_an_iterator_ends():
    iterator = iter(Dataset.range(1))
    first = iterator.get_next()
    try:
        iterator.get_next()
    except tf.errors.OutOfRangeError:
        return first, isinstance(iterator, tf.data.Iterator)


def case_variables():
    count, weight = tf.Variable(0), tf.Variable([1.0, 2.0], name="weight")
    count.assign_add(2)
    before = weight.read_value(), tf.convert_to_tensor(weight), tf.identity(weight)
    weight.assign_sub(weight * 0.5)
    keras.backend.set_value(count, count + 1)
    return count, weight, before, tf.Variable(1.0, False).trainable


def case_which_tensors_a_tape_watches():
    weight, frozen, constant = tf.Variable(2.0), tf.Variable(3.0, trainable=False), tf.constant(5.0)
    outside = weight * weight
    with tf.GradientTape(persistent=True) as tape:
        inner = weight * frozen
        with tape.stop_recording():
            paused = weight * 7
        result = inner * outside * constant * paused * [1, 2]
    with tf.GradientTape(watch_accessed_variables=False) as choosy:
        choosy.watch(frozen)
        product = weight * frozen
    return (
        tape.gradient(result, {"weight": weight, "others": [frozen, constant, inner]}),
        tape.gradient(result, weight, tf.constant([1.0, -1.0])),
        tape.gradient(result, frozen, unconnected_gradients=tf.UnconnectedGradients.ZERO),
        choosy.gradient(product, [weight, frozen]),
    )


def case_a_gradient_of_a_gradient():
    weight, x = tf.Variable(2.0), tf.constant([1.0, 3.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.sin(weight * x)
        penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
    return outer.gradient(penalty, weight)


def case_two_tapes_with_an_update_between_their_gradients():
    first, second = small_model(), keras.Sequential([layers.Dense(1)])
    with tf.GradientTape() as one, tf.GradientTape() as other:
        loss = tf.reduce_mean(second(first(X)) ** 2)
    for tape, model in ((one, second), (other, first)):
        variables = model.trainable_variables
        tf.optimizers.SGD(1).apply_gradients(zip(tape.gradient(loss, variables), variables))  # noqa: B905
    return first.get_weights(), second.get_weights()


def case_a_custom_loop():
    model, optimizer, mean = small_model(), keras.optimizers.Adam(lr=0.1), tf.metrics.Mean("loss")

    @tf.function(experimental_compile=False)
    def loop(iterator, steps):
        for _ in tf.range(steps):
            x, y = next(iterator)
            with tf.GradientTape() as tape, tf.name_scope("loss"), tf.device("/cpu:0"):
                loss = tf.reduce_mean(keras.losses.MSE(y, model(x, training=True)))
            optimizer.minimize(loss, model.trainable_variables, tape=tape)
            mean(loss)
        return 1.5

    returned = loop(iter(Dataset.from_tensor_slices((X, Y)).batch(4).repeat()), 5)
    result = mean.result()
    mean.reset_states()
    return model.get_weights(), result, mean.result(), returned, optimizer.lr, int(optimizer.iterations.numpy())


def case_a_function_converts_its_arguments():
    class Scaler:
        @tf.function(input_signature=[tf.TensorSpec([None], tf.float32)])
        def double(self, x):
            return {"twice": x * 2}

    return Scaler().double([1, 2]), tf.function(lambda pair: tf.is_tensor(pair[0]))((X, 1))


def case_decay_and_momentum():
    return trained(keras.optimizers.SGD(lr=0.1, momentum=0.9, decay=0.5))


def case_gradient_transformers():
    halve = [lambda pairs: [(gradient / 2, variable) for gradient, variable in pairs]]
    return trained(keras.optimizers.SGD(0.1, 0, gradient_transformers=halve), workers=1)


def case_sgdw():
    return trained(tfa.optimizers.SGDW(0.05, 0.1, momentum=0.5))


def case_a_static_loss_scale_in_fit():
    inner = keras.optimizers.SGD(0.1)
    return trained(keras.mixed_precision.LossScaleOptimizer(inner, dynamic=False, initial_scale=64))


def case_loss_scaling_in_a_loop():
    results, scaler = [], keras.mixed_precision.LossScaleOptimizer
    for arguments in ((False, 8), (True, 8, 2)):
        weight, optimizer = tf.Variable(1.0), scaler(keras.optimizers.SGD(0.1), *arguments)
        for _ in range(3):
            with tf.GradientTape() as tape:
                scaled = optimizer.get_scaled_loss(weight**2)
            optimizer.apply_gradients([(*optimizer.get_unscaled_gradients([tape.gradient(scaled, weight)]), weight)])
        optimizer.minimize(lambda weight=weight: weight**2, [weight])
        results.append((weight, scaled, optimizer.loss_scale, optimizer.dynamic))
    return results


def case_get_gradients():
    model, inner = small_model(), keras.optimizers.SGD()
    scaling = keras.mixed_precision.experimental.LossScaleOptimizer(inner, 128)

    @tf.function
    def gradients():
        with tf.GradientTape():
            loss = keras.losses.MSE(Y, model(X))
        return [optimizer.get_gradients(loss, model.trainable_weights) for optimizer in (inner, scaling)]

    return gradients(), inner._decayed_lr(tf.float32)


def case_class_weights_on_a_dataset():
    model = keras.Sequential([layers.InputLayer(input_shape=3), layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"])
    data = Dataset.from_tensor_slices((X, (Y[:, 0] > 0).astype("int32"))).batch(4)
    model.fit(data.repeat(), steps_per_epoch=3, class_weight={0: 1.0, 1: 5.0}, verbose=0)
    return model.evaluate(data, verbose=0), model.predict(data, verbose=0)


def case_a_custom_layer_and_metric():
    class Scale(layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight("factor", shape[1:], initializer="random_normal")
            self.shift = tf.Variable(0.5)

        def call(self, x):
            y = tf.nn.relu(x * self.factor)
            y += self.shift
            return tf.reshape(y, [tf.shape(x)[0], -1])

    class Total(keras.metrics.Metric):
        def __init__(self):
            super().__init__("total")
            self.total = self.add_weight("total", initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.total.assign_add(tf.reduce_sum(y_pred))

        def result(self):
            return self.total

    model = keras.Sequential([Scale(batch_input_shape=(4, 3))])
    model.compile("sgd", "mse", [Total()])
    history = model.fit(X, X, batch_size=4, shuffle=False, verbose=0).history
    return model.get_weights(), history, model.layers[0].output_shape, isinstance(Scale.name, property)


def case_operations_in_a_functional_model_that_is_saved():
    inputs = keras.Input(shape=3)
    left, right = tf.split(layers.Dense(4)(inputs), 2, axis=1)
    model = keras.Model(inputs, tf.reduce_sum(tf.concat([tf.nn.relu(left), tf.exp(right) * 2], 1), 1, keepdims=True))
    model.compile("sgd", "mse")
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/saved")
        return model.output_shape, keras.models.load_model(f"{folder}/saved").predict(X, verbose=0)


def case_weights_and_checkpoints_under_any_name():
    model, results = small_model(), []
    model.compile("sgd", "mse")
    with tempfile.TemporaryDirectory() as folder:
        saving = [("a{epoch}.h5", True), ("b/ckpt", True), ("c", False), ("d.h5", False)]
        callbacks = [
            keras.callbacks.ModelCheckpoint(f"{folder}/{name}", save_weights_only=only) for name, only in saving
        ]
        model.fit(X, Y, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
        for name in ("a1.h5", "b/ckpt", "d.h5"):
            other = small_model()
            other.load_weights(f"{folder}/{name}")
            results.append(other(X[:1]))
        return results, keras.models.load_model(f"{folder}/c")(X[:1]), os.path.isfile(f"{folder}/a1.h5")  # noqa: PTH113


def case_a_stateful_rnn_is_reset():
    model = keras.Sequential([layers.SimpleRNN(2, stateful=True, batch_input_shape=(1, 8, 3))])
    first, second = model(X[None, :] / 9), model(X[None, :] / 9)
    model.reset_states()
    return first, second, model(X[None, :] / 9)


def case_an_embedding_builds_its_model():
    return keras.Sequential([layers.Embedding(3, 2, input_length=4), layers.Flatten(), layers.Dense(1)]).count_params()


def case_batch_hooks_of_a_lambda_callback():
    ends = []
    trained("sgd", callbacks=[keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: ends.append(batch))])
    return ends


def case_a_tokenizer():
    tokenizer = keras.preprocessing.text.Tokenizer()
    tokenizer.fit_on_texts(["b a a"])
    return tokenizer.texts_to_sequences(["a b c"])


def fitted(model, loss, x=X, y=Y, metrics=None, **options):
    model.compile("sgd", loss, metrics)
    return model.fit(x, y, batch_size=4, shuffle=False, verbose=0, **options).history, model.get_weights()


def case_a_saturated_softmax_or_sigmoid_still_learns():
    labels = (Y[:, 0] > 0).astype("int32")
    heads = [
        ([layers.Dense(1, "sigmoid")], "binary_crossentropy", labels),
        ([layers.Dense(2, "softmax")], "sparse_categorical_crossentropy", labels),
        ([layers.Dense(2), layers.Softmax()], "categorical_crossentropy", np.eye(2)[labels]),
        ([layers.Dense(2), layers.Lambda(tf.nn.softmax)], "sparse_categorical_crossentropy", labels),
        ([layers.Dense(2, "softmax")], keras.losses.SparseCategoricalCrossentropy(from_logits=True), labels),
        ([layers.Dense(1, "sigmoid")], keras.backend.binary_crossentropy, labels.astype("float32")),
    ]
    return [fitted(keras.Sequential(head), loss, X * 50, y) for head, loss, y in heads]


def case_a_float16_softmax_keeps_its_logits():
    output = keras.activations.softmax(tf.constant([[0, 40]], tf.float16))
    return float(keras.losses.SparseCategoricalCrossentropy()([0], output))


def case_rank_1_targets_become_columns():
    class Squared(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return tf.reduce_mean(tf.square(y_true - y_pred), -1)

    def first(y_true, y_pred):
        return y_true[:, 0] * y_pred[:, 0]

    return fitted(small_model(), Squared(), y=Y[:, 0], metrics=[first])


def case_a_mask_passes_through_rnns_to_the_loss():
    stack = [layers.Embedding(3, 2, "normal", mask_zero=True), layers.LSTM(2, return_sequences=True)]
    stack += [layers.Bidirectional(layers.GRU(1, return_sequences=True)), layers.TimeDistributed(layers.Dense(1))]
    model = keras.Sequential(stack)
    return fitted(model, "mse", np.array([[1, 2, 0], [0, 1, 1]]), X[:2, :, None], ["mae"])[0]


def case_every_output_gets_a_flat_list_of_metrics():
    inputs = keras.Input(3)
    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "za"])
    history, _ = fitted(model, "mse", y=[Y, -Y], metrics=[keras.metrics.RootMeanSquaredError("root"), "mae"])
    return history, model.metrics_names, model.evaluate(X, [Y, -Y], verbose=0)


def case_a_metric_that_defines_reset_states():
    class Count(keras.metrics.Sum):
        def reset_states(self):
            self.total.assign(10)

    metric = Count()
    before = metric(1.0)
    metric.reset_state()
    return before, metric.result()


def case_values_read_from_a_variable_ignore_later_assignments():
    weight = tf.Variable([1.0, 2.0])
    read = [weight[0], tf.reshape(weight, [2, 1]), tf.stop_gradient(weight), tf.unstack(value=weight)]
    weight.assign_add([1.0, 1.0])
    return read


def case_an_array_times_a_variable_keeps_the_gradient():
    weight = tf.Variable(tf.ones([3, 1]))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(X @ weight) + tf.reduce_sum(np.ones((3, 1)) - np.float32(2) * weight)
    return loss, tape.gradient(loss, weight)


def case_build_makes_the_weights_of_a_subclass():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2, name="block/dense", kernel_regularizer=keras.regularizers.l2(l=0.5))

        def call(self, x):
            return self.dense(x)

    model = Net()
    model.build((None, 3))
    return model.get_layer("block/dense").get_weights(), model.losses


def case_initial_weights_of_attention():
    return layers.MultiHeadAttention(2, 2)(X[None, :2], X[None, :2])


def case_callbacks_that_set_the_learning_rate():
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * tf.exp(-0.5))
    return trained("sgd", callbacks=[schedule]), trained("sgd", callbacks=[keras.callbacks.ReduceLROnPlateau("loss")])


def case_training_resumes_from_an_h5_file():
    model = small_model()
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.fit(X, Y, shuffle=False, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.h5")
        model = keras.models.load_model(f"{folder}/model.h5")
    model.fit(X, -Y, shuffle=False, verbose=0)
    return model.get_weights()


def case_layers_train_in_a_call_that_takes_no_training_argument():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def call(self, x):
            return self.norm(x)

    model = Net()
    return fitted(model, "mse", y=X), model.predict(X[:2], verbose=0)


def case_a_subclass_with_a_layer_that_it_never_calls():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.unused = layers.Dense(1), layers.Dense(2)

        def call(self, x, training):
            return self.used(x)

    return fitted(Net(), "mse")


def case_shapes_have_as_list():
    seen = []

    class Scale(layers.Layer):
        def build(self, input_shape):
            self.factor = self.add_weight("factor", input_shape.as_list()[1:], initializer="ones")

        def call(self, x):
            return tf.reshape(x, [-1, *x.shape.as_list()[1:]]) * self.factor

        def compute_output_shape(self, input_shape):
            return tf.TensorShape(input_shape.as_list())

    model = keras.Sequential([layers.Dense(2, input_dim=3), Scale()])
    for holder in (tf.constant(X), tf.Variable(X), model.input, model.output, model.weights[0]):
        seen.append([holder.shape.as_list(), holder.shape[1:].as_list(), holder.shape.rank, holder.get_shape()[-1]])
        seen.append([holder.shape.ndims, holder.shape.num_elements()])
    result = fitted(model, "mse")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model")
        loaded = keras.models.load_model(f"{folder}/model", custom_objects={"Scale": Scale})
    return seen, result, loaded(X[:1]), [(layer.input_shape, layer.output_shape) for layer in model.layers]


def case_the_weights_argument_initializes_a_layer():
    def dense(**options):
        return layers.Dense(1, weights=[X[:3, :1], np.ones(1)], **options)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = dense()

        def call(self, x):
            return self.dense(x)

    return dense()(X), fitted(keras.Sequential([dense(input_dim=3)]), "mse"), fitted(Net(), "mse")


def case_loading_a_checkpoint_returns_a_status():
    saved, model = small_model(), small_model()
    with tempfile.TemporaryDirectory() as folder:
        saved.save_weights(f"{folder}/weights")
        model.load_weights(f"{folder}/weights").expect_partial().assert_existing_objects_matched()
    return model.get_weights()


def case_an_epsilon_of_none():
    names = ("Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop")
    sizes = [1e7 * getattr(keras.optimizers, name)(epsilon=None).epsilon for name in names]
    return sizes, trained(keras.optimizers.Adam(0.1, epsilon=None))


def case_a_variable_as_the_learning_rate():
    rate = tf.Variable(0.1)
    optimizer = keras.optimizers.SGD(rate)
    halve = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: rate.assign(rate / 2))
    result = trained(optimizer, callbacks=[halve])
    optimizer.lr = 0.5
    return result, rate


def case_formulas_with_a_large_epsilon():
    made = [keras.optimizers.Adagrad(0.1, epsilon=0.1), keras.optimizers.Nadam(0.1, epsilon=0.1)]
    made += [keras.optimizers.RMSprop(0.05, 0.9, m, 0.1, centered) for m in (0.0, 0.5) for centered in (False, True)]
    return [trained(optimizer) for optimizer in made]


def case_rows_of_an_embedding_that_a_batch_lacks():
    made = [keras.optimizers.SGD(0.1, 0.9), keras.optimizers.RMSprop(0.1, momentum=0.5), keras.optimizers.RMSprop(0.1)]
    made += [keras.optimizers.Adamax(0.1), keras.optimizers.Adadelta(1.0, epsilon=0.01), keras.optimizers.Adam(0.1)]
    weights = []
    for optimizer in [*made, tfa.optimizers.SGDW(0.05, 0.1)]:
        model = keras.Sequential([layers.Embedding(4, 1, input_length=1), layers.Flatten()])
        model.compile(optimizer, "mse")
        model.fit(np.array([[0], [1], [2], [1], [0], [0]]), Y[:6], batch_size=2, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    return weights


def case_the_penalty_of_a_frozen_layer():
    frozen = layers.Dense(2, kernel_regularizer=keras.regularizers.l2(0.5), trainable=False, input_dim=3)
    return fitted(keras.Sequential([frozen, layers.Dense(1)]), "mse")


def case_the_moving_variance_of_images():
    results = []
    for shape, options in (((1, 3, 1), {}), ((1, 1, 3, 1), {}), ((3, 1), {}), ((1, 3, 1), {"fused": False})):
        norm = layers.BatchNormalization(momentum=0.5, input_shape=shape, **options)
        x = X.reshape(-1, *shape)
        results.append(fitted(keras.Sequential([norm, layers.Flatten()]), "mse", x, X)[1])
        norm(x[:2], training=True)
        results.append(norm.get_weights())
    return results


def case_trainable_counts_from_the_next_compile():
    critic = small_model()
    critic.compile("sgd", "mse")
    critic.trainable = False
    both = keras.Sequential([layers.Dense(3, input_dim=3), critic])
    both.compile("sgd", "mse")
    critic.train_on_batch(X, Y)
    both.fit(X, -Y, shuffle=False, verbose=0)
    critic.fit(X, Y, shuffle=False, verbose=0)
    return both.layers[0].get_weights(), critic.get_weights(), critic.trainable


def case_rank_1_inputs_become_columns():
    model = keras.Sequential([layers.Dense(2), layers.Dense(1)])
    return fitted(model, "mse", X[:, 0]), model.predict(X[:2, 0], verbose=0), model.evaluate(X[:, 0], Y, verbose=0)


def case_a_loss_that_is_called_directly_applies_no_mask():
    predicted = layers.Embedding(3, 1, mask_zero=True)(np.array([[1, 2, 0]]))
    return keras.losses.MeanSquaredError()(X[:1, :, None], predicted)


def case_a_tf_softmax_before_a_loss_that_takes_logits():
    labels, results = (Y[:, 0] > 0).astype("int32"), []
    for from_logits in (True, False):
        heads = [
            (layers.Dense(2, tf.nn.softmax), keras.losses.SparseCategoricalCrossentropy(from_logits)),
            (layers.Dense(1, tf.sigmoid), keras.losses.BinaryCrossentropy(from_logits)),
        ]
        results += [fitted(keras.Sequential([head]), loss, X, labels) for head, loss in heads]
    return results, heads[0][0].get_config()["activation"]


def case_an_h5_file_from_tensorflow_keeps_its_optimizer_state():
    """The file is `small_model` after one epoch with `Adam(0.1)` in TensorFlow."""
    model = keras.models.load_model(str(Path(__file__).with_name("adam.h5")))
    model.fit(X, -Y, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights(), int(model.optimizer.iterations.numpy())


WORDS, OTHER_WORDS = np.array([[1, 2, 0], [2, 1, 1]]), np.array([[1, 0, 2], [2, 0, 0]])


def embedded(words):
    return layers.Embedding(3, 2, keras.initializers.RandomNormal(0, 1), mask_zero=True)(words)


def case_merged_masks():
    results = []
    for name in ("Add", "Multiply", "Maximum", "Minimum", "Concatenate"):
        for other in (embedded(OTHER_WORDS), tf.constant(X[:4].reshape(2, 3, 2))):
            merged = getattr(layers, name)()([embedded(WORDS), other])
            results.append((merged, merged._keras_mask))
    return results, layers.Concatenate(1)([embedded(WORDS), embedded(OTHER_WORDS)])._keras_mask


def case_masked_steps_count_in_batch_norm_and_attention():
    results = []
    for head in (
        lambda x: layers.BatchNormalization()(x),
        lambda x: layers.Add()([x, layers.MultiHeadAttention(1, 2)(x, x)]),
        lambda x: layers.MultiHeadAttention(1, 2)(x, x),
    ):
        words = keras.Input(3, dtype=tf.int32)
        results.append(fitted(keras.Model(words, head(embedded(words))), "mse", WORDS, X[:4].reshape(2, 3, 2)))
    return results


def case_early_stopping():
    def stopped(monitor, values, **options):
        log = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update({monitor: values[epoch]}))
        stop = keras.callbacks.EarlyStopping(monitor, restore_best_weights=True, **options)
        return fitted(small_model(), "mse", epochs=len(values), callbacks=[log, stop])

    return [
        stopped("loss", [2, 1, 3], patience=5),
        stopped("loss", [3, 2, 1], patience=2, baseline=0.5),
        stopped("loss", [3, 2]),
        stopped("my_acc", [1, 2, 1, 0], patience=1),
        stopped("auc", [1, 2, 3], patience=1),
    ]


def case_one_loss_with_a_weight_for_each_output():
    results = []
    for weights in ([2.0, 0.5], {"z": 2.0, "a": 0.5}):
        inputs = keras.Input(3)
        model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "za"])
        model.compile("sgd", "mse", loss_weights=weights)
        results.append(model.fit(X, [Y, -Y], batch_size=4, shuffle=False, verbose=0).history)
    return results


def case_targets_and_predictions_of_different_ranks():
    flat, column = tf.constant(X[:3, 0]), tf.constant(Y[:3])
    summed = keras.losses.MeanSquaredError("sum")
    scores = [score(*pair) for score in (keras.losses.MSE, summed) for pair in ((flat, column), (column, flat))]
    flattened = keras.Sequential([layers.Dense(1, input_dim=3), layers.Reshape(())])
    binary = keras.losses.BinaryCrossentropy()(tf.ones(3), keras.activations.sigmoid(column))
    return scores, keras.metrics.MeanAbsoluteError()(flat, column), binary, fitted(flattened, "mse", metrics=["mae"])


def case_the_names_and_order_of_weights():
    class Block(layers.Layer):
        def build(self, shape):
            self.count = self.add_weight("count", (1,), initializer="ones", trainable=False)
            self.dense = layers.Dense(1, name="inner")

        def call(self, x):
            return self.dense(x)

    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.scale = tf.Variable([2.0], name="scale")
            self.block, self.drop = Block(name="block"), layers.Dropout(0.5)

        def call(self, x):
            return self.drop(self.block(x)) * self.scale

    net, stack = Net(), keras.Sequential([layers.Dense(1, name="first"), layers.BatchNormalization(name="norm")])
    net(X), stack(X)
    before = net.get_weights()
    net.set_weights([array + index for index, array in enumerate(before)])
    lists = net.variables, net.trainable_variables, net.non_trainable_weights, stack.weights, [tf.Variable(0)]
    return before, net(X[:1]), [[weight.name for weight in weights] for weights in lists]


def case_the_learning_rate_reads_as_it_was_before_decay():
    trained(optimizer := keras.optimizers.SGD(0.1, decay=0.5))
    return optimizer.lr, optimizer.learning_rate, optimizer._decayed_lr(tf.float32)


def case_shuffled_orders():
    nine = Dataset.range(9)
    made = [nine.shuffle(4), nine.shuffle(20, seed=3), nine.shuffle(9, reshuffle_each_iteration=False)]
    batched, repeated = nine.shuffle(3).batch(3).repeat(2).unbatch(), nine.shuffle(5).repeat(2)
    twice = [data for data in made for _ in range(2)]
    orders = [[int(number) for number in data] for data in (*twice, batched, repeated, repeated)]
    return orders, [tf.random.shuffle(tf.range(7), seed) for seed in (None, 4, 4)]


def case_random_float64():
    return [draw([9], dtype=tf.float64) for draw in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)]


def case_eager_dropout_and_the_numbers_after_it():
    dropped = [layer(X[None, :3], training=True) for layer in (layers.Dropout(0.5), layers.SpatialDropout1D(0.5))]
    dropped += [layers.Dropout(0.5, seed=3)(X, training=True), tf.nn.dropout(X, 0.3, [8, 1])]
    fitted(keras.Sequential([layers.Dropout(0.5, input_shape=(3,)), layers.Dense(1)]), "mse")
    return dropped, tf.random.uniform([2])


def case_a_traced_function_keeps_the_python_values_that_it_saw():
    global STEP
    data, STEP, results = Dataset.range(2), 1, []
    for power in (1, 2):
        data = data.map(lambda n: n + STEP * 10**power)  # noqa: B023
    shifted = tf.function(lambda x, sign: sign * (x + STEP + power))
    for STEP, power, x, sign in ((2, 3, [0], 1), (4, 5, [1], 1), (6, 7, [0, 1], 1), (8, 9, [0], -1)):  # noqa: B007
        results.append(shifted(tf.constant(x), sign))
    tf.config.run_functions_eagerly(True)
    results.append(shifted(tf.constant([0]), 1))
    tf.config.run_functions_eagerly(False)
    return contents(data), results


def case_integers_divide_in_float64():
    count = total = tf.constant(7)
    total /= 2
    return (
        total,
        count / 3,
        3 / count,
        count / count,
        tf.cast(count, tf.uint8) / 2,
        tf.Variable(7) / 2,
        2 / tf.Variable(7),
    )
