import importlib
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import treadle
from treadle import ipu
from treadle.compat.ops.symbolic import _FUNCTIONS


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from tensorflow.python import ipu; it = ipu.config.IPUConfig", ipu.config.IPUConfig),
        ("import tensorflow.python.ipu.config as c; it = c.IPUConfig", ipu.config.IPUConfig),
        ("from tensorflow.python.ipu.ipu_strategy import IPUStrategyV1 as it", ipu.ipu_strategy.IPUStrategy),
        ("from tensorflow.python.ipu import utils; it = utils.reset_ipu_seed", ipu.utils.reset_ipu_seed),
        ("from tensorflow.python.ipu import pipelining_ops as p; it = p.PipelineSchedule", ipu.PipelineSchedule),
        ("from tensorflow.python.ipu.pipelining_ops import RecomputationMode as it", ipu.RecomputationMode),
        ("from tensorflow.python.ipu.ops import pipelining_ops as p; it = p.PipelineSchedule", ipu.PipelineSchedule),
        ("from tensorflow.python import ipu; it = ipu.keras.PipelineStage", ipu.PipelineStage),
        ("from keras.ipu import PipelineStage as it", ipu.PipelineStage),
        ("from tensorflow.keras.ipu.optimizers import ALSOptimizer as it", ipu.ALSOptimizer),
        ("import tensorflow.keras as it", keras),
        ("import tensorflow.keras.backend as it", keras.backend),
        ("from tensorflow.python.keras.layers import Dense as it", keras.layers.Dense),
        ("from tensorflow.python.keras.engine.input_layer import Input as it", keras.Input),
        ("from tensorflow.python.keras.optimizer_v2.adam import Adam as it", keras.optimizers.Adam),
        ("from tensorflow.keras.datasets import mnist as it", keras.datasets.mnist),
        ("from tensorflow.keras.layers.experimental import preprocessing as p; it = p.Resizing", keras.layers.Resizing),
        ("from custom_exceptions import DimensionError as it", treadle.DimensionError),
    ],
)
def test_each_import_path_resolves_to_the_real_object(statement, expected):
    names = {}
    exec(statement, names)
    assert names["it"] is expected


@pytest.mark.parametrize(
    ("statement", "error", "name"),
    [
        ("tf.Session", AttributeError, "tensorflow.Session"),
        ("tf.compat.v1", AttributeError, r"tensorflow.compat is not provided by `treadle run`\."),
        ("tf.reduce_men", AttributeError, "did you mean reduce_mean"),
        ("tf.nn.conv2d", AttributeError, "tensorflow.nn.conv2d"),
        ("tf.keras.layers.LocallyConnected2D", AttributeError, "keras.layers.LocallyConnected2D"),
        ("tf.data.Dataset.list_files", AttributeError, "Dataset.list_files"),
        ("tf.data.Dataset.range(1).window", AttributeError, "Dataset.window"),
        ("import tensorflow.compat.v1", ImportError, "tensorflow.compat"),
        ("from tensorflow.python.ipu import ipu_estimator", ImportError, "tensorflow.python.ipu.ipu_estimator"),
        ("from tensorflow.python.ipu.config import Nothing", ImportError, "ipu.config.Nothing"),
        ("from tensorflow.keras.layers import DenseFeatures", ImportError, "keras.layers.DenseFeatures"),
        ("from tensorflow_addons.optimizers import Lookahead", ImportError, "optimizers.Lookahead"),
        ("from ipu_tensorflow_addons.keras.layers import CTCLoss", ImportError, "layers.CTCLoss"),
        ("tf.constant('text')", ValueError, "string"),
    ],
)
def test_an_unsupported_name_raises_an_error_that_points_to_the_porting_guide(statement, error, name):
    with pytest.raises(error, match=f"{name}.*docs/porting.md"):
        exec(statement, {"tf": tf})


def test_importing_an_alias_keeps_the_real_modules_spec():
    assert importlib.import_module("tensorflow.keras.layers").__spec__.name == "keras.layers"
    assert importlib.util.find_spec("tensorflow").name == "tensorflow"


def test_every_operation_is_compared_with_tensorflow():
    recorded = Path(__file__).parent.parent / "recorded"
    text = (recorded / "results.json").read_text() + (recorded / "programs.py").read_text()
    called = set(re.findall(r"tf\.(?:\w+\.)?(\w+)\(", text))
    assert {name.rpartition(".")[2] for name in _FUNCTIONS} <= called


def test_poparts_test_helper_gives_a_device():
    import test_util

    with test_util.create_test_device(4) as device:
        assert (device.numIpus, test_util.ipu_available(4)) == (4, True)
