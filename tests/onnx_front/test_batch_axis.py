"""A fixed first axis is lifted only if the graph shows that it is a batch."""

import io
import itertools
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import treadle
from tests.onnx_front.cases import arrays, cases_by_operator
from tests.onnx_front.exports import Cnn, Recurrent, Transformer, export
from tests.onnx_front.models import model_of, normal, runtime
from treadle.errors import DimensionError, InputError
from treadle.onnx import Backend, load

node = helper.make_node


class Net(nn.Module):
    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.ParameterList(parts)

    def forward(self, x):
        return self.run(x, *self.parts)


def exported(net, *shape):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.randn(shape),), file, dynamo=False, input_names=["x"])
    return onnx.load_from_string(file.getvalue())


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, 0)


TIME_MAJOR = {
    "lstm": lambda: Net(lambda x, rnn: rnn(x)[0], nn.LSTM(4, 4)),
    "gru after a linear layer": lambda: Net(lambda x, a, b: b(a(x).tanh())[0], nn.Linear(4, 4), nn.GRU(4, 4)),
    "transformer": lambda: Net(lambda x, layer: layer(x), encoder()),
    "cumulative sum": lambda: Net(lambda x: x.cumsum(0)),
}
DEPENDENT = TIME_MAJOR | {
    "learned positions, all zero": lambda: Net(torch.add, nn.Parameter(torch.zeros(3, 1, 4))),
    "fixed positions": lambda: Net(lambda x: x + torch.arange(3.0)[:, None, None]),
    "convolution": lambda: Net(lambda x, conv: conv(x.permute(1, 2, 0)).permute(2, 0, 1), nn.Conv1d(4, 4, 3, 1, 1)),
    "comparison with the maximum": lambda: Net(lambda x: x * (x == x.amax(0))),
    "reversal": lambda: Net(lambda x: x.flip(0)),
    "shift": lambda: Net(lambda x: torch.cat([x[:1], x[:-1]])),
    "transposition": lambda: Net(lambda x: x.transpose(0, 1)),
    "reshape across samples": lambda: Net(lambda x: x.reshape(4, 9).softmax(1).reshape(3, 3, 4)),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_a_first_axis_that_is_no_batch_is_refused_at_any_other_length(kind):
    net = DEPENDENT[kind]().eval()
    model, x = exported(net, 3, 3, 4), torch.randn(6, 3, 4)
    torch.testing.assert_close(load(model)(x[:3]), net(x[:3]))
    for length in (2, 6):
        with pytest.raises(DimensionError, match=r"first axis of 'x' at 3.*lift=True.*treadle train"):
            load(model)(x[:length])
    torch.testing.assert_close(load(model, lift=True)(x), torch.cat([net(x[:3]), net(x[3:])]))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", TIME_MAJOR)
def test_a_sequence_of_length_1_is_no_batch(kind, batch):
    with pytest.raises(DimensionError, match=r"first axis of 'x' at 1.*lift=True"):
        load(exported(TIME_MAJOR[kind](), 1, batch, 4))(torch.randn(5, batch, 4))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", [Cnn, Recurrent, Transformer])
def test_a_batch_is_lifted_in_silence(kind, size, warned):
    net = kind()
    module, x = load(export(net, size, training=False)), net.sample(7)
    before = torch.get_rng_state()
    torch.testing.assert_close(module(x), net.eval()(x))
    assert not warned()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_may_lie_on_any_axis_inside_the_graph(size):
    net = Net(lambda x, a, b: b(a(x.transpose(0, 1))[0]).transpose(0, 1), nn.GRU(4, 4), encoder()).eval()
    x = torch.randn(5, 2, 4)
    torch.testing.assert_close(load(exported(net, size, 2, 4))(x), net(x))


def running_sum(axis, size):
    scalar = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("sum", "row", "new", "out")]
    body = [node("Add", ["sum", "row"], ["new"]), node("Identity", ["new"], ["out"])]
    options = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
    scan = node(
        "Scan", ["zero", "x"], ["last", "y"], body=helper.make_graph(body, "", scalar[:2], scalar[2:]), **options
    )
    return model_of([scan], {"x": [size, size]}, ["y"], {"zero": np.zeros(size, np.float32)})


@pytest.mark.parametrize("size", [1, 2])
def test_the_axis_is_followed_through_a_scan(size):
    x = normal(5, size)
    np.testing.assert_allclose(load(running_sum(1, size))(x), x.cumsum(1), atol=1e-6)
    with pytest.raises(DimensionError, match=r"Scan.*works along it"):
        load(running_sum(0, size))(x)


