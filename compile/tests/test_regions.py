"""Branches and loops, against ONNX Runtime."""

import numpy as np
import pytest

import packrt
import packrt_compile
from packrt_compile.check.running import Loaded
from packrt_compile.importer.call import CONVERTERS

from support import GPU, assert_agrees, compiled, parse

TARGETS = pytest.mark.parametrize("target", [None, GPU])
WEIGHT = np.random.default_rng(0).standard_normal((40, 40), "float32") / 8
YES, NO = np.array(True), np.array(False)
LOOP = """(float[n, 40] x, int64 most, float limit) => (float y, int64 count) {
    start = Less(floor, limit)
    y, count = Loop(most, start, x, zero) <body = step (int64 i, bool on, float[n, 40] v, int64 sum)
        => (bool more, float[n, 40] next, int64 total) {
        p = MatMul(v, w) q = Add(p, x) total = Add(sum, i)
        odd = Mod(i, two) is_odd = Equal(odd, one)
        next = If(is_odd) <then_branch = a () => (float[n, 40] r) { r = Tanh(q) },
                           else_branch = b () => (float[n, 40] r) { r = Identity(q) }>
        f = Cast<to = 1>(total) more = Less(f, limit) }> }"""


def loop(tmp_path):
    return parse(tmp_path, LOOP, w=WEIGHT, zero=0, one=1, two=2, floor=np.float32(0))


@TARGETS
def test_branches_may_differ_in_their_sizes(tmp_path, target):
    text = """(float[n, 40] x, bool c, int64[k] at) => (float y, int64 s, float z) {
        r, z = If(c) <
            then_branch = a () => (float p, float q) { p = MatMul(x, w) q = Identity(x) },
            else_branch = b () => (float p, float q) { p = Gather(x, at) q = Neg(x) }>
        y = Softmax(r) s = Shape(r) }"""
    path, at = parse(tmp_path, text, w=WEIGHT), np.array([2, 0, -1, 1])
    assert_agrees(path, [[(3, 40), YES, at], [(3, 40), NO, at], [(1, 40), YES, at]], target)
    with pytest.raises(packrt.InputError, match="input `at`: expected indices from -1 to 0"):
        compiled(path, target)["main"](np.ones((1, 40), "f4"), NO, at)


@TARGETS
def test_a_loop_with_a_branch_in_it(tmp_path, target):
    ends = [(0, 9), (1, 9), (7, 99), (99, 12), (5, -1)]
    cases = [[(3, 40), np.array(most), np.array(limit, "f4")] for most, limit in ends]
    assert_agrees(loop(tmp_path), cases, target)


def test_the_check_takes_both_branches_and_a_region_may_count(tmp_path, monkeypatch):
    text = """(float[n] x, bool c) => (float[n] y) { s = Size(x) r = Range(zero, s, one)
        y = If(c) <then_branch = a () => (float[n] p) { p = Cast<to = 1>(r) },
                   else_branch = b () => (float[n] p) { p = Abs(x) }> }"""
    path = parse(tmp_path, text, zero=0, one=1)
    assert packrt_compile.compile(path, tmp_path / "m.so").largest_difference == 0
    monkeypatch.setitem(CONVERTERS, "Abs", CONVERTERS["Neg"])
    with pytest.raises(packrt_compile.CompileError, match="wrong result"):
        packrt_compile.compile(path, tmp_path / "m.so")


def test_a_long_loop_with_weights_apart_on_both_runtimes(tmp_path):
    report = packrt_compile.compile(loop(tmp_path), tmp_path / "m.so", weights_apart=True)
    assert report.largest_difference is not None
    for device in ("cpu", None):
        loaded = Loaded(report.library, report.weights, device)
        inputs = np.ones((1, 40), "f4"), np.array(5001), np.array(1e9, "f4")
        assert loaded.call("main", *map(loaded.tensor, inputs))[1].numpy() == 5001 * 2500


