"""What the passes make of a model, what they say about it, and what they refuse."""

import subprocess
import sys

import numpy as np
import pytest

import packrt
import packrt_compile
from packrt_compile import kernels, passes
from packrt_compile.errors import InternalError
from packrt_compile.kernels import scalar

from support import assert_agrees, compiled, parse

RANDOM = np.random.default_rng(0)
ATTENTION = """(float[b, 3, n, 10] q, float[b, 3, m, 10] k, float[b, 3, m, 20] v, {mask})
    => (float y{more}) {{
    t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) {steps} p = Softmax(x) {after}
    y = MatMul(w, v) }}"""
PLAIN = {"mask": "float[b, 1, 1, m] mask", "more": "", "steps": "x = Add(s, mask)"}
PLAIN["after"] = "w = Identity(p)"


def explained(path, **options):
    """The text after each pass, by its name."""
    said = []
    packrt_compile.compile(path, path.with_suffix(".so"), explain=said.append, **options)
    return {text.split()[2]: text for text in said}


def test_the_form_knows_no_tvm():
    program = "import sys, types; sys.modules['tvm'] = None; "
    program += "package = sys.modules['form'] = types.ModuleType('form'); "
    program += f"package.__path__ = {packrt_compile.__path__}; "
    program += "import form.importer, form.ir.lowered, form.ir.verify, form.language.families"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_layers_stay_whole_until_a_target_lowers_them(tmp_path):
    text = """(float[b, 4, 9, 9] x) => (float y) { c = Conv(x, w) r = Reshape(c, shape)
        n = LayerNormalization(r, g) q = RotaryEmbedding(n, cos, cos)
        t = Transpose<perm = [0, 1, 3, 2]>(n)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, n) }"""
    weights = {"w": RANDOM.normal(size=(8, 4, 3, 3)), "g": np.ones(8), "cos": np.ones((1, 49, 4))}
    path = parse(
        tmp_path, text, 23, shape=[1, 1, 49, 8], **{k: v.astype("f4") for k, v in weights.items()}
    )
    cpu, gpu = (
        explained(path, target=x, check=False, shapes={"b": 1}) for x in ("aarch64", "cuda")
    )
    lowering = "tile bypass batch narrow bound skip fuse"
    assert " ".join(cpu) == f"import recognise page mask winograd expand encode {lowering}"
    assert cpu["recognise"] == gpu["recognise"]
    for kind in ("Conv(", "Norm(", "Rope(", " Attention("):
        assert kind in cpu["recognise"]
        assert kind not in gpu["tile"]
    assert "TiledAttention(" in cpu["fuse"]
    assert "StreamedAttention(" in gpu["fuse"]


@pytest.mark.parametrize(
    ("first", "axis", "end", "found"),
    [
        ("m = ReduceMean(x, last) c = Sub(x, m)", -1, "y = Div(c, r)", "is_centred=True"),
        ("c = Identity(x)", -1, "i = Reciprocal(r) y = Mul(c, i)", "is_centred=False"),
        ("m = ReduceMax(x, last) c = Sub(x, m)", -1, "y = Div(c, r)", "is_centred=False"),
        ("c = Abs(x)", -1, "y = Div(x, r)", None),
        ("c = Identity(x)", -1, "i = Div(two, r) y = Mul(c, i)", None),
        ("c = Identity(x)", 0, "y = Div(c, r)", None),
    ],
)
def test_norms_that_are_written_out(tmp_path, first, axis, end, found):
    text = f"""(float[n, n] x) => (float y) {{ {first} p = Pow(c, two) v = ReduceMean(p, axis)
        e = Add(v, small) r = Sqrt(e) {end} }}"""
    path = parse(tmp_path, text, last=[-1], axis=[axis], two=np.float32(2), small=np.float32(0.01))
    form = explained(path)["recognise"]
    assert found in form if found else "Norm(" not in form