def test_training_is_refused_before_any_weight_changes():
    module = load(exported(TIME_MAJOR["lstm"](), 3, 2, 4))
    before = [weight.clone() for weight in module.parameters()]
    trainer = treadle.Trainer(module, nn.MSELoss(), torch.optim.SGD(module.parameters(), 1), treadle.Plan(6))
    with pytest.raises(DimensionError, match=r"LSTM\) works along it"):
        trainer.run([(torch.randn(6, 2, 4), torch.randn(6, 2, 4))])
    assert all(map(torch.equal, before, module.parameters()))


def test_lift_false_keeps_the_files_size():
    model = model_of([node("Relu", ["x"], ["y"])], {"x": [1, 3]}, ["y"])
    with pytest.raises(DimensionError, match=r"declares \[1, 3\].*lift=False"):
        load(model, lift=False)(normal(2, 3))
    with pytest.raises(InputError, match="lift='no' is not valid"):
        load(model, lift="no")


def reshaped_to_one(last, shape, **tensors):
    nodes = [node("Tanh", ["x"], ["h"]), node("Reshape", ["h", "shape"], ["one"]), *last]
    return model_of(nodes, {"x": ["n", 3]}, ["y"], {"shape": shape, **tensors})


@pytest.mark.parametrize("output", ["y", "one"])
def test_a_symbolic_time_axis_that_a_reshape_gives_a_batch_of_1_runs_as_declared(output):
    pooled = node("ReduceMean", ["one"], ["y"], axes=[1], keepdims=0)
    model, x = reshaped_to_one([pooled], [1, -1, 3]), normal(5, 3)
    expected = runtime(model, {"x": x})[0] if output == "y" else np.tanh(x)[None]
    np.testing.assert_allclose(load(model, outputs=output)(x), expected, atol=1e-6, strict=True)


def test_a_symbolic_size_is_lifted_if_the_outputs_contradict_their_declaration():
    model, x = reshaped_to_one([node("Softmax", ["one"], ["y"])], [1, -1]), normal(5, 3)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 3]))
    torch.testing.assert_close(load(model)(x), torch.tensor(x).tanh().softmax(1))


def test_a_symbolic_time_axis_that_a_reshape_fixes_at_1_is_refused():
    steps = [node("Unsqueeze", ["one", "axes"], ["steps"]), node("LSTM", ["steps", "w", "r"], ["y"], hidden_size=2)]
    model = reshaped_to_one(steps, [1, 3], axes=[1], w=normal(1, 8, 3), r=normal(1, 8, 2))
    with pytest.raises(DimensionError, match="lift=True"):
        load(model)(normal(5, 3))


def test_a_reshape_that_the_rest_of_the_file_cannot_explain_needs_an_answer():
    model, x = reshaped_to_one([node("Fancy", ["one"], ["y"])], [1, -1]), normal(5, 3)
    with pytest.raises(DimensionError, match=r"Reshape.*lift=True.*lift=False"):
        load(model, outputs="one")(x)
    assert [load(model, outputs="one", lift=lift)(x).shape for lift in (True, False)] == [(5, 3), (1, 15)]


def with_axes_first(case, source, target):
    """Return a case's model with one input, whose axis `source` comes first, as does the output's axis `target`."""
    (x, *others), (y, *_) = map(arrays, case.data_sets[0])
    graph, x = case.model.graph, np.moveaxis(x, source, 0)
    into = np.argsort([source, *np.delete(range(x.ndim), source)]).tolist()
    out_of = [target, *np.delete(range(y.ndim), target).tolist()]
    nodes = [node("Transpose", ["in"], [graph.input[0].name], perm=into), *graph.node]
    nodes.append(node("Transpose", [graph.output[0].name], ["out"], perm=out_of))
    constants = dict(zip([value.name for value in graph.input[1:]], others, strict=True))
    return model_of(nodes, {"in": x}, ["out"], constants, case.model.opset_import[0].version), x


@pytest.mark.long
def test_whatever_is_lifted_among_onnxs_own_cases_treats_each_sample_alone():
    lifted = set()
    for name, cases in cases_by_operator().items():
        for case in cases[:: len(cases) // 12 + 1] if name not in ("Bernoulli", "Dropout", "RandomUniformLike") else ():
            inputs, (y, *_) = map(arrays, case.data_sets[0])
            shape = np.shape(inputs[0]) if inputs and "training_mode" not in case.name else ()
            for (source, size), (target, length) in itertools.product(enumerate(shape), enumerate(np.shape(y))):
                if not (1 < size == length < 9 and np.size(y)):
                    continue
                model, x = with_axes_first(case, source, target)
                # Each sample moves, and one of them replaces another.
                order = [size - 1, *range(size - 1), size - 1]
                try:
                    ours = load(model).eval()(x[order]).detach()
                except InputError:
                    continue
                lifted.add(name)
                np.testing.assert_allclose(ours, Backend.run_model(model, [x])[0][order], 2e-3, 2e-3, err_msg=case.name)
    assert len(lifted) > 110
