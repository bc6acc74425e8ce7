import functools
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow import keras
from tensorflow.python import ipu
from tensorflow.python.ipu import all_to_all_op, cross_replica_ops, reduce_scatter_op
from tensorflow.python.ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from tensorflow.python.ipu.ops.replication_ops import replication_index
from utilities.metric_enqueuer import wrap_loss_in_enqueuer

X = np.random.default_rng(0).normal(size=(8, 2, 3)).astype("float32")
Y = X.sum(2, keepdims=True)
SGD, wrappers = keras.optimizers.SGD, ipu.optimizers
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


@pytest.fixture
def replicas():
    def select(count, norm_group=1):
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = count
        config.norms.experimental.distributed_batch_norm_replica_group_size = norm_group
        config.configure_ipu_system()
        return ipu.ipu_strategy.IPUStrategy()

    threads = set(threading.enumerate())
    tf.random.set_seed(0)
    yield select
    ipu.config.IPUConfig().configure_ipu_system()
    assert set(threading.enumerate()) <= threads


def from_each(strategy, function):
    queue = IPUOutfeedQueue(IPUOutfeedMode.LAST)
    strategy.run(lambda: queue.enqueue(function()))
    return queue.dequeue()


def own(array):
    return tf.gather(array, replication_index())


def linear(**options):
    return keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)])


def infeed(*arrays):
    return ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(arrays))


def numpy_momentum(count, steps, divisor, limit=np.inf):
    """Return the losses and the weights when an update's gradients are summed, divided and clipped."""
    weights, velocity, losses = np.ones((3, 1)), 0, []
    for x, y in zip(X.reshape(-1, steps, count, 2, 3), 2 * Y.reshape(-1, steps, count, 2, 1), strict=True):
        errors = x @ weights - y
        losses += list((errors**2).mean((2, 3)))
        gradient = (x.swapaxes(2, 3) @ errors).sum((0, 1)) / divisor
        velocity = 0.5 * velocity - 0.02 * gradient.clip(-limit, limit)
        weights = weights + velocity
    return np.array(losses), weights


@pytest.mark.parametrize(
    ("wrap", "count", "steps", "divisor"),
    [
        (lambda sgd: sgd, 2, 1, 1),
        (lambda sgd: sgd, 4, 1, 1),
        (keras.mixed_precision.LossScaleOptimizer, 2, 1, 1),
        (wrappers.CrossReplicaOptimizer, 4, 1, 4),
        (lambda sgd: wrappers.GradientAccumulationOptimizer(sgd, 2), 2, 2, 1),
        (lambda sgd: wrappers.GradientAccumulationOptimizerV2(sgd, 4, True, reduction_method="mean"), 1, 4, 4),
        (lambda sgd: wrappers.CrossReplicaGradientAccumulationOptimizer(sgd, 2), 2, 2, 2),
        (lambda sgd: wrappers.CrossReplicaGradientAccumulationOptimizerV2(sgd, 2, reduction_method="mean"), 2, 2, 4),
        (
            lambda sgd: keras.ipu.optimizers.GradientAccumulationOptimizer(wrappers.CrossReplicaOptimizer(sgd), 2),
            2,
            2,
            2,
        ),
    ],
)
def test_replicas_train_on_their_own_batches_as_a_numpy_loop_does(replicas, wrap, count, steps, divisor):
    strategy, model, outfeed, batches = replicas(count), linear(), IPUOutfeedQueue(), infeed(X, 2 * Y)
    optimizer = wrap(SGD(0.02, 0.5, clipvalue=3.0))

    @tf.function
    def step():
        x, y = next(batches)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        outfeed.enqueue({"loss": loss})
        return loss

    returned = [strategy.run(step).numpy() for _ in range(8 // count)]
    losses, weights = numpy_momentum(count, steps, divisor, 3.0)
    close(outfeed.dequeue()["loss"], losses if count > 1 else losses[:, 0])
    close(returned, losses[:, 0])
    close(model.get_weights()[0], weights)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (lambda sgd, g, v: sgd.apply_gradients([(g, v)], experimental_aggregate_gradients=False), [-1, -2]),
        (lambda sgd, g, v: sgd.apply([g], [v]), [-3, -3]),
    ],
)
def test_gradients_are_summed_unless_the_script_says_not_to(replicas, update, expected):
    weight, optimizer = tf.Variable(0.0), SGD(1)
    close(from_each(replicas(2), lambda: (update(optimizer, own([1.0, 2.0]), weight), weight)[1]), expected)


