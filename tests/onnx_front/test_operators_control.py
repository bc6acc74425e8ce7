"""Subgraphs and sequences, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx_front.cases import written
from tests.onnx_front.models import assert_like_runtime, normal

X, W = normal(3, 4), normal(4)


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, [True]])
def test_nested_branches_read_outer_values(opset, outer, inner):
    nodes = """
        h = Tanh(x)
        r = If(a) <
            then_branch = t () => (float[3,4] o) {
                k = Mul(h, w)
                o = If(b) <then_branch = tt () => (float[3,4] p) { p = Add(k, h) },
                           else_branch = te () => (float[3,4] p) { p = Identity(x) }>
            },
            else_branch = e () => (float[3,4] o) { o = Neg(h) }>
        y = Add(r, h)"""
    assert_like_runtime(*written(nodes, opset, x=X, w=W, a=outer, b=inner))


@pytest.mark.parametrize("heading", ["n, go", 'n, ""', '"", go'])
@pytest.mark.parametrize("trips", [0, 1, 3])
@pytest.mark.parametrize("go", [False, True])
def test_loop_ends_by_count_or_condition(heading, trips, go):
    condition = "Identity(c)" if heading == 'n, ""' else "Less(i, last)"
    nodes = f"""
        last = Constant <value = int64 {{1}}> ()
        y, z = Loop({heading}, x) <body = b (int64 i, bool c, float[3,4] s) => (bool d, float[3,4] t, float[4] u) {{
            d = {condition}
            t = Mul(s, w)
            u = Gather(t, i)
        }}>"""
    assert_like_runtime(*written(nodes, 13, "y z", x=X, w=W, n=trips, go=go))


def test_nested_loops_grow_a_sequence():
    nodes = """
        none = SequenceEmpty()
        all = Loop(n, "", none) <body = b (int64 i, bool c, seq(float[4]) s) => (bool d, seq(float[4]) t) {
            d = Identity(c)
            row = Gather(x, i)
            last = Loop(i, "", row) <body = bb (int64 j, bool e, float[4] u) => (bool f, float[4] v) {
                f = Identity(e)
                m = Mul(u, w)
                v = Add(m, row)
            }>
            t = SequenceInsert(s, last)
        }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (all)"""
    assert_like_runtime(*written(nodes, x=X, w=W, n=3))


BODY = "body = b (float[4] s, float[4] r) => (float[4] t, float[4] u) { m = Mul(s, w) t = Add(m, r) u = Tanh(t) }"


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (9, "scan_input_directions = [1]"),
        (9, "scan_output_directions = [1], scan_output_axes = [1]"),
        (11, "scan_input_axes = [-1], scan_output_axes = [-1]"),
    ],
)
def test_scan_axes_and_directions(opset, attributes):
    nodes = f"y, z = Scan(w, x) <num_scan_inputs = 1, {attributes}, {BODY}>"
    assert_like_runtime(*written(nodes, opset, "y z", x=normal(4, 4), w=W))


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_of_opset_8_has_a_batch_axis(direction):
    nodes = f'y, z = Scan("", h, x) <num_scan_inputs = 1, directions = [{direction}], {BODY}>'
    assert_like_runtime(*written(nodes, 8, "y z", x=normal(2, 3, 4), h=normal(2, 4), w=W))


@pytest.mark.parametrize("position", [0, 1, -1, -2])
@pytest.mark.parametrize("split", ["(x)", "<keepdims = 0> (x)", "(x, two)", "<keepdims = 0> (x, sizes)"])
def test_sequence_positions(split, position):
    nodes = f"""
        parts = SplitToSequence {split}
        z = SequenceAt(parts, p)
        negated = Neg(z)
        more = SequenceInsert(parts, negated, p)
        fewer = SequenceErase(more, p)
        count = SequenceLength(more)
        y = ConcatFromSequence <axis = 0> (fewer)"""
    assert_like_runtime(*written(nodes, 11, "y z count", x=X, p=position, two=2, sizes=np.int32([1, 0, 2])))
