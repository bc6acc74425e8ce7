"""`fit` on the engine against stock Keras on torch: python -m benchmarks.keras_fit

Both sides get the same model, optimizer, metric and arrays, and the default allocator. A round is one `fit`.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import turns
from treadle import Plan

PEER = "stock, float32"
RESNET_BATCH, MLP_BATCH = 128, 16


def fit(name: str, batch: int, plan: Plan | None = None, policy: str = "float32") -> turns.Train:
    import keras

    from treadle.keras import accelerate
    from treadle.vision.models import ModelFactory

    keras.config.set_dtype_policy(policy)
    if name == "MLP":
        layers = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
        model, optimizer = keras.Sequential([keras.Input((32,)), *layers]), keras.optimizers.Adam()
    else:
        model, optimizer = ModelFactory.create_model(name), keras.optimizers.SGD(0.01, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    if plan is not None:
        accelerate(model, plan)
    random = np.random.default_rng(0)
    x, y = random.standard_normal((batch, *model.input_shape[1:]), np.float32), random.integers(0, 10, batch)

    def train(updates: int) -> Any:
        return model.fit(np.concatenate([x] * updates), np.tile(y, updates), batch_size=batch, verbose=0)

    return train


def main() -> None:
    parser = turns.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=["cifar_resnet20", "MLP"], default=["cifar_resnet20", "MLP"])
    arguments = parser.parse_args()
    if "cifar_resnet20" in arguments.models:
        compare = partial(
            turns.compare, "cifar_resnet20", batch=RESNET_BATCH, updates_per_round=8, rounds=arguments.rounds
        )
        stock = partial(fit, "cifar_resnet20", RESNET_BATCH)
        half, full = (partial(stock, Plan(RESNET_BATCH, precision=p, compile="on")) for p in ("bf16.32", "32.32"))
        compare({"treadle, bf16": half, "treadle, float32": full, PEER: stock}, peer=PEER)
        compare({"treadle, bf16": half, "stock, bf16": partial(stock, policy="mixed_bfloat16")}, peer="stock, bf16")
    if "MLP" in arguments.models:
        stock = partial(fit, "MLP", MLP_BATCH)
        compiled, plain = (partial(stock, Plan(MLP_BATCH, compile=mode)) for mode in ("on", "off"))
        contenders = {"treadle, compiled": compiled, "treadle, not compiled": plain, PEER: stock}
        turns.compare(
            "32-64-10 MLP", contenders, peer=PEER, batch=MLP_BATCH, updates_per_round=1000, rounds=arguments.rounds
        )


if __name__ == "__main__":
    main()
