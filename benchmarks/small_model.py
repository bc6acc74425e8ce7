"""A small model through each front end, against a plain PyTorch loop: python -m benchmarks.small_model

All train a 32-64-10 MLP with SGD and momentum, on data in memory, and report the loss. treadle's front ends have
their default options, and are timed after automatic compilation.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import turns

BASELINE, BATCH, BATCHES_PER_STEP, SIZES = "plain PyTorch", 16, 100, (32, 64, 10)
ROUND, WARM_UP = 2000, 40_000
"""Both are numbers of updates."""


def data(batches: int) -> tuple[np.ndarray, np.ndarray]:
    random, shape = np.random.default_rng(0), (batches, BATCH)
    return random.standard_normal((*shape, SIZES[0]), np.float32), random.integers(0, SIZES[-1], shape)


def warmed(train: turns.Train, mode: str) -> turns.Train:
    for _ in range(WARM_UP // ROUND if mode == "auto" else 0):
        train(ROUND)
    return train


def torch_parts() -> tuple[Any, Any, list[Any]]:
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(*SIZES[:2]), nn.ReLU(), nn.Linear(*SIZES[1:]))
    batches = list(zip(*map(torch.from_numpy, data(ROUND)), strict=True))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), batches


def trainer(mode: str) -> turns.Train:
    import torch.nn.functional as F

    from treadle import Plan, Trainer

    model, optimizer, batches = torch_parts()
    engine = Trainer(model, F.cross_entropy, optimizer, Plan(BATCH, compile=mode), device="cpu")
    return warmed(lambda updates: engine.run(batches[:updates]), mode)


def keras_model(loss: Any, mode: str) -> Any:
    import treadle.keras

    import keras  # isort: skip

    layers = keras.layers.Dense(SIZES[1], "relu"), keras.layers.Dense(SIZES[2], "softmax")
    model = keras.Sequential([keras.Input(SIZES[:1]), *layers])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss)
    return treadle.keras.accelerate(model, treadle.Plan(BATCH, compile=mode))


def fit(mode: str) -> turns.Train:
    model = keras_model("sparse_categorical_crossentropy", mode)
    x, y = map(np.concatenate, data(ROUND))
    return warmed(lambda updates: model.fit(x[: updates * BATCH], y[: updates * BATCH], verbose=0), mode)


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
    runner = popart.TrainingSession(
        builder.getModelProto(),
        popart.DataFlow(BATCHES_PER_STEP, [loss]),
        loss,
        popart.SGD({"defaultLearningRate": (0.01, False), "defaultMomentum": (0.9, True)}),
        popart.DeviceManager().createCpuDevice(),
        userOptions=popart.SessionOptions(compile=mode),
    )
    runner.prepareDevice()
    runner.weightsFromHost()
    stepio = popart.PyStepIO(
        dict(zip((images, labels), data(BATCHES_PER_STEP), strict=True)), runner.initAnchorArrays()
    )

    def train(updates: int) -> None:
        for _ in range(-(-updates // BATCHES_PER_STEP)):
            runner.run(stepio)

    return warmed(train, mode)


def plain_pytorch() -> turns.Train:
    import torch
    import torch.nn.functional as F

    model, optimizer, batches = torch_parts()

    def train(updates: int) -> None:
        losses = []
        for x, y in batches[:updates]:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        torch.stack(losses).numpy()

    return train


FRONT_ENDS = {"Trainer": trainer, "Keras": fit, "PopART": session}


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--uncompiled", action="store_true", help='also with compile="off", which takes minutes')
    arguments = parser.parse_args()
    contenders = {name: partial(make, "auto") for name, make in FRONT_ENDS.items()}
    if arguments.uncompiled:
        contenders |= {f"{name}, not compiled": partial(make, "off") for name, make in FRONT_ENDS.items()}
    contenders[BASELINE] = plain_pytorch
    turns.compare(
        "32-64-10 MLP", contenders, baseline=BASELINE, batch=BATCH, updates_per_round=ROUND, rounds=arguments.rounds
    )


if __name__ == "__main__":
    main()
