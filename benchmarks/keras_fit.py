"""`fit` on the engine against stock Keras on torch: python -m benchmarks.keras_fit

Both sides get the same model, optimizer, metric and arrays, and the default allocator. A round is one `fit`.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import turns
from treadle import Plan

BASELINE = "stock, float32"
BATCH = 128


def fit(plan: Plan | None = None, policy: str = "float32") -> turns.Train:
    import keras

    from treadle.keras import accelerate
    from treadle.vision.models import ModelFactory

    keras.config.set_dtype_policy(policy)
    model, optimizer = ModelFactory.create_model("cifar_resnet20"), keras.optimizers.SGD(0.01, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    if plan is not None:
        accelerate(model, plan)
    random = np.random.default_rng(0)
    x, y = random.standard_normal((BATCH, *model.input_shape[1:]), np.float32), random.integers(0, 10, BATCH)

    def train(updates: int) -> Any:
        return model.fit(np.concatenate([x] * updates), np.tile(y, updates), batch_size=BATCH, verbose=0)

    return train


def main() -> None:
    rounds = turns.parser(__doc__).parse_args().rounds
    compare = partial(turns.compare, "cifar_resnet20", batch=BATCH, updates_per_round=8, rounds=rounds)
    bf16, float32 = (partial(fit, Plan(BATCH, precision=precision, compile="on")) for precision in ("bf16.32", "32.32"))
    compare({"treadle, bf16": bf16, "treadle, float32": float32, BASELINE: fit}, baseline=BASELINE)
    compare({"treadle, bf16": bf16, "stock, bf16": partial(fit, policy="mixed_bfloat16")}, baseline="stock, bf16")


if __name__ == "__main__":
    main()
