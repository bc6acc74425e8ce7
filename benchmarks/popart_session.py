"""A PopART training session against a plain PyTorch loop: python -m benchmarks.popart_session

Both train a 32-64-10 MLP with SGD and momentum on NumPy arrays, and return each batch's loss.
"""

from functools import partial

import numpy as np

from benchmarks import turns

PEER, BATCH, BATCHES_PER_STEP, SIZES = "plain PyTorch", 16, 100, (32, 64, 10)
WARM_UP = 200
"""Runs of the session before it is timed. `compile="auto"` has compiled it by then."""


def data() -> tuple[np.ndarray, np.ndarray]:
    random, shape = np.random.default_rng(0), (BATCHES_PER_STEP, BATCH)
    return random.standard_normal((*shape, SIZES[0]), np.float32), random.integers(0, SIZES[-1], shape)


def session(mode: str) -> turns.Train:
    import popart

    builder, random = popart.Builder(), np.random.default_rng(0)
    x = images = builder.addInputTensor("FLOAT", [BATCH, SIZES[0]])
    labels = builder.addInputTensor("INT32", [BATCH])
    for inputs, outputs, activation in zip(
        SIZES, SIZES[1:], (builder.aiOnnx.relu, builder.aiOnnx.softmax), strict=False
    ):
        weight = builder.addInitializedInputTensor(random.standard_normal((inputs, outputs), np.float32) / inputs**0.5)
        x = activation(
            [builder.aiOnnx.gemm([x, weight, builder.addInitializedInputTensor(np.zeros(outputs, np.float32))])]
        )
    loss = builder.aiGraphcore.nllloss([x, labels])
    made = popart.TrainingSession(
        builder.getModelProto(),
        popart.DataFlow(BATCHES_PER_STEP, [loss]),
        loss,
        popart.SGD({"defaultLearningRate": (0.01, False), "defaultMomentum": (0.9, True)}),
        popart.DeviceManager().createCpuDevice(),
        userOptions=popart.SessionOptions(compile=mode),
    )
    made.prepareDevice()
    made.weightsFromHost()
    stepio = popart.PyStepIO(dict(zip((images, labels), data(), strict=True)), made.initAnchorArrays())

    def train(updates: int) -> None:
        for _ in range(-(-updates // BATCHES_PER_STEP)):
            made.run(stepio)

    train(WARM_UP * BATCHES_PER_STEP if mode == "auto" else 1)
    return train


def plain_pytorch() -> turns.Train:
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(*SIZES[:2]), nn.ReLU(), nn.Linear(*SIZES[1:]))
    optimizer, (images, labels) = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), map(torch.from_numpy, data())

    def train(updates: int) -> None:
        for _ in range(-(-updates // BATCHES_PER_STEP)):
            losses = []
            for x, y in zip(images, labels, strict=True):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            torch.stack(losses).numpy()

    return train


def main() -> None:
    arguments = turns.parser(__doc__).parse_args()
    contenders = {
        "popart": partial(session, "auto"),
        "popart, not compiled": partial(session, "off"),
        PEER: plain_pytorch,
    }
    turns.compare("32-64-10 MLP", contenders, peer=PEER, batch=BATCH, updates_per_round=2000, rounds=arguments.rounds)


if __name__ == "__main__":
    main()