def test_an_overflow_in_one_replica_skips_the_update_in_all(replicas):
    weight, optimizer = tf.Variable(0.0), keras.mixed_precision.LossScaleOptimizer(SGD(1), True, 8)

    def step():
        optimizer.apply_gradients([(own([1.0, np.inf]), weight)])
        return tf.stack([weight, optimizer.loss_scale])

    close(from_each(replicas(2), step), [[0, 4], [0, 4]])


def test_an_infeed_deals_elements_in_turn_and_a_host_iterator_gives_all_the_same(replicas):
    strategy, numbers, queue = replicas(3), tf.data.Dataset.range(8), IPUOutfeedQueue()
    host = iter(numbers)
    with strategy.scope():
        scoped = iter(numbers)

    def drain(iterable):
        for number in iterable:
            queue.enqueue(number)

    for iterable in (scoped, numbers):
        strategy.run(drain, [iterable])
        assert queue.dequeue().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert [from_each(strategy, host.get_next).tolist() for _ in range(2)] == [[0, 0, 0], [1, 1, 1]]
    batches = infeed(np.arange(6, dtype="float32"))
    assert strategy.run(lambda: ipu.loops.repeat(2, tf.add, [0.0], batches)) == 0 + 3


def test_a_loss_that_enqueues_gains_the_replica_axis(replicas):
    loss = wrap_loss_in_enqueuer(keras.losses.MeanSquaredError, ["loss"])()
    replicas(2).run(lambda: loss(own(X), own(X) * 0))
    close(loss.outfeed_queue.dequeue()["loss"], (X[None, :2] ** 2).mean(3))


@pytest.mark.parametrize(
    ("operation", "oracle"),
    [
        (cross_replica_ops.cross_replica_sum, lambda x: x.sum(0).expand(4, 2, 3)),
        (cross_replica_ops.cross_replica_mean, lambda x: x.mean(0).expand(4, 2, 3)),
        (lambda x: cross_replica_ops.cross_replica_sum(x, 2), lambda x: x + x[[1, 0, 3, 2]]),
        (cross_replica_ops.assume_equal_across_replicas, lambda x: x),
        (lambda x: all_to_all_op.all_gather([x], 4)[0], lambda x: x.expand(4, 4, 2, 3)),
        (
            lambda x: all_to_all_op.all_to_all(x, 0, 1, 2),
            lambda x: torch.stack([torch.cat([x[a, i], x[a + 1, i]])[None] for a in (0, 2) for i in (0, 1)]),
        ),
        (
            lambda x: reduce_scatter_op.reduce_scatter(tf.reshape(x, [6]), 4),
            lambda x: torch.cat([x.sum(0).flatten(), torch.zeros(2)]).view(4, 2),
        ),
        (
            lambda x: reduce_scatter_op.reduce_scatter(x[0], 4, "COLLECTIVE_OP_MEAN"),
            lambda x: torch.cat([x.mean(0)[0], torch.zeros(1)]).view(4, 1),
        ),
    ],
)
def test_a_cross_replica_operation_and_its_gradient_match_torch_on_the_stacked_values(replicas, operation, oracle):
    def function():
        with tf.GradientTape() as tape:
            tape.watch(x := own(X))
            loss = tf.sin((y := operation(x)) * own([1.0, 2.0, 3.0, 4.0]))
        return y, tape.gradient(loss, x)

    values, gradients = from_each(replicas(4), function)
    with torch.enable_grad():
        expected = oracle(stacked := torch.tensor(X[:4], requires_grad=True))
        (expected.movedim(0, -1) * torch.arange(1, 5)).sin().sum().backward()
    close(values, expected)
    close(gradients, stacked.grad, atol=1e-5)


def test_with_one_ipu_the_operations_span_one_replica():
    assert (replication_index(), cross_replica_ops.cross_replica_sum(3)) == (0, 3)


def test_each_replica_keeps_its_variables_until_the_host_assigns_or_another_function_runs(replicas):
    strategy, total, queue = replicas(3), tf.Variable(0), IPUOutfeedQueue(IPUOutfeedMode.LAST)

    def add():
        total.assign_add(replication_index())
        queue.enqueue(total)

    def after_adding():
        strategy.run(add)
        return queue.dequeue().tolist()

    assert [after_adding(), after_adding(), total.numpy()] == [[0, 1, 2], [0, 2, 4], 0]
    total.assign(0)
    assert after_adding() == [0, 1, 2]
    assert from_each(strategy, lambda: total).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("group", "shape", "spanned"), [(1, (1, 3, 1), 1), (2, (1, 3, 1), 2), (2, (3, 1), 1)])
