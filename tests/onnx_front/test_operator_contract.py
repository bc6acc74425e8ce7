"""What training needs of every operator, checked on ONNX's own cases for it and on examples made here."""

import functools

import numpy as np
import onnx
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.onnx_front.cases import as_function, cases_by_operator, written
from tests.onnx_front.models import normal, one_node
from treadle.onnx.parse import parse
from treadle.onnx.registry import OLDEST_OPSET, OPERATORS, find
from treadle.onnx.values import Stacked

NEWEST = onnx.defs.onnx_opset_version()
SCHEMAS = {s.name: s for s in onnx.defs.get_all_schemas() if not s.domain}
EXPANDED = {
    name
    for name, schema in SCHEMAS.items()
    if ("", name) not in OPERATORS and (schema.has_function or schema.has_context_dependent_function)
}
WITH_CASES = sorted(({name for domain, name in OPERATORS if not domain} | EXPANDED) & cases_by_operator().keys())
# Their output shapes or trip counts depend on the values, so they can be neither traced nor vmapped.
VALUE_DEPENDENT = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Range", "Unique"}
MAX_ELEMENTS = 20_000
# These make a window from a size, pack or quantize, so they have no gradient.
EXPANDED_WITHOUT_GRADIENT = {"BlackmanWindow", "DynamicQuantizeLinear", "HammingWindow", "HannWindow", "Pack", "Unpack"}
DIFFERENTIABLE = {
    f"{name}-{version.since}": (name, version)
    for (domain, name), versions in OPERATORS.items()
    for version in versions
    if version.differentiable and not domain
} | {name: (name, None) for name in EXPANDED - EXPANDED_WITHOUT_GRADIENT}


def recurrent(name, gates, *more, **attributes):
    inputs = normal(3, 2, 4), normal(2, 2 * gates, 4), normal(2, 2 * gates, 2), normal(2, 4 * gates), *more
    return one_node(name, 14, *inputs, outputs=2, hidden_size=2, direction="bidirectional", **attributes)


X, W, IMAGE, STATE, LENGTHS = normal(3, 4), normal(4), normal(2, 2, 3, 3), normal(2, 2, 2), np.int32([3, 2])
STEP = "body = b (float[4] s, float[4] r) => (float[4] t, float[4] u) { m = Mul(s, w) t = Add(m, r) u = Tanh(t) }"
BRANCHES = "then_branch = t () => (float o) { o = Mul(x, w) }, else_branch = e () => (float o) { o = Div(w, x) }"
LOOP = """
    y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[3,4] s) => (bool d, float[3,4] t, float[4] u) {
        d = Identity(c) t = Mul(s, w) u = Gather(t, i)
    }>"""
SEQUENCES = """
    none = SequenceEmpty() rows = SplitToSequence <keepdims = 0> (x) row = SequenceAt(rows, n)
    one = SequenceInsert(none, row) pair = SequenceConstruct(w, row) other = SequenceErase(pair)
    products = SequenceMap(one, other) <body = b (float[4] p, float[4] q) => (float[4] r) { r = Mul(p, q) }>
    joined = ConcatFromSequence <axis = 0> (products) maybe = Optional(joined) y = OptionalGetElement(maybe)"""
# Examples that ONNX's cases lack, each with the operators that it covers. Each must yield a gradient to check.
EXTRA_EXAMPLES = [
    ("Cast", one_node("Cast", 13, X, to=onnx.TensorProto.DOUBLE)),
    ("CastLike", one_node("CastLike", 15, X, W)),
    ("Trilu", one_node("Trilu", 14, X, np.int64(1))),
    ("Sub", one_node("Sub", 6, X, normal(3), broadcast=1, axis=0)),
    ("PRelu", one_node("PRelu", 6, IMAGE, normal(2))),
    ("Softmax", one_node("Softmax", 11, IMAGE)),
    ("LogSoftmax", one_node("LogSoftmax", 11, IMAGE)),
    ("Dropout", one_node("Dropout", 7, X, outputs=2)),
    ("Dropout", one_node("Dropout", 13, X, np.float32(0.3), True)),
    ("BatchNormalization", one_node("BatchNormalization", 7, IMAGE, *[np.abs(IMAGE[0])] * 4, spatial=0)),
    ("Upsample", one_node("Upsample", 6, IMAGE, height_scale=2.0, width_scale=1.5, mode="bilinear")),
    ("Resize", one_node("Resize", 10, IMAGE, np.float32([1, 1, 0.7, 2]), mode="linear")),
    ("GlobalLpPool", one_node("GlobalLpPool", 7, IMAGE, p=3)),
    ("RNN", recurrent("RNN", 1, None, STATE)),
    ("RNN", recurrent("RNN", 1, LENGTHS, STATE, activations=["Softsign", "Elu"])),
    ("GRU", recurrent("GRU", 3, None, STATE, linear_before_reset=1)),
    ("GRU", recurrent("GRU", 3, LENGTHS, STATE, linear_before_reset=1)),
    ("GRU", recurrent("GRU", 3, None, STATE)),
    ("LSTM", recurrent("LSTM", 4, None, STATE, STATE)),
    ("LSTM", recurrent("LSTM", 4, LENGTHS, STATE, STATE, normal(2, 6), clip=2.0)),
    ("LSTM", recurrent("LSTM", 4, input_forget=1)),
    *(("If", written(f"y = If(c) <{BRANCHES}>", x=X, w=W, c=c)) for c in (False, True)),
    ("Loop", written(LOOP, outputs="y z", x=X, w=W, n=3)),
    ("Scan", written(f"y, z = Scan(w, x) <num_scan_inputs = 1, {STEP}>", 9, "y z", x=X, w=W)),
    ("Scan", written(f'y, z = Scan("", h, x) <num_scan_inputs = 1, {STEP}>', 8, "y z", x=normal(3, 2, 4), h=X, w=W)),
    (
        "SequenceEmpty SplitToSequence SequenceAt SequenceInsert SequenceConstruct SequenceErase SequenceMap "
        "ConcatFromSequence Optional OptionalGetElement",
        written(SEQUENCES, x=X, w=W, n=1),
    ),
]


