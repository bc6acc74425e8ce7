"""Each aiGraphcore operator against a formula in torch, in value and gradient."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import popart
from popart import ReductionType, ScatterReduction
from popart.graphcore import SIGNATURES
from tests.popart_front.sessions import run, session_for

GRADIENT = popart.reservedGradientPrefix()
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def integers(values, dtype=np.int32):
    return np.array(values, dtype)


def built(method, arrays, *values, **named):
    builder = popart.Builder()
    ids = [builder.addInputTensor(popart.TensorInfo(array)) for array in arrays]
    outputs = getattr(builder.aiGraphcore, method)(ids, *values, **named)
    return builder, dict(zip(ids, arrays, strict=True)), outputs if isinstance(outputs, list) else [outputs]


def infer(method, arrays, *values, **named):
    builder, feeds, outputs = built(method, arrays, *values, **named)
    return run(session_for(builder, outputs), feeds)[outputs[0]]


def check(builder, feeds, outputs, oracle, tolerance=1e-4):
    """The loss weighs each element differently, so that a misplaced gradient shows."""
    tensors = [
        torch.tensor(x, requires_grad=True) if x.dtype.kind == "f" else torch.tensor(x).long() for x in feeds.values()
    ]
    wanted = oracle(*tensors)
    wanted = wanted if isinstance(wanted, tuple) else (wanted,)
    weights = RANDOM.normal(size=wanted[0].shape).astype(builder.getTensorDtypeString(outputs[0]))
    (wanted[0] * torch.tensor(weights)).sum().backward()
    expected = dict(zip(outputs, wanted, strict=True))
    for name, tensor in expected.items():
        assert builder.getTensorShape(name) == list(tensor.shape)
        builder.addOutputTensor(name)
    expected |= {GRADIENT + name: x.grad for name, x in zip(feeds, tensors, strict=True) if x.grad is not None}
    weighted = builder.aiOnnx.mul([outputs[0], builder.aiOnnx.constant(weights)])
    loss = builder.aiGraphcore.identityloss([weighted], ReductionType.Sum)
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    found = run(session_for(builder, list(expected), loss), feeds)
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape
        np.testing.assert_allclose(found[name], tensor.detach().numpy(), tolerance, tolerance, err_msg=name)


def group_norm(x, scale, shift):
    variance, mean = torch.var_mean(x.reshape(len(x) * 2, -1), 1, correction=0)
    return F.group_norm(x, 2, scale, shift, 0.01), mean, (variance + 0.01).rsqrt()


def median_of_outer_axes(x):
    ordered, places = x.transpose(0, 1).reshape(3, 8).sort()
    return ordered[:, 3], places[:, 3]


X, Y, CUBE = floats(3, 4), floats(3, 4), floats(2, 3, 4)
P, LABELS = torch.tensor(X).softmax(1).numpy(), integers([2, 0, 3], np.uint32)
AT, REGION = integers([1], np.uint32), (np.array([1]), [np.int64(2)])
GROUPS = integers([1, 0, 1, 1])
CASES = [
    ("atan2", [X, floats(4)], (), torch.atan2),
    ("depthtospace", [floats(1, 8, 2, 3)], (2, "CRD"), lambda x: F.pixel_shuffle(x, 2)),
    ("dynamicadd", [X, AT, floats(3, 2)], REGION, lambda x, _, part: x + F.pad(part, (1, 1))),
    ("dynamicslice", [X, AT], (*REGION, True), lambda x, _: x[:, 1:3]),
    ("dynamicslice", [CUBE, integers([2, 1])], ([2, 0], [2, 1]), lambda x, _: x[1:, :, 2:]),
    ("dynamicupdate", [X, AT, floats(3, 2)], REGION, lambda x, _, part: torch.cat([x[:, :1], part, x[:, 3:]], 1)),
    ("dynamiczero", [X, AT], REGION, lambda x, _: x * torch.tensor([1, 0, 0, 1])),
    ("expm1", [X], (), lambda x: x.exp() - 1),
    ("fmod", [5 * X, Y], (), lambda a, b: a - b * (a / b).trunc()),
    ("gelu", [X], (), lambda x: x / 2 * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    ("geluerf", [X], (), lambda x: x / 2 * (1 + torch.erf(x / 2**0.5))),
    ("groupedgather", [X, integers([3, 3, 0])], (1,), lambda x, i: x[:, i]),
    ("groupedgather", [CUBE, integers([[2, 2], [0, 1]])], (1, 2), lambda x, i: torch.stack([x[0, i[0]], x[1, i[1]]])),
    ("groupnormalization", [floats(2, 6, 3), floats(6), floats(6)], (np.int32(2), 0.01), group_norm),
    ("groupnormalization", [floats(3, 6), floats(6), floats(6)], (2, 0.01), group_norm),
    ("identityloss", [X], (), torch.mean),
    ("identityloss", [X], (ReductionType.NoReduction,), lambda x: x),
    ("incrementmod", [abs(X)], (2, 3), lambda x: (x + 2).fmod(3)),
    ("l1loss", [X], (np.float32(0.3),), lambda x: 0.3 * x.abs().mean()),
    ("l1loss", [X], (2, ReductionType.Sum, "name"), lambda x: 2 * x.abs().sum()),
    ("log1p", [abs(X)], (), lambda x: (1 + x).log()),
    ("nearbyint", [3 * X], (), torch.round),
    ("nllloss", [P, LABELS], (), lambda p, y: F.nll_loss(p.log(), y)),
    ("nllloss", [P, LABELS], (ReductionType.Mean, 0), lambda p, y: F.nll_loss(p.log(), y, ignore_index=0)),
    ("nllloss", [X, LABELS], (ReductionType.NoReduction, None, True), lambda x, y: F.nll_loss(x, y, reduction="none")),
    ("nop", [X], (), lambda x: x),
    ("printtensor", [X], (), lambda x: x),
    ("reducemedian", [X], ([-1],), lambda x: tuple(x.median(1, keepdim=True))),
    ("reducemedian", [CUBE], ([0, 2], False), median_of_outer_axes),
    ("remainder", [5 * X, Y], (), lambda a, b: a - b * (a / b).floor()),
    ("reshape", [X], ([2, -1],), lambda x: x.reshape(2, 6)),
    ("reverse", [CUBE], ([0, 2],), lambda x: x[[1, 0]][..., [3, 2, 1, 0]]),
    ("round", [3 * X], (), torch.round),
    ("scale", [X], (3,), lambda x: 3 * x),
    ("scaledadd", [X, Y], (2, -3), lambda a, b: 2 * a - 3 * b),
    ("scaledadd", [X, Y, floats(), floats()], (), lambda a, b, c, d: c * a + d * b),
    ("scatterreduce", [X, GROUPS], (3,), lambda x, i: x @ F.one_hot(i, 3).float()),
    ("scatterreduce", [X, GROUPS, floats(3, 2)], (2,), lambda x, i, start: start.index_add(1, i, x)),
    *(
        ("scatterreduce", [X, GROUPS], (2, 1, kind), lambda x, i, f=f: torch.stack([x[:, 1], f(x[:, i == 1], 1)], 1))
        for kind, f in zip(list(ScatterReduction)[:4], (torch.sum, torch.amax, torch.amin, torch.prod), strict=True)
    ),
    ("slice", [X], ([3], [1], [1]), lambda x: x[:, 1:3]),
    ("subsample", [X], ([2, 3],), lambda x: x[[0, 2]][:, [0, 3]]),
    ("swish", [X], (), lambda x: x * x.sigmoid()),
]
A, B = integers([5, 12, 2**31 - 1]), integers([3, 10, 7])
BITWISE = {"bitwiseand": A & B, "bitwiseor": A | B, "bitwisexor": A ^ B, "bitwisexnor": ~(A ^ B), "bitwisenot": ~A}


@pytest.mark.parametrize(("method", "arrays", "values", "oracle"), CASES, ids=[case[0] for case in CASES])
def test_value_and_gradient_match_the_formula(method, arrays, values, oracle):
    check(*built(method, arrays, *values), oracle)


def test_float16_stays_float16():
    for method, arrays, values, _ in {case[0]: case for case in CASES}.values():
        halves = [x.astype(np.float16) if x.dtype.kind == "f" else x for x in arrays]
        builder, _, outputs = built(method, halves, *values)
        assert builder.getTensorDtypeString(outputs[0]) == "float16", method
    check(*built("nllloss", [P.astype(np.float16), LABELS]), lambda p, y: F.nll_loss(p.log(), y), 1e-2)


def test_every_operator_is_tested():
    others = {"batchnormalization", "bucketize", "call", "ctcloss", "detach", "init", "multiconv", "shapeddropout"}
    assert {case[0] for case in CASES} | BITWISE.keys() | others == SIGNATURES.keys()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("method", BITWISE)
def test_bitwise_operators_keep_the_type(method, dtype):
    found = infer(method, [x.astype(dtype) for x in ([A] if method == "bitwisenot" else [A, B])])
    np.testing.assert_array_equal(found, BITWISE[method].astype(dtype), strict=True)


def test_unsigned_data_can_be_sliced_updated_and_divided():
    data = np.arange(12, dtype=np.uint32).reshape(3, 4)
    np.testing.assert_array_equal(infer("dynamicslice", [data, AT], *REGION), data[:, 1:3], strict=True)
    np.testing.assert_array_equal(
        infer("dynamicupdate", [data, AT, data[:, :2].copy()], *REGION), data[:, [0, 0, 1, 3]]
    )
    np.testing.assert_array_equal(infer("fmod", [data, integers([5], np.uint32)]), data % 5, strict=True)
    np.testing.assert_array_equal(infer("incrementmod", [data], 2, 5), (data + 2) % 5, strict=True)


def test_bucketize_matches_searchsorted():
    edges = np.sort(X[0])
    np.testing.assert_array_equal(infer("bucketize", [X, edges], right=True), np.searchsorted(edges, X, "right"))


def test_ctc_loss_matches_torch():
    scores = torch.tensor(floats(5, 2, 4)).log_softmax(2).numpy()
    others = [integers(values, np.uint32) for values in ([[1, 2], [3, 0]], [5, 4], [2, 1])]
    check(*built("ctcloss", [scores, *others]), F.ctc_loss)


def test_nll_clamps_value_and_gradient_separately_and_takes_any_label():
    p, labels = np.array([[1e-9, 1], [0.5, 0.5]], np.float32), integers([0, 19])
    builder, feeds, [losses] = built("nllloss", [p, labels], reduction=ReductionType.NoReduction)
    loss = builder.aiGraphcore.identityloss([losses], reduction=ReductionType.Sum)
    found = run(session_for(builder, [losses, GRADIENT + "input"], loss), feeds)
    np.testing.assert_allclose(found[losses], -np.log([1e-7, 1e-7]), 1e-5)
    np.testing.assert_allclose(found[GRADIENT + "input"], [[-1e9, 0], [0, 0]], 1e-5)


def test_detach_blocks_the_gradient():
    builder, feeds, [detached] = built("detach", [X])
    check(builder, feeds, [builder.aiOnnx.mul([detached, "input"])], lambda x: x.detach() * x)


@pytest.mark.parametrize("rest", [(), ("name",), (0, "name")])
@pytest.mark.parametrize(
    "dtype", [popart.DataType.INT32, int(popart.DataType.INT32), np.int64(int(popart.DataType.INT32))]
)
def test_init_gives_zeros(dtype, rest):
    builder = popart.Builder()
    zeros = builder.aiGraphcore.init(np.array([2, 3]), dtype, popart.InitType.Zero, *rest)
    np.testing.assert_array_equal(
        run(session_for(builder, [zeros]), {})[zeros], np.zeros((2, 3), np.int32), strict=True
    )


def test_shaped_dropout_broadcasts_its_mask_and_acts_only_in_training():
    ones = np.ones((3, 200), np.float32)
    builder, feeds, [y] = built("shapeddropout", [ones], [200], ratio=0.75)
    dropped = run(session_for(builder, [y], builder.aiGraphcore.identityloss([y])), feeds)[y]
    assert (dropped == dropped[0]).all()
    assert set(dropped.flat) == {0, 4}
    np.testing.assert_array_equal(run(session_for(builder, [y]), feeds)[y], ones)


def test_multiconv_gives_each_convolution_its_own_settings():
    builder, arrays = (
        popart.Builder(),
        [floats(1, 2, 5, 5), floats(3, 2, 2, 2), floats(3), floats(1, 2, 4, 4), floats(2, 1, 3, 3)],
    )
    ids = [builder.addInputTensor(popart.TensorInfo(array)) for array in arrays]
    settings = {"strides": np.array([[2, 1], [1, 1]]), "pads": [[1, 0, 1, 0], [0] * 4], "inDilations": [[1, 1], [2, 2]]}
    outputs = builder.aiGraphcore.multiconv([ids[:3], ids[3:]], dilations=[], planType="serial", **settings)

    def oracle(x, w, b, y, v):
        spread = torch.kron(y, torch.tensor([[1.0, 0], [0, 0]]))[..., :-1, :-1]
        return F.conv2d(x, w, b, (2, 1), (1, 0)), F.conv2d(spread, v, groups=2)

    check(builder, dict(zip(ids, arrays, strict=True)), outputs, oracle)


def test_printtensor_prints_once_a_run(capsys):
    infer("printtensor", [integers([7, 8])], title="seen")
    assert capsys.readouterr().err == "seen: [7 8]\n"


@pytest.mark.parametrize(
    ("method", "arrays", "values", "message"),
    [
        ("gelu", [X, X], (), "invalid number of inputs 2"),
        ("subsample", [X], ([0, 1],), "positive strides"),
        ("groupnormalization", [X, X[0], X[0]], (3,), "3 groups do not divide"),
        ("nllloss", [P, GROUPS], (), r"integers of shape \[3\]"),
        ("dynamicslice", [X, AT], ([0, 1], [1, 1]), "2 axes, 2 sizes and 1 offsets"),
    ],
)
def test_misuse_names_its_cause(method, arrays, values, message):
    with pytest.raises(popart.popart_exception, match=message):
        infer(method, arrays, *values)


def test_a_reduction_of_the_other_kind_is_refused():
    with pytest.raises(TypeError, match="takes a ReductionType"):
        built("identityloss", [X], ScatterReduction.Max)
