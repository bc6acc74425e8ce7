"""Writes the results of the expressions and programs as JSON. The same code runs on TensorFlow and on treadle.

To regenerate results.json, in Python 3.9 with tensorflow-cpu 2.6.5, keras 2.6.0 and tensorflow-addons 0.14:

    python tests/compat/recorded tests/compat/recorded/results.json
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import expressions
import numpy as np
import programs
import tensorflow as tf


def to_json(value):
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in sorted(value.items())}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, (int, float, str)):
        return value
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    values = [float(f"{item:.7g}") if array.dtype.kind == "f" else item for item in array.ravel().tolist()]
    return [f"{array.dtype}{list(array.shape)}", *values]


def result(case):
    tf.random.set_seed(1)
    try:
        return to_json(case())
    except Exception:
        return {"error": traceback.format_exc()}


def in_a_scope(case):
    from tensorflow.python import ipu

    with ipu.ipu_strategy.IPUStrategy().scope():
        return case()


cases = {line: partial(expressions.evaluate, line) for line in expressions.LINES}
cases.update({name[5:]: case for name, case in vars(programs).items() if name.startswith("case_")})
if "--scope" in sys.argv:
    cases = {name: partial(in_a_scope, case) for name, case in cases.items() if name not in expressions.LINES}
lines = [f"{json.dumps(name)}: {json.dumps(result(case), separators=(',', ':'))}" for name, case in cases.items()]
Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