@functools.cache
def examples(name, most):
    """Up to `most` of the operator's cases that are small, spread over all that it has."""
    cases = [(case.model, case.data_sets[0][0]) for case in cases_by_operator().get(name, ())]
    small = [case for case in cases if sum(np.size(x) for x in case[1]) <= MAX_ELEMENTS] or cases
    return small[:: -(-len(small) // most) or 1]


def is_random(name):
    return name == "Bernoulli" or (name not in EXPANDED and find("", name, NEWEST).random)


@pytest.mark.parametrize("name", sorted(name for domain, name in OPERATORS if not domain))
def test_takes_every_attribute_of_every_opset(name):
    for opset in range(OLDEST_OPSET, NEWEST + 1):
        if onnx.defs.has(name, opset):
            assert onnx.defs.get_schema(name, opset).attributes.keys() <= find("", name, opset).attributes.keys(), opset


def check_gradients(name, model, inputs, training):
    """Return False for an example that cannot show a gradient, such as one of integers or infinities."""
    function, operands = as_function(model, inputs, torch.float64)
    if not all(x.isfinite().all() and x.numel() for x in operands):
        return False
    # The cases sit on ties and kinks on purpose, where finite differences fail. A little noise moves them off.
    perturbed = [(x + 0.01 * torch.rand_like(x)).requires_grad_() if x.is_floating_point() else x for x in operands]
    # Running statistics are state, so no gradient flows to or from them.
    stateful = name == "BatchNormalization"
    perturbed[3:] = [x.detach() if stateful else x for x in perturbed[3:]]

    def joined(*values):
        """Concatenate the outputs, because gradcheck would silently skip a detached one."""
        torch.default_generator.manual_seed(0)
        results = function(*values, training=training)[: 1 if stateful else None]
        floats = [y.reshape(-1) for y in results if torch.is_tensor(y) and y.is_floating_point()]
        return torch.cat([torch.zeros(0, dtype=torch.float64), *floats])

    result = joined(*perturbed)
    if not (any(x.requires_grad for x in perturbed) and result.numel() and result.isfinite().all()):
        return False
    assert torch.autograd.gradcheck(joined, perturbed, fast_mode=True, check_undefined_grad=False)
    return result.requires_grad


@pytest.mark.parametrize("label", sorted(DIFFERENTIABLE))
def test_gradients_match_finite_differences(label):
    name, version = DIFFERENTIABLE[label]

    def reaches(model):
        return any(node.op_type == name and node.operator is version for node in parse(model)[0].walk())

    extra = [
        (model, inputs.values())
        for names, (model, inputs) in EXTRA_EXAMPLES
        if name in names.split() and reaches(model)
    ]
    given = [case for case in examples(name, 8) if reaches(case[0])]
    for training in (False, True) if version and "training" in version.injected else (None,):
        assert all(check_gradients(name, *example, training) for example in extra)
        checked = [check_gradients(name, *case, training) for case in given]
        assert extra or any(checked), f"{label} needs an example in MADE"


def test_only_expanded_operators_are_listed_as_without_gradient():
    assert EXPANDED_WITHOUT_GRADIENT <= EXPANDED


def test_a_loop_of_static_length_traces_and_vmaps():
    model, inputs = written(LOOP, outputs="y z", x=X, w=W, n=3)
    check_tracing(model, inputs.values())
    check_vmap(model, inputs.values())


def check_tracing(model, inputs):
    function, operands = as_function(model, inputs)
    # As in the engine's traces, a constant may be a real tensor.
    graph = make_fx(lambda *values: function(*values), tracing_mode="fake", _allow_non_fake_inputs=True)(*operands)
    torch.default_generator.manual_seed(0)
    expected = function(*operands)
    torch.default_generator.manual_seed(0)
    torch.testing.assert_close(graph(*operands), expected, equal_nan=True)


def check_vmap(model, inputs):
    function, operands = as_function(model, inputs)
    if not operands:
        return
    first, *rest = operands
    batches = [first, first.flip(list(range(first.ndim)))]
    results = function(Stacked(torch.stack(batches)), *rest, chunks=2, training=False)
    for index, batch in enumerate(batches):
        ours = [y.tensor[index] if isinstance(y, Stacked) else y for y in results]
        torch.testing.assert_close(ours, function(batch, *rest, training=False), equal_nan=True)


@pytest.mark.parametrize("name", sorted(set(WITH_CASES) - VALUE_DEPENDENT))
def test_traces_with_fake_tensors(name):
    check_tracing(*examples(name, 2)[-1])


@pytest.mark.parametrize("name", sorted(name for name in set(WITH_CASES) - VALUE_DEPENDENT if not is_random(name)))
def test_vmaps_over_the_chunks_of_a_lifted_batch(name):
    for example in examples(name, 4):
        check_vmap(*example)