@pytest.mark.parametrize("target", [None, "x86-64"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mask": "bool[b, 1, n, m] mask", "steps": "u = Tanh(s) x = Where(mask, u, low)"},
        {
            "mask": "bool[1, 3, n, 1] mask",
            "steps": "x = Where(mask, s, endless)",
            "after": "z = IsNaN(p) w = Where(z, zero, p)",
        },
    ],
)
def test_attention_is_one_kernel(tmp_path, changes, target):
    numbers = {"low": np.float32(-50), "endless": np.float32(-np.inf), "zero": np.float32(0)}
    path = parse(tmp_path, ATTENTION.format(**PLAIN | changes), **numbers)
    assert "TiledAttention(" in explained(path, check=False)["tile"]
    cases = []
    for b, n, m in (1, 1, 1), (2, 37, 5), (1, 16, 701):
        kind, axes = (PLAIN | changes)["mask"].split("]")[0].split("[")
        mask = RANDOM.standard_normal(eval(axes, {"b": b, "n": n, "m": m}), "f4")
        cases.append(
            [(b, 3, n, 10), (b, 3, m, 10), (b, 3, m, 20), mask > 0 if kind == "bool" else mask]
        )
    assert_agrees(path, cases, target)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"more": ", float p"}, "the result of Softmax `p` is also used elsewhere"),
        ({"after": "w = Mul(p, mask)"}, "Mul `w` changes its weights"),
        ({"steps": "x = CumSum(s, last)"}, "does not come from a product"),
    ],
)
def test_it_says_why_attention_is_not_found(tmp_path, changes, reason):
    path = parse(tmp_path, ATTENTION.format(**PLAIN | changes), last=3)
    assert reason in explained(path)["recognise"]


def test_the_command_explains_fusion_and_instructions(tmp_path):
    text = """(uint8[n, 7] x) => (int32 y, int32 z) {
        p = MatMulInteger(x, w) y = Abs(p) z = Neg(p) }"""
    path = parse(tmp_path, text, w=np.ones((7, 5), "i1"))
    words = ["packrt-compile", path, "--explain", "--target", "x86-64-v3", "--no-check"]
    said = subprocess.check_output(words, cwd=tmp_path, text=True)
    assert "MatMulInteger `p`: elements are multiplied one at a time: the left" in said
    assert "MatMulInteger `p`: its result goes through memory: several kernels read it" in said


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda graph: graph.nodes.reverse(), "reads a node that does not come before it"),
        (lambda graph: setattr(graph.nodes[-1], "shape", (3,)), "Relu `y` has the shape"),
        (lambda graph: setattr(graph.nodes[0], "shape", (3,)), "Abs `a` reads outside a tensor"),
    ],
)
def test_a_pass_that_spoils_the_form_is_named(tmp_path, monkeypatch, spoil, words):
    monkeypatch.setattr(passes.paging, "run", lambda program: spoil(program.functions["main"]))
    with pytest.raises(InternalError, match=f"after the step `page`, .*{words}"):
        compiled(parse(tmp_path, "(float[4] x) => (float y) { a = Abs(x) y = Relu(a) }"))


def test_each_failure_names_its_node(tmp_path, monkeypatch, command):
    text = "(float[n, 4] x) => (float y) { a = Softmax(x) b = MatMul(a, w) y = Floor(b) }"
    path = parse(tmp_path, text, w=np.ones((4, 4), "f4"))

    def unknown(x):
        return kernels.code.tirx.call_llvm_pure_intrin(x.ty.dtype, "llvm.x86.sse.rcp.ps", x, x)

    def said(status):
        text = command(path, "-o", tmp_path / "m.so", "-q", status=status)
        assert len(text.splitlines()) == 1
        assert not any(word in text for word in ("Traceback", "tirx", "Check failed", "KeyError"))
        return text

    monkeypatch.setitem(scalar._OPERATIONS, "floor", unknown)
    assert "MatMul `b`, Floor `y` on float32: cannot generate code for" in said(1)
    monkeypatch.delitem(scalar._OPERATIONS, "floor")
    assert "writing the kernel of MatMul `b`, Floor `y`" in said(70)
    monkeypatch.setattr(passes.expansion.layers, "exponentials", lambda *_: {}["oops"])
    assert "the step `expand` fails on Softmax `a`" in said(70)


