"""GPU kernels without a GPU: through the vendors' compilers, on doubles, and in Oclgrind."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import packrt
import packrt_compile
from packrt_compile.targets.hardware import DEVICES

from support import GPU, compiled, parse, results

CUDA = DEVICES["cuda"]
BUILD = Path(__file__).resolve().parents[2] / "tests/crates/doubles/kernel/build"

METAL = """#pragma once
#include <algorithm>
#include <cmath>
#define kernel
#define device
#define threadgroup
#define constant const
namespace metal {
using std::isnan, std::max, std::min;
using half = _Float16;
struct uint2 { uint2(); uint2(uint, uint); uint x, y; };
struct uint4 { uint4(); uint4(uint, uint, uint, uint); uint x, y, z, w; };
enum class mem_flags { mem_threadgroup };
void threadgroup_barrier(mem_flags);
template <class To, class From> To as_type(From x) { return __builtin_bit_cast(To, x); }
}
"""
# Products of each kind and rows of two lengths, none of which fills its blocks.
NETWORK = """(float[b, 4, 5, 6] x) => (float y, float z) {
    c = Conv<pads = [1, 1, 1, 1]>(x, filters) f = Flatten(c) g = MatMul(f, gate) u = MatMul(f, up)
    a = Sigmoid(g) m = Mul(a, u) y = LayerNormalization(m, gain)
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) z = MatMul(p, v) }"""


def network(folder):
    shapes = {"filters": (4, 4, 3, 3), "gate": (120, 70), "up": (120, 70), "gain": (70,)}
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (6, 8))
    random = np.random.default_rng(0)
    return parse(
        folder, NETWORK, **{k: random.standard_normal(n, "f4") / 8 for k, n in shapes.items()}
    )


def compile_and_compare(run, folder, target, *options):
    said = run(
        "packrt-compile", network(folder), "--target", target, "--quantize", "int4", *options
    )
    assert "the largest difference" in said


def sources(path, target, **options):
    """Each kernel's, by its name."""
    library = packrt_compile.compile(
        path, path.with_suffix(".so"), target=target, check=False, **options
    ).library
    found = re.findall(rb"// Function: (\w+)\n(.*? \1\(.*?\n}\n)", library.read_bytes(), re.S)
    return {name.decode(): text.decode() for name, text in found}


