"""Trains a CNN with PopART's API on the Fashion-MNIST sample, and checks the result in ONNX Runtime.

python examples/popart_cnn.py [EPOCHS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import popart
from treadle.vision.data import sources

BATCH, BATCHES_PER_STEP, PEAK_RATE = 50, 10, 0.004


def network(*, training):
    """Return the builder and the probabilities. Both graphs give their weights the same names."""
    builder, random = popart.Builder(), np.random.default_rng(0)
    ops = builder.aiOnnx

    def weight(name, values):
        return builder.addInitializedInputTensor(values.astype(np.float32), name)

    x = builder.addInputTensor("FLOAT", [BATCH, 1, 28, 28], "images")
    for layer, (inputs, width) in enumerate([(1, 16), (16, 32), (32, 64)]):
        with builder.nameScope(f"layer{layer}"):
            kernel = weight("kernel", random.normal(0, (9 * inputs) ** -0.5, (width, inputs, 3, 3)))
            x = ops.conv([x, kernel], pads=[1, 1, 1, 1])
            starts = {"scale": 1, "shift": 0, "mean": 0, "variance": 1}
            norm = [weight(name, np.full(width, start)) for name, start in starts.items()]
            x = ops.batchnormalization([x, *norm], num_outputs=5 if training else 1)[0]
            x = ops.relu(ops.maxpool([x], num_outputs=1, kernel_shape=[2, 2], strides=[2, 2]))
    x = ops.flatten([x])
    dense = weight("dense", np.zeros((builder.getTensorShape(x)[1], 10)))
    return builder, ops.softmax([ops.gemm([x, dense, weight("bias", np.zeros(10))])])


def adam(rate):
    return popart.Adam({"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.05, True)})


def train(device, images, labels, epochs, path):
    builder, probabilities = network(training=True)
    loss = builder.aiGraphcore.nllloss([probabilities, builder.addInputTensor("INT32", [BATCH], "labels")])
    flow = popart.DataFlow(BATCHES_PER_STEP, {loss: popart.AnchorReturnType("All")})
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, adam(PEAK_RATE), device)
    session.prepareDevice()
    session.weightsFromHost()

    anchors, random = session.initAnchorArrays(), np.random.default_rng(0)
    orders = np.concatenate([random.permutation(len(images)) for _ in range(epochs)])
    steps = orders.reshape(-1, BATCHES_PER_STEP * BATCH)
    for index, step in enumerate(steps):
        session.updateOptimizerFromHost(adam(PEAK_RATE * (1 - index / len(steps))))
        session.run(popart.PyStepIO({"images": images[step], "labels": labels[step]}, anchors))
    print(f"last loss: {anchors[loss].mean():.3f}")
    session.modelToHost(path)


def predict(device, images, trained, path):
    """Return the probabilities, and write the inference graph with the trained weights to `path`."""
    builder, probabilities = network(training=False)
    builder.addOutputTensor(probabilities)
    options = popart.SessionOptions()
    options.constantWeights = False
    flow = popart.DataFlow(len(images) // BATCH, [probabilities])
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    # The optimizer's state is in the file too.
    session.resetHostWeights(trained, ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"images": images}, anchors))
    session.modelToHost(path)
    return anchors[probabilities].reshape(len(images), -1)


def main(epochs=3):
    """Return the accuracy, and the share of predictions on which ONNX Runtime agrees."""
    data, device = sources.sample(), popart.DeviceManager().createCpuDevice()
    images, tests = (
        part.items.reshape(-1, 1, 28, 28).astype(np.float32) / 255 for part in (data.training, data.validation)
    )
    with tempfile.TemporaryDirectory() as folder:
        trained, exported = Path(folder, "trained.onnx"), Path(folder, "inference.onnx")
        train(device, images, data.training.labels.astype(np.int32), epochs, trained)
        ours = predict(device, tests, trained, exported).argmax(1)
        runtime = onnxruntime.InferenceSession(exported)
    theirs = np.concatenate([runtime.run(None, {"images": batch})[0] for batch in tests.reshape(-1, BATCH, 1, 28, 28)])
    accuracy, agreement = np.mean(ours == data.validation.labels), np.mean(ours == theirs.argmax(1))
    print(f"accuracy: {accuracy:.1%}; ONNX Runtime agrees on {agreement:.1%} of {len(tests)} images")
    return accuracy, agreement


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)  # It warns of weights that are inputs too, as PopART's are.
    main(*map(int, sys.argv[1:]))