def test_a_fused_batch_norm_spans_its_group(replicas, group, shape, spanned):
    model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.5)])

    def function():
        with tf.GradientTape() as tape:
            tape.watch(x := tf.reshape(own(X), (2, *shape)))
            loss = tf.sin(y := model(x, training=True))
        return y, tape.gradient(loss, x), model.layers[0].moving_variance

    values, gradients, variances = from_each(replicas(4, group), function)
    with torch.enable_grad():
        x = torch.tensor(X[:4].reshape(-1, 6 * spanned), requires_grad=True)
        y = (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-3).sqrt()
        y.sin().sum().backward()
    close(values.flatten(), y.flatten(), atol=1e-5)
    close(gradients.flatten(), x.grad.flatten(), atol=1e-5)
    close(variances.flatten(), 0.5 + 0.5 * x.var(1, correction=len(shape) - 2).repeat_interleave(spanned))


def test_a_layers_added_losses_are_its_own_replicas(replicas):
    model = linear(activity_regularizer=keras.regularizers.l2(1.0))

    def function():
        cross_replica_ops.cross_replica_sum(model(own(X)))
        return tf.add_n(model.losses)

    close(from_each(replicas(2), function), (Y[:2] ** 2).mean((1, 2)))


@pytest.mark.parametrize("make", [keras.layers.Dropout, keras.layers.SpatialDropout1D])
def test_replicas_draw_different_masks_which_repeat_for_a_seed(replicas, make):
    def masks():
        tf.random.set_seed(1)
        layer = make(0.5)
        return from_each(replicas(2), lambda: layer(tf.ones([1, 1, 64]), training=True)).tolist()

    first = masks()
    assert first == masks()
    assert first[0] != first[1]


def test_replicas_have_the_hosts_keras_settings(replicas):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        assert replicas(2).run(lambda: keras.layers.ReLU()(X)).dtype == tf.float16
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_an_error_in_one_replica_stops_the_others_and_the_next_run_works(replicas, failing):
    def function():
        cross_replica_ops.cross_replica_sum(1)
        if replication_index() == failing:
            raise KeyError("mine")
        while True:
            try:
                cross_replica_ops.cross_replica_sum(1)
            except Exception:
                continue

    with pytest.raises(KeyError, match=f"(?s)mine.*replica {failing} of 3"):
        replicas(3).run(function)
    assert replicas(3).run(lambda: cross_replica_ops.cross_replica_sum(1)) == 3


def test_an_interrupt_stops_a_replica_that_is_computing(replicas):
    def function():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
        while True:
            tf.ones(1)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            replicas(2).run(function)
    finally:
        signal.signal(signal.SIGALRM, previous)


def through_shared_state(state={}):  # noqa: B006
    state["mine"] = own(X)
    cross_replica_ops.cross_replica_sum(1)
    return state["mine"] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda: replication_index() and cross_replica_ops.cross_replica_sum(1),
            "the end.*1 reached cross_replica_sum",
        ),
        (lambda: cross_replica_ops.cross_replica_sum(tf.range(replication_index())), "with other arguments"),
        (lambda: cross_replica_ops.cross_replica_sum(1, 3), "replica_group_size=3.*2 replicas"),
        (lambda: next(iter(tf.data.Dataset.from_tensors(own(X)))), "next element with other arguments"),
        (through_shared_state, "replica 0 got a tensor that replica 1 stored"),
        (lambda: linear().predict(X), "`predict`.*outside strategy.run"),
        (lambda: ipu.ipu_strategy.IPUStrategy().run(print), "strategy.run cannot run in each"),
        (lambda: IPUOutfeedQueue().dequeue(), "dequeue cannot run in each"),
        (lambda: reduce_scatter_op.reduce_scatter(X, 2), "takes a vector"),
        (lambda: all_to_all_op.all_to_all(X, 2, 0, 2), "cannot split axis 2"),
        (lambda: wrappers.GradientAccumulationOptimizer(keras.optimizers.Adam(), 2), "only SGD.*OptimizerV2"),
        (lambda: linear().compile(wrappers.CrossReplicaOptimizer(SGD())), "only in a custom loop"),
    ],
)
def test_what_the_replicas_cannot_do_is_refused_by_name(replicas, function, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        replicas(2).run(function)


def test_a_cross_replica_operation_in_fit_is_refused(replicas):
    with replicas(2).scope():
        model = keras.Sequential([keras.Input(3), keras.layers.Lambda(cross_replica_ops.cross_replica_sum), linear()])
    model.compile("sgd", "mse")
    with pytest.raises(NotImplementedError, match=r"cross_replica_sum works only under strategy\.run"):
        model.fit(X[:, 0], Y[:, 0], batch_size=2, verbose=0)