def runner(folder, settings):
    def run(*words):
        done = subprocess.run(
            words, cwd=folder, env=os.environ | settings, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr
        return done.stderr

    return run


def for_doubles(folder):
    folders = {f"DOUBLE_{name}": folder for name in ("FIXTURES", "COMPILED", "KERNELS")}
    return {"PACKRT_CACHE_DIR": folder / "cache", "DOUBLE_BUILD_KERNEL": BUILD, **folders}


@pytest.fixture
def on_double(tmp_path):
    """Runs a command in `tmp_path`, where the double also leaves what it has compiled."""
    nvidia, driver = Path(os.environ["PACKRT_NVIDIA"]), Path(os.environ["PACKRT_CUDA_DOUBLE"])
    folders = nvidia / "cu13/lib", nvidia / "cuda_nvrtc/lib"
    settings = {
        "LD_LIBRARY_PATH": ":".join(map(str, folders)),
        # If it were on the search path, NVRTC would ask it for the real driver's private tables.
        "PACKRT_CUDA_LIBRARY": driver,
        "PACKRT_NVRTC_LIBRARY": os.environ["PACKRT_NVRTC_SPY"],
        "CUDA_HOME": nvidia / "cu13",
    }
    return runner(tmp_path, settings | for_doubles(tmp_path))


@pytest.mark.deep
def test_a_library_holds_source_and_is_compiled_without_fast_math(tmp_path, on_double):
    text = "(float[n] x) => (float y, float z) { y = Relu(x) z = Pow(x, minus) }"
    path = parse(tmp_path, text, minus=np.float32(-1))
    # TVM then takes this machine for one that has a GPU.
    driver, nvidia = Path(os.environ["PACKRT_CUDA_DOUBLE"]), os.environ["PACKRT_NVIDIA"]
    search = f"LD_LIBRARY_PATH={driver.parent}:{nvidia}/cu13/lib"
    on_double("env", search, "packrt-compile", path, "--target", "cuda", "--no-check")
    assert b"__global__" in (tmp_path / "model.so").read_bytes()
    np.save(tmp_path / "x.npy", x := np.array([np.nan, -2, 4], "f4"))
    on_double(os.environ["PACKRT_TEST_COMMAND"], "run", "model.so", "x.npy", "--out", ".")
    np.testing.assert_array_equal(np.load(tmp_path / "0.npy"), [np.nan, 0, 4])
    np.testing.assert_array_equal(np.load(tmp_path / "1.npy"), 1 / x)
    [options] = {path.read_text() for path in tmp_path.glob("*.options")}
    assert "-default-device" in options
    assert "fast" not in options
    with_driver = (tmp_path / "model.so").read_bytes()
    on_double("packrt-compile", path, "--target", "cuda", "--no-check")
    assert (tmp_path / "model.so").read_bytes() == with_driver


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_cudas_kernels_agree_with_the_source(tmp_path, on_double, precision):
    compile_and_compare(on_double, tmp_path, "cuda", "--precision", precision)


@pytest.mark.parametrize(
    ("block", "precision", "capability"),
    [
        *(
            pytest.param(block, precision, capability, marks=[pytest.mark.deep] * (number > 0))
            for blocks, precision, capability in (
                (CUDA.blocks, "f32", 80),
                (CUDA.warp_blocks, "f16", 90),
            )
            for number, block in enumerate(blocks)
        ),
        (CUDA.warp_blocks[3], "bf16", 80),
        (CUDA.warp_blocks[1], "f16", 75),  # which has less shared memory than it asks for
        (CUDA.warp_blocks[-1], "bf16", 70),  # which has none of the instructions
    ],
    ids=str,
)
def test_each_shape_of_block(tmp_path, on_double, monkeypatch, block, precision, capability):
    """Small whole numbers leave nothing to round. No size is a multiple of a block's."""
    only = {"blocks" if precision == "f32" else "warp_blocks": (block,)}
    monkeypatch.setitem(DEVICES, "cuda", replace(CUDA, **only))
    shapes, random = ((150, 424), (424, 70), (424, 70), (424, 141)), np.random.default_rng(0)
    x, a, b, other = (random.integers(-3, 4, shape).astype("f4") for shape in shapes)
    # The narrowest has no room for two products side by side.
    twin = "x" if block.columns > 16 else "same"
    text = f"""(float[n, 424] x, float[424, m] other) => (float y, float z) {{
        minus = Neg(x) same = Neg(minus)
        p = MatMul(x, a) q = MatMul({twin}, b) y = Mul(p, q) z = MatMul(x, other) }}"""
    sources(parse(tmp_path, text, a=a, b=b), "cuda", precision=precision)
    y, z = run_on(on_double, tmp_path, capability, x, other)
    np.testing.assert_array_equal(y, (x @ a) * (x @ b))
    np.testing.assert_array_equal(z, x @ other)


def run_on(on_double, folder, capability, *inputs):
    names = [f"in{number}.npy" for number in range(len(inputs))]
    for name, x in zip(names, inputs, strict=True):
        np.save(folder / name, x)
    words = os.environ["PACKRT_TEST_COMMAND"], "run", "model.so", *names, "--out", "."
    on_double("env", f"DOUBLE_CAPABILITY={capability}", *words)
    return [np.load(path) for path in sorted(folder.glob("[0-9].npy"))]


@pytest.mark.parametrize(
    ("depth", "width", "capability"),
    [
        (64, 64, 90),
        *(
            pytest.param(*case, marks=pytest.mark.deep)
            for case in ((20, 7, 70), (128, 136, 75), (200, 32, 80))
        ),
    ],
)
def test_attention_on_tensor_cores(tmp_path, on_double, depth, width, capability):
    """The keys come through a copy and the mask repeats, as exporters have them."""
    text = f"""(float[2, n, {depth}] q, float[m, 2, {depth}] k, float[2, m, {width}] v,
        bool[m] seen) => (float y) {{
        t = Transpose<perm = [1, 2, 0]>(k) s = MatMul(q, t) size = Shape(s) all = Expand(seen, size)
        bias = Where(all, zero, low) b = Add(s, bias) p = Softmax(b) y = MatMul(p, v) }}"""
    path = parse(tmp_path, text, zero=np.float32(0), low=np.float32(-1e9))
    assert "packrt_load_turned(&" in "".join(sources(path, "cuda", precision="f16").values())
    random, shapes = np.random.default_rng(0), ((2, 70, depth), (150, 2, depth), (2, 150, width))
    q, k, v = (random.integers(-2, 3, shape).astype("f4") / 4 for shape in shapes)
    seen = random.random(150) < 0.7
    weights = np.exp(q @ k.transpose(1, 2, 0)) * seen
    [got] = run_on(on_double, tmp_path, capability, q, k, v, seen)
    np.testing.assert_allclose(got, weights @ v / weights.sum(2, keepdims=True), atol=2e-4)


def test_a_float16_model_uses_tensor_cores_unasked(tmp_path, on_double):
    """But not for a float32 result, whose sums they would round more coarsely."""
    text = """(float16[2, 8, 5, 6] x) => (float16 y, float z) {
        c = Conv<pads = [1, 1, 1, 1]>(x, a) r = Relu(c) y = Conv<pads = [1, 1, 1, 1]>(r, a)
        wide = Cast<to = 1>(y) z = MatMul(wide, b) }"""
    random = np.random.default_rng(0)
    x, a, b = (random.integers(-1, 2, n).astype("f2") for n in ((2, 8, 5, 6), (8, 8, 3, 3), (6, 9)))
    path = parse(tmp_path, text, a=a, b=b.astype("f4"))
    assert "packrt_multiply" not in "".join(sources(path, "cuda", precision="f32").values())
    kernels = sources(path, "cuda")
    products = ["packrt_multiply" in text for name, text in kernels.items() if "product" in name]
    assert products == [True, True, False]
    for got, want in zip(run_on(on_double, tmp_path, 90, x), results(path, x), strict=True):
        np.testing.assert_array_equal(got, want)


def cubin(source, capability, path):
    folder = Path(os.environ["PACKRT_NVIDIA"]) / "cuda_nvrtc/lib"
    ctypes.CDLL(folder / "libnvrtc-builtins.so.12.9", ctypes.RTLD_GLOBAL)
    nvrtc, program, size = (
        ctypes.CDLL(folder / "libnvrtc.so.12"),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * 2)(
        b"--std=c++17", f"-arch=sm_{capability}{'a' * (capability == 90)}".encode()
    )
    assert nvrtc.nvrtcCompileProgram(program, 2, options) == 0
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetCUBIN(program, code := ctypes.create_string_buffer(size.value))
    path.write_bytes(code.raw)
    return path


@pytest.mark.parametrize(
    ("precision", "capability", "instructions"),
    [
        ("f32", 80, set()),
        ("f16", 75, {"HMMA.1688.F32"}),
        ("f16", 90, {"HMMA.16816.F32", *(f"HGMMA.64x{n}x16.F32" for n in (64, 128, 192))}),
        ("bf16", 80, {"HMMA.16816.F32.BF16"}),
    ],
)
def test_the_machine_code(tmp_path, precision, capability, instructions):
    text = """(float[b, 4, n, 64] x) => (float y) {
        t = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, t) p = Softmax(s) m = MatMul(p, x)
        h = MatMul(m, w) g = Gelu(h) y = LayerNormalization(g, gain) }"""
    path = parse(tmp_path, text, 20, w=np.ones((64, 256), "f4"), gain=np.arange(256, dtype="f4"))
    kernels, tools = (
        sources(path, "cuda", precision=precision),
        Path(os.environ["PACKRT_NVIDIA"], "cu13/bin"),
    )
    products = ["product"] * len(CUDA.blocks_for(None if precision == "f32" else precision))
    assert [name.split("_")[0] for name in kernels] == ["attention", *products, "rows"]
    found = set()
    for name, source in kernels.items():
        file = cubin(source, capability, tmp_path / "kernel.cubin")
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", file], text=True)
        assert " STACK:0 " in usage, f"{name} spills: {usage}"
        code = subprocess.run(
            [tools / "nvdisasm", "-c", file], capture_output=True, text=True
        ).stdout
        if name.startswith("rows"):
            assert "SHFL.BFLY" in code
        else:
            own = set(re.findall(r"HG?MMA\S*", code))
            assert bool(own) == bool(instructions), name
            assert re.search(r"LDG(STS)?\.E\S*\.128", code), name
            found |= own
    assert found == instructions


def test_a_call_waits_only_at_its_end(tmp_path, on_double):
    text = """(int64[n] i, int64[n] j) => (float y) {
        a = Gather(table, i) b = MatMul(a, table) c = Gather(b, j) y = Softmax(c) }"""
    sources(parse(tmp_path, text, table=np.eye(4, dtype="f4")), "cuda")
    script = """if True:
        import ctypes, os, sys, numpy, packrt
        main = packrt.Model(packrt.load_module("model.so"), "cuda")["main"]
        driver = ctypes.CDLL(os.environ["PACKRT_CUDA_LIBRARY"])
        calls = ctypes.create_string_buffer(1 << 16)
        for count in (3, 2):
            inputs = [packrt.tensor(numpy.arange(count), "cuda")] * 2
            driver.double_take_calls(calls)
            main(*inputs)
        driver.double_take_calls(calls)
        print(calls.value.decode(), file=sys.stderr)"""
    steps = re.findall("Launch|Synchronize", on_double(sys.executable, "-c", script))
    assert steps == ["Launch"] * (len(steps) - 1) + ["Synchronize"]
    assert len(steps) > 4


@pytest.mark.parametrize("target", [GPU])
def test_a_bad_value_gives_the_cpus_error(tmp_path, target):
    text = """(float[n] x, int64[m] i, int64[k] j, int32[k] d) => (float y, float z, int32 q) {
        y = Gather(x, i) u = Cast<to = 1>(d) z = ScatterElements(x, j, u) q = Div(d, d) }"""
    path = parse(tmp_path, text)
    cpu, gpu = (compiled(path, x, shapes={"n": (0, None)}) for x in (None, target))
    good = {
        "x": np.ones(3, "f4"),
        "i": np.zeros(700, "i8"),
        "j": np.array([1]),
        "d": np.ones(1, "i4"),
    }
    late = np.concatenate([np.zeros(300, "i8"), [2**40, 1, -9], np.full(300, 5)])
    for bad in (
        {"i": late},
        {"j": np.array([-(2**62)])},
        {"d": np.zeros(1, "i4")},
        {"x": np.ones(0, "f4")},
    ):
        with pytest.raises(packrt.InputError) as wanted:
            cpu.run(**good | bad)
        with pytest.raises(packrt.InputError, match=re.escape(str(wanted.value))):
            gpu.run(**good | bad)
    assert gpu.run(**good)["q"].numpy() == [1]


@pytest.mark.parametrize("target", [GPU])
def test_functions_of_floats(tmp_path, target):
    unary = "Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split()
    nodes = [f"{op}(x)" for op in unary] + [
        "Pow(x, y)",
        "Mod<fmod = 1>(x, y)",
        "Div(x, y)",
        "Sub(x, x)",
    ]
    body = " ".join(f"r{n} = {node}" for n, node in enumerate(nodes))
    joined = ", ".join(f"r{n}" for n in range(len(nodes)))
    path = parse(
        tmp_path,
        f"(float[n] x, float[n] y) => (float z) {{ {body} z = Concat<axis = 0>({joined}) }}",
    )
    sizes = [
        0,
        1e-20,
        1e-4,
        0.3,
        0.5,
        0.999,
        1,
        1.001,
        2,
        3,
        7,
        21.5,
        88,
        1e4,
        3e9,
        1e30,
        np.inf,
        np.nan,
    ]
    x, y = (a.reshape(-1) for a in np.meshgrid(*[np.float32([*sizes, *np.negative(sizes)])] * 2))
    [got], wide = results(path, x, y, target=target), x.astype("f8")
    with np.errstate(all="ignore"):
        wanted = [getattr(np, re.sub("^a", "arc", op.lower()))(wide) for op in unary]
        wanted = np.float32([*wanted, wide**y, np.fmod(wide, y), wide / y, wide - wide])
    for node, own, want in zip(nodes, got.reshape(len(nodes), -1), wanted, strict=True):
        np.testing.assert_allclose(own, want, 2e-5 if "Pow" in node else 2e-6, 2e-38, err_msg=node)


@pytest.mark.parametrize("target", [GPU])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_halves_are_rounded_to_the_nearest(tmp_path, target):
    text = """(float[n] x) => (float16 y, float z) {
        y = Cast<to = 10>(x) r = Round(y) z = Cast<to = 1>(r) }"""
    halves = np.arange(1 << 16, dtype="u2").view("f2").astype("f4")
    x = np.concatenate(
        [halves, (halves[1:] + halves[:-1]) / 2, halves * np.float32(1.0003), [1e9]], dtype="f4"
    )
    y, z = results(parse(tmp_path, text), x, target=target)
    np.testing.assert_array_equal(y, x.astype("f2"))
    np.testing.assert_array_equal(z, np.rint(x.astype("f2")))


@pytest.mark.parametrize("target", [GPU])
def test_many_blocks_sizes_and_tensors(tmp_path, target):
    """More of each than one axis of a launch, Vulkan's push constants and Metal's slots take."""
    axes, terms = [f"n{number}" for number in range(18)], [f"t{number}" for number in range(40)]
    text = f"""(float[{", ".join(axes)}] x, {", ".join(f"float[k] {name}" for name in terms)},
        int8[m] big) => (float y, float z, int8 w) {{
        y = Transpose(x) z = Sum({", ".join(terms)}) w = Neg(big) }}"""
    x = np.arange(96, dtype="f4").reshape(2, 3, 1, 2, *[1] * 11, 2, 2, 2)
    big = (np.arange(9_000_000) % 101).astype("i1")
    y, z, w = results(parse(tmp_path, text), x, *np.ones((40, 3), "f4"), big, target=target)
    assert np.array_equal(y, x.T) and z.tolist() == [40] * 3 and np.array_equal(w, -big)
    assert (
        max(x.count("[[buffer(") for x in sources(tmp_path / "model.onnx", "metal").values()) < 32
    )


def test_a_tensor_that_32_bits_cannot_count_is_refused(tmp_path):
    text = "(float[n, 1] a, float[1, m] b) => (float y) { y = Add(a, b) }"
    with pytest.raises(packrt.InputError, match="at most 2000000000 elements .* got 4900000000"):
        results(
            parse(tmp_path, text),
            np.ones((70_000, 1), "f4"),
            np.ones((1, 70_000), "f4"),
            target=GPU,
        )


def test_what_a_device_lacks_is_named(tmp_path):
    path = parse(tmp_path, "(double[n] x) => (double y) { y = Log(x) }")
    for target, lack in ("metal", "float64"), ("vulkan", "`log` of float64"):
        with pytest.raises(packrt_compile.CompileError, match=f"Log `y`.*: {target} has no {lack}"):
            sources(path, target)


def test_hips_kernels_agree_with_the_source(tmp_path):
    """AMD's compiler takes them, and they run on a double of its runtime."""
    settings = {
        "LD_LIBRARY_PATH": os.environ["PACKRT_HIP_FOLDER"],
        "PACKRT_HIP_LIBRARY": os.environ["PACKRT_HIP_DOUBLE"],
        "PACKRT_HIPRTC_LIBRARY": os.environ["PACKRT_HIPRTC_SPY"],
    }
    run = runner(tmp_path, settings | for_doubles(tmp_path))
    compile_and_compare(run, tmp_path, "rocm", "--precision", "f16")


def test_metals_kernels_are_well_formed(tmp_path):
    """Only as C++. Apple's compiler has never seen them."""
    (tmp_path / "metal_stdlib").write_text(METAL)
    kernels = sources(network(tmp_path), "metal", precision="f16")
    assert len(kernels) > 5
    command = ["g++", "-x", "c++", "-fsyntax-only", "-Wno-attributes", "-I", tmp_path, "-"]
    subprocess.run(command, input="".join(kernels.values()), text=True, check=True)


def test_oclgrind_finds_no_race_and_no_stray_access(tmp_path):
    root, log = Path(os.environ["PACKRT_OCLGRIND"]), tmp_path / "oclgrind.log"
    folders = root / "oclgrind", root, root / "x86_64-linux-gnu", os.environ["LD_LIBRARY_PATH"]
    settings = {
        "OCL_ICD_VENDORS": root / "oclgrind/liboclgrind-rt-icd.so",
        "LD_LIBRARY_PATH": ":".join(map(str, folders)),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_LOG": log,
    }
    compile_and_compare(runner(tmp_path, settings), tmp_path, "opencl")
    assert log.read_text() == ""
