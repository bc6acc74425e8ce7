"""One small ONNX classifier, trained briefly for each task and exported. An ONNX run exports without tracing."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import treadle

LABEL_COLUMNS = {"single-label": "colour", "multi-label": "red,green", "regression": "grade"}


def write_network(path):
    """Two convolutions with batch norm and ReLU, pooling and a head."""
    generator, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for n, (outputs, inputs) in enumerate([(32, 3), (64, 32)]):
        weights[f"kernel{n}"] = generator.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, 3, 3))
        norm = {f"{name}{n}": generator.uniform(0.5, 1, outputs) for name in ("scale", "shift", "mean", "variance")}
        weights |= norm
        nodes += [
            helper.make_node("Conv", [x, f"kernel{n}"], [f"conv{n}"]),
            helper.make_node("BatchNormalization", [f"conv{n}", *norm], [f"norm{n}"]),
            helper.make_node("Relu", [f"norm{n}"], [x := f"relu{n}"]),
        ]
    weights |= {"head": generator.normal(0, 0.1, (64, 7)), "bias": np.zeros(7)}
    nodes += [
        helper.make_node("GlobalAveragePool", [x], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("Gemm", ["features", "head", "bias"], ["y"]),
    ]
    nodes[-1].doc_string = f"{path}(12): forward"  # Where PyTorch's exporters leave stack traces.
    nodes[-1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=nodes[-1].doc_string)
    shapes = {"x": ["batch", 3, 8, 8], "y": ["batch", 7]}
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in shapes.items()]
    stored = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "small", *values, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def write_data(folder, count=90):
    generator, rows = np.random.default_rng(0), ["path,colour,red,green,grade"]
    folder.mkdir()
    for n, colour in enumerate(generator.uniform(40, 215, (count, 3))):
        Image.fromarray((colour + generator.uniform(-40, 40, (8, 8, 3))).astype(np.uint8)).save(folder / f"{n}.png")
        rows.append(f"{n}.png,{'rgb'[colour.argmax()]},{colour[0] > 128:d},{colour[1] > 128:d},{colour[2] // 50:.0f}")
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("shipping")
    write_network(root / "start.onnx")
    write_data(root / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.vision.data.cache.folder", lambda: root / "cache")
        yield root


@pytest.fixture(scope="package")
def train(root):
    """Returns a function that trains a run of that name, once."""

    def train(name, task="single-label", **flags):
        options = {"model_name": str(root / "start.onnx"), "task": task, "label_column": LABEL_COLUMNS[task]}
        options |= {"epochs": 2, "batch_size": 16, "precision": "32.32", "compile": "off", "validation_split": 0.3}
        if not (root / name).exists():
            treadle.train(flags.pop("data", root / "data/labels.csv"), run_dir=root / name, **options | flags)
        return root / name

    return train


@pytest.fixture(scope="package", params=LABEL_COLUMNS)
def run(request, train):
    return train(request.param, request.param)


@pytest.fixture(scope="package")
def exported(run):
    return treadle.load(run).export(run.with_suffix(".onnx"))