def chain(tmp_path, steps, link, head="float[n, 8] v0", **constants):
    body = " ".join(link.format(a=f"v{at}", b=f"v{at + 1}") for at in range(steps))
    return parse(tmp_path, f"({head}) => (float v{steps}) {{ {body} }}", **constants)


def test_a_long_chain(tmp_path):
    assert_agrees(
        chain(tmp_path, 400, "t{b} = Tanh({a}) {b} = Add(t{b}, {a})"), [[(3, 8)]], None, 1e-4
    )


def test_a_gpus_source_grows_with_the_model(tmp_path):
    def size(steps):
        path = chain(tmp_path, steps, "s{b} = Sigmoid({a}) {b} = Mul({a}, s{b})")
        return (
            packrt_compile.compile(path, tmp_path / "m.so", target="cuda", check=False)
            .library.stat()
            .st_size
        )

    assert size(16) < size(1) + 100_000


def test_sizes_that_are_made_of_sizes_stay_short(tmp_path):
    link = """c{b} = Conv<strides = [2]>({a}, w) s{b} = Shape(c{b}) r{b} = Reshape(c{b}, s{b})
        {b} = Slice(r{b}, one, last, two)"""
    weights = {
        "w": RANDOM.normal(size=(2, 2, 3)).astype("f4") / 2,
        "one": [1],
        "last": [-1],
        "two": [2],
    }
    path = chain(tmp_path, 8, link, "float[b, 2, n] v0", **weights)
    assert max(map(len, explained(path, check=False)["fuse"].splitlines())) < 1000
    assert_agrees(path, [[(2, 2, 3001)], [(1, 2, 4096)]])
    with pytest.raises(ValueError, match="axis 2 .* expected room for a window of 3, got 1"):
        compiled(path)["main"](np.ones((1, 2, 7), "f4"))


@pytest.mark.parametrize(
    ("node", "sizes"),
    [
        ("r = Reshape(x, s)", [2**62 + 1, 4]),
        ("r = Expand(x, s)", [2**62 + 1, 4]),
        ("r = Tile(x, s)", [2**32, 2**32]),
        ("r = Pad(x, s)", [0, 2**63 - 1, 0, 2**63 - 1]),
    ],
)
def test_sizes_that_would_wrap_round_are_refused(tmp_path, node, sizes):
    text = f"(float[1, 4] x, int64[{len(sizes)}] s) => (float y) {{ {node} y = Neg(r) }}"
    with pytest.raises(packrt.InputError, match="input `s`: expected a tensor that memory could"):
        compiled(parse(tmp_path, text))["main"](np.ones((1, 4), "f4"), np.array(sizes))


def test_nodes_that_turn_out_alike_keep_their_sizes_and_outputs(tmp_path):
    text = """(float[1, 1, n] x) => (int64 y, int64 z, int64 same) {
        a = Conv(x, w) b = Conv(x, w) y = NonZero(a) z = NonZero(b) same = Identity(y) }"""
    path = parse(tmp_path, text, w=np.ones((1, 1, 2), "f4"))
    assert_agrees(path, [[(1, 1, 5)]])
    y, _, same = map(np.from_dlpack, compiled(path)["main"](np.ones((1, 1, 5), "f4")))
    assert not np.shares_memory(y, same)


def test_outputs_that_are_all_empty(tmp_path):
    text = "(float[0] x) => (float[0] y, float[0] z) { y = Identity(x) z = Identity(x) }"
    assert_agrees(parse(tmp_path, text), [[(0,)]])


def test_layers_that_are_alike_share_a_kernel(tmp_path):
    def size(steps):
        weights = {f"wv{at + 1}": RANDOM.normal(size=(8, 8)).astype("f4") for at in range(steps)}
        path = chain(tmp_path, steps, "p{b} = MatMul({a}, w{b}) {b} = Tanh(p{b})", **weights)
        return packrt_compile.compile(path, tmp_path / "m.so").library.stat().st_size

    assert size(40) < size(2) + 50_000