def test_a_region_cannot_be_called_from_outside(tmp_path):
    model, library = compiled(loop(tmp_path)), tmp_path / "model.so"
    assert b"__body_0" in library.read_bytes()
    assert sorted(model.function_names()) == ["_metadata", "main"]
    with pytest.raises(Exception, match="__body_0"):
        model["__body_0"]


def test_a_branch_draws_from_the_calls_seed(tmp_path):
    text = """(float[n] x, bool c) => (float y) { y = If(c) <
        then_branch = a () => (float p) { p = RandomNormalLike(x) },
        else_branch = b () => (float p) { p = Abs(x) }> }"""
    model, x = compiled(parse(tmp_path, text)), np.ones(9, "f4")
    drawn = [model["seeded"](x, YES, np.array(seed)).tolist() for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert model["main"](x, NO).tolist() == x.tolist()


def looping(tmp_path, results, body, outputs="y"):
    text = f"""(float[n] x, int64 most) => (float {outputs.replace(",", ", float")}) {{
        {outputs} = Loop(most, "", x) <body = step (int64 i, bool on, v)
            => (bool on, {results}) {{ {body} }}> }}"""
    return parse(tmp_path, text, first=[0])


@TARGETS
def test_a_loop_whose_value_grows_and_that_collects(tmp_path, target):
    body = """f = Cast<to = 1>(i) g = Unsqueeze(f, first) u = Concat<axis = 0>(v, g)
        all = Mul(x, f)"""
    path = looping(tmp_path, "u, all", body, "y, z")
    assert_agrees(path, [[(n,), np.array(most)] for n, most in ((1, 1), (3, 9), (2, 70))], target)
    y, z = compiled(path, target)["main"](np.ones(3, "f4"), np.array(0))
    assert (y.shape, z.shape) == ((3,), (0, 3))


@pytest.mark.deep
def test_collecting_allocates_in_proportion(tmp_path):
    path = looping(tmp_path, "float u, float all", "u = Neg(v) all = Abs(v)", "y, z")
    report = packrt_compile.compile(path, tmp_path / "m.so")
    for device in ("cpu", None):
        loaded, x = Loaded(report.library, None, device), np.arange(256, dtype="f4")
        # Copying all the rows at each step would move five terabytes.
        collected = loaded.call("main", *map(loaded.tensor, (x, np.array(100_000))))[1].numpy()
        assert collected.shape == (100_000, 256)
        assert (collected == x).all()


def test_each_step_draws_other_numbers(tmp_path):
    path = looping(tmp_path, "float u, float all", "u = Neg(v) all = RandomNormalLike(v)", "y, z")
    assert len(np.unique(compiled(path)["main"](np.ones(4, "f4"), np.array(5))[1].numpy())) == 20


def test_loops_that_are_refused(tmp_path):
    with pytest.raises(packrt_compile.CompileError, match="to give float32 of 1 axes, got int64"):
        compiled(looping(tmp_path, "float u", "u = Cast<to = 7>(v)"))
    body = "u = Concat<axis = 0>(v, v) all = Neg(v)"
    model = compiled(looping(tmp_path, "float u, float all", body, "y, z"))
    with pytest.raises(packrt.InputError, match="all have a size of 2"):
        model["main"](np.ones(2, "f4"), np.array(2))


@TARGETS
def test_nested_loops_that_append_to_a_sequence(tmp_path, target):
    text = """(float[n, 3] x, int64 most) => (float y, int64 count, float z) {
        none = SequenceEmpty()
        all = Loop(most, "", none) <body = outer (int64 i, bool on, s) => (bool on, t) {
            t = Loop(i, "", s) <body = inner (int64 j, bool go, a) => (bool go, b) {
                end = Add(j, ones) part = Slice(x, zeros, end, ones) odd = Mod(j, two)
                is_odd = Cast<to = 9>(odd)
                b = If(is_odd) <then_branch = p () => (c) { c = Identity(a) },
                                else_branch = q () => (d) { d = SequenceInsert(a, part) }> }> }>
        y = ConcatFromSequence<axis = 1>(all) count = SequenceLength(all)
        z = SequenceAt(all, last) }"""
    path = parse(tmp_path, text, zeros=[0], ones=[1], two=2, last=-1)
    assert_agrees(path, [[(2, 3), np.array(2)], [(5, 3), np.array(7)]], target)
    assert packrt_compile.compile(path, tmp_path / "m.so").largest_difference == 0
    with pytest.raises(packrt.InputError, match="a sequence that has a tensor"):
        compiled(path, target)["main"](np.ones((2, 3), "f4"), np.array(1))


def test_sequences_that_share_a_start_stay_apart(tmp_path):
    text = """(float[n, 2] x, int64 at) => (float a, float b, float c, float d) {
        s = SplitToSequence<keepdims = 0>(x) r = SequenceAt(s, at) m = Neg(r) e = Exp(r)
        sa = SequenceInsert(s, m) sb = SequenceInsert(s, e) sc = SequenceInsert(sb, m, at)
        se = SequenceErase(sa, at)
        sd = SequenceMap(se, r) <body = f (float p, float q) => (float o) { o = Mul(p, q) }>
        a = ConcatFromSequence<axis = 1, new_axis = 1>(sa) b = ConcatFromSequence<axis = 0>(sb)
        c = ConcatFromSequence<axis = 0, new_axis = 1>(sc) d = ConcatFromSequence<axis = 0>(sd) }"""
    path = parse(tmp_path, text)
    assert_agrees(path, [[(n, 2), np.array(at)] for n, at in ((1, 0), (5, 2), (6, -2), (9, 8))])
    with pytest.raises(packrt.InputError, match="in a sequence of 3, got 3"):
        compiled(path)["main"](np.ones((3, 2), "f4"), np.array(3))


def test_parts_of_sizes_that_are_an_input(tmp_path):
    text = """(float[2, n] x, int64[k] sizes) => (float y) { s = SplitToSequence<axis = 1>(x, sizes)
        t = SequenceMap(s) <body = f (float[2, m] p) => (float[2, m] o) { o = Softmax(p) }>
        y = ConcatFromSequence<axis = -1>(t) }"""
    assert_agrees(parse(tmp_path, text), [[(2, 6), np.array(x)] for x in ([6], [1, 3, 2])])


def test_an_optional_from_a_branch(tmp_path):
    text = """(float[n] x, bool c) => (float y) {
        o = If(c) <then_branch = a () => (p) { n = Neg(x) p = Optional(n) },
                   else_branch = b () => (q) { q = Optional<type = float[n]>() }>
        has = OptionalHasElement(o)
        y = If(has) <then_branch = d () => (float r) { r = OptionalGetElement(o) },
                     else_branch = e () => (float s) { s = Abs(x) }> }"""
    assert_agrees(parse(tmp_path, text), [[(3,), YES], [(4,), NO]])


def test_a_scan_along_other_axes_and_backwards(tmp_path):
    text = """(float[b, n] x, float[b] start) => (float end, float y) {
        end, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = f (s, v) => (t, o) { a = Add(s, v) t = Tanh(a)
                o = Neg(t) }> }"""
    assert_agrees(path := parse(tmp_path, text), [[(2, 1), (2,)], [(3, 17), (3,)]])
    assert packrt_compile.compile(path, tmp_path / "m.so").largest_difference < 1e-5


def test_of_branches_with_two_ranks_the_one_that_the_rest_needs_is_taken(tmp_path):
    text = """(float[b, 3, n] x) => (float y) { s = Shape<start = 2>(x) is_one = Equal(s, ones)
        r = If(is_one) <then_branch = a () => (float p) { p = Squeeze(x, last) },
                        else_branch = b () => (float q) { q = Identity(x) }>
        y = Transpose<perm = [1, 0]>(r) }"""
    path = parse(tmp_path, text, ones=[1], last=[2])
    assert packrt_compile.compile(path, tmp_path / "m.so").largest_difference == 0
    with pytest.raises(packrt.InputError, match="a fixed number of axes"):
        compiled(path)["main"](np.ones((2, 3, 2), "f4"))
