"""Every model can have every encoding, and its weights are in memory about once."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import packrt
import packrt_compile
from packrt_compile.ir.encodings import ENCODINGS, Encoding

from language import compile_model, drive, logits_of, make
from support import GPU, assert_agrees, parse

RANDOM = np.random.default_rng(0)
NETWORK = """(float[b, 8, 6, 6] x, int64[b] ids) => (float y, float tied) {
    c = Conv<group = 2>(x, filters) f = Flatten(c) e = Gather(table, ids)
    h = Gemm<transB = 1>(f, dense)
    s = Add(h, e) g = MatMul(s, gate) u = MatMul(s, up) a = Sigmoid(g) y = Mul(a, u)
    t = Transpose(table) tied = MatMul(s, t) }"""
SHAPES = {"filters": (36, 4, 4, 4), "table": (50, 64), "dense": (64, 324), "gate": (64, 37)}
SHAPES["up"] = SHAPES["gate"]


def whole_steps(shape, axis, most):
    """Weights that every encoding holds exactly: each run of eight along `axis` has the largest."""
    moved = np.moveaxis(RANDOM.integers(1 - most, most, shape), axis, -1)
    moved[..., ::4] = -most
    return np.moveaxis(moved, -1, axis).astype("f4") / 256


@pytest.mark.parametrize(
    ("quantize", "target"),
    [
        *((name, None) for name in ENCODINGS),
        ("int4", "x86-64"),
        ("int4", GPU),
        ("bf16", GPU),
    ],
)
def test_an_onnx_model(tmp_path, quantize, target):
    most = {name: 8 if quantize == "int4" and name != "table" else 127 for name in SHAPES}
    axes = {"filters": 3, "gate": 0, "up": 0}
    weights = {
        name: whole_steps(shape, axes.get(name, 1), most[name]) for name, shape in SHAPES.items()
    }
    cases = [[(b, 8, 6, 6), RANDOM.integers(50, size=b)] for b in (1, 2, 29)]
    path, options = parse(tmp_path, NETWORK, **weights), {"precision": "f32", "progress": print}
    assert_agrees(path, cases, target, 1e-4, quantize=quantize, **options)


def test_the_loss_is_measured_and_the_library_shrinks(tmp_path, monkeypatch):
    weight = RANDOM.standard_normal((512, 512), "float32")
    path, x = (
        parse(tmp_path, "(float[n, 512] x) => (float y) { y = MatMul(x, w) }", w=weight),
        weight[:9],
    )
    for name, bits, error in (
        ("f16", 16, 3e-4),
        ("bf16", 16, 3e-3),
        ("int8", 8.5, 1e-2),
        ("int4", 4.5, 0.1),
    ):
        said, options = [], {"quantize": name, "weights_apart": True, "example_inputs": {"x": x}}
        report = packrt_compile.compile(path, tmp_path / "m.so", progress=said.append, **options)
        assert 0 < report.weights.stat().st_size - weight.size * bits / 8 < 300
        model = packrt.Model(
            packrt.load_module(report.library), weights=packrt.load_weights(report.weights)
        )
        loss = np.linalg.norm(model["main"](x).numpy() - x @ weight) / np.linalg.norm(x @ weight)
        assert 0 < loss < error
        assert said[-1].endswith(f"moves the results by {loss:.2%}")
    honest = Encoding.encode
    monkeypatch.setattr(Encoding, "encode", lambda self, matrix: honest(self, matrix * 1.01))
    with pytest.raises(packrt_compile.CompileError, match="wrong result: `y`"):
        packrt_compile.compile(path, tmp_path / "m.so", quantize="f16")


@pytest.mark.parametrize(
    ("nodes", "shape", "words"),
    [
        ("y = MatMul(x, w)", (36, 36), "int4 needs a width that 8 divides, got 36"),
        ("p = MatMul(x, w) s = ReduceSum(w) y = Add(p, s)", (40, 40), "no float matrix"),
        ("p = MatMul(x, w) y = Gemm<transB = 1>(p, w)", (40, 40), "no float matrix"),
    ],
)
def test_weights_that_cannot_be_rounded_stay_exact(tmp_path, nodes, shape, words):
    text = f"(float[n, {shape[0]}] x) => (float y) {{ {nodes} }}"
    with pytest.warns(UserWarning) as said:
        assert_agrees(
            parse(tmp_path, text, w=RANDOM.standard_normal(shape, "f4")),
            [[(3, shape[0])]],
            None,
            1e-3,
            quantize="int4",
        )
    assert any(words in str(warning.message) for warning in said)


def test_weights_behind_views_and_casts(tmp_path):
    text = """(float[n, 64] x) => (float y) {
        r = Reshape(w, shape) t = Transpose(r) c = Cast<to = 1>(t) y = MatMul(x, c) }"""
    path, said = parse(tmp_path, text, w=RANDOM.normal(size=4096).astype("f2"), shape=[64, 64]), []
    packrt_compile.compile(path, tmp_path / "m.so", quantize="int8", progress=said.append)
    assert "moves the results" in said[-1]


def test_a_module(tmp_path):
    module, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)),
        torch.randn(3, 64),
    )
    before, said = module[0].weight.clone(), []
    packrt_compile.compile(
        module, tmp_path / "m.so", example_inputs=(x,), quantize="int8", progress=said.append
    )
    assert "moves the results" in said[-1]
    assert torch.equal(before, module[0].weight)


def test_narrow_weights_stay_narrow_and_exact(tmp_path):
    source, tokens = make("llama").bfloat16(), list(range(5, 25))
    sizes, exact = [], make("llama")
    exact.load_state_dict(source.state_dict())
    want = logits_of(exact, tokens)
    for name, quantize in ("usual", None), ("wide", "f32"):
        folder = compile_model(source, tmp_path, name, quantize=quantize)
        driver = drive(folder, "cpu")
        driver.builtin("kv_state_add_sequence", driver.cache, 0)
        got = driver.forward("batch_verify", {0: tokens})
        sizes.append((folder / "params_shard_0.bin").stat().st_size)
        np.testing.assert_allclose(got, want, atol=2e-3)
    assert sizes[0] < 0.51 * sizes[1]
    text = "(float16[n, 256] x) => (float16 y) { y = MatMul(x, w) }"
    path = parse(tmp_path, text, w=RANDOM.standard_normal((256, 256)).astype("f2"))
    report = packrt_compile.compile(path, tmp_path / "m.so", weights_apart=True)
    assert report.weights.stat().st_size < 256 * 256 * 2 + 300


@pytest.mark.deep
def test_compiling_holds_the_weights_about_twice(tmp_path):
    def peak(layers):
        weights = {f"w{n}": np.full((1024, 1024), 1e-4 * (n + 1), "f4") for n in range(layers)}
        body = " ".join(f"v{n + 1} = MatMul(v{n}, w{n})" for n in range(layers))
        path = parse(tmp_path, f"(float[n, 1024] v0) => (float v{layers}) {{ {body} }}", **weights)
        # Its own peak, and not that of the process from which it was forked.
        script = "import sys, packrt_compile; packrt_compile.compile(*sys.argv[1:]); "
        script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        return 1024 * int(
            subprocess.check_output([sys.executable, "-c", script, path, tmp_path / "m.so"])
        )

    assert 1 < (peak(41) - peak(1)) / (40 << 22) < 2.5
