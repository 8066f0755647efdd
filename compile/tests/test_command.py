"""The command and `compile`, on each kind of source and target."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import packrt
import packrt_compile
from packrt_compile import compiler
from packrt_compile.targets import choice

from support import parse

WEIGHT = np.arange(20 * 30, dtype="f4").reshape(20, 30) / 600
X = np.ones((2, 20), "f4")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    return parse(
        tmp_path, "(float[batch, 20] x) => (float[batch, 30] y) { y = MatMul(x, w) }", w=WEIGHT
    )


def load(path="model.so", **options):
    return packrt.Model(packrt.load_module(path), **options)


def test_it_compares_and_says_so(source, command):
    assert "largest difference" in command(source)
    np.testing.assert_allclose(load().run(x=X)["y"].numpy(), X @ WEIGHT, 1e-6)


def test_a_wrong_result_leaves_no_file(source, command, monkeypatch):
    honest = compiler.import_models

    def faulty(models):
        models["main"].proto.graph.initializer[0].CopyFrom(
            onnx.numpy_helper.from_array(WEIGHT * 1.01, "w")
        )
        return honest(models)

    monkeypatch.setattr(compiler, "import_models", faulty)
    assert "wrong result: `y`" in command(source, "--weights-apart", status=1)
    assert list(source.parent.iterdir()) == [source]


def test_weights_apart_and_external_data(source, command, tmp_path):
    onnx.save(
        onnx.load(source),
        "big.ONNX",
        format="protobuf",
        save_as_external_data=True,
        location="big.data",
    )
    command("big.ONNX", "--weights-apart", "-o", "a b;.so")
    model = load("a b;.so", weights=packrt.load_weights("a b;.safetensors"))
    np.testing.assert_allclose(model.run(X)["y"].numpy(), X @ WEIGHT, 1e-6)
    safetensors.numpy.save_file({"mine": X}, "model.safetensors")
    assert "did not write it" in command(source, "--weights-apart", status=1)
    (tmp_path / "big.data").unlink()
    assert "big.data, which is not beside it" in command("big.ONNX", status=1)


def test_a_library_refuses_the_weights_of_another(source, command, tmp_path):
    text = "(float[n, 20] x) => (float[n, 30] y) { p = MatMul(x, w) y = Add(p, b) }"
    for name, scale in (("first", 1), ("second", 2)):
        path = parse(tmp_path, text, w=WEIGHT * scale, b=WEIGHT[scale])
        command(path, "--weights-apart", "-o", f"{name}.so")
    with pytest.raises(KeyError, match="the file that was compiled with this library"):
        load("first.so", weights=packrt.load_weights("second.safetensors"))


def test_positions_stay_in_the_library(source, command, tmp_path):
    text = "(float[n, 20] x) => (float y) { p = MatMul(x, w) y = Gather<axis = 1>(p, places) }"
    command(parse(tmp_path, text, w=WEIGHT, places=np.arange(999) % 30), "--weights-apart")
    assert [w.dtype for w in safetensors.numpy.load_file("model.safetensors").values()] == ["f4"]


@pytest.mark.parametrize(
    ("shape", "refused"),
    [("batch=2", 3), ("batch=2:4", 1), ("batch = :2", 3), ("x=2x20", 1), ("x=[2, 20]", 3)],
)
def test_shapes(source, command, shape, refused):
    command(source, "--shape", shape)
    assert load().run(X)["y"].shape == (2, 30)
    with pytest.raises(packrt.InputError):
        load().run(np.ones((refused, 20), "f4"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--shape", "size=2"], "axes ['batch']"),
        (["--shape", "x=2,21"], "fixes axis 1"),
        (["--shape", "batch"], "expected AXIS=SIZE"),
        (["--target", "z80"], "expected one of"),
        (["--target", "webgpu"], "got one of the kind webgpu"),
        (["--precision", "f16"], "f32 or bf16 for a CPU"),
        (["--revision", "v1"], "needs the name of a model on the hub"),
        (["--tolerance", "-1"], "tolerance of zero or more"),
        (["-o", "nowhere/m.so"], "folder that exists"),
        (["-o", "new/"], "folder that exists"),
    ],
)
def test_wrong_options(source, command, options, words):
    assert words in command(source, *options, status=1)


def test_a_librarys_name_need_not_end_in_so(source, command, tmp_path):
    for name in ("plain", "plain", "model.bin", "MODEL.SO"):
        command(source, "-o", name)
        np.testing.assert_allclose(load(name).run(x=X)["y"].numpy(), X @ WEIGHT, 1e-6)
    (tmp_path / "notes").write_text("mine")
    assert "notes exists, and is no library" in command(source, "-o", "notes", status=1)
    assert "is no library" in command(source, "-o", shutil.copy(shutil.which("nm"), "nm"), status=1)
    assert "is the model itself" in command(shutil.copy(source, "mine.so"), status=1)
    assert "cannot end in .onnx" in command(source, "-o", source, status=1)
    assert "m.DLL will be a library for linux" in command(source, "-o", "m.DLL")
    assert "only a language model" in command(source, "--kind", "folder", status=1)
    assert (tmp_path / "notes").read_text() == "mine"


def test_tvms_runtime_checks_if_packrt_is_absent(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "packrt", None)
    for is_apart in (False, True):
        assert (
            packrt_compile.compile(source, "m.so", weights_apart=is_apart).largest_difference < 1e-4
        )


def test_examples_and_constants_as_people_give_them(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(tmp_path, "(float[batch, 20] x, float s) => (float y) { y = Mul(x, s) }")
    np.save("big.npy", np.asfortranarray(X.astype(">f4")))
    (tmp_path / "._other.onnx").write_bytes(b"what macOS keeps beside a file")
    model = model.rename("other.onnx")
    said = command(".", "-o", "model.so", "--example", "x=big.npy", "--constant", "s=-.5")
    assert "largest difference" in said and "not compared" not in said
    np.testing.assert_array_equal(np.from_dlpack(load()["main"](X)), X * -0.5)
    np.save("wide.npy", X.astype("f8"))
    said = command(model, "--example", "x=wide.npy", status=1)
    assert "expected x: float32[batch, 20], got float64[2, 20]" in said

    command(model, "-o", "model.so")
    run = [os.environ["PACKRT_TEST_COMMAND"], "run", "model.so", "big.npy", "2", "--out", "."]
    subprocess.run(run, check=True)
    np.testing.assert_array_equal(np.load("0.npy"), X * 2)


def test_files_that_are_no_model(source, command, tmp_path):
    for content, words in [
        (b"", "expected an ONNX"),
        (b"version https://git-lfs", "LFS pointer"),
        (source.read_bytes()[:999], "cut short or damaged"),
    ]:
        source.write_bytes(content)
        assert words in command(source, status=1)
    torch.save({"w": torch.ones(1)}, "state.pt")
    assert "torch.export.save" in command("state.pt", status=1)
    assert "no file or folder" in command("absent.onnx", status=1)


def test_all_unsupported_nodes_are_named(tmp_path, command):
    text = """(float[2, 2] x) => (float a, float b, float c) {
        a = odd.Frob(x) d = ImageDecoder(x) b = Relu(d) c = Transpose<perm = [0, 0]>(x) }"""
    printed = command(parse(tmp_path, text), "-o", tmp_path / "m.so", status=1)
    for words in (
        "odd.Frob is not supported: node `a`",
        "ImageDecoder is not supported: node `d`",
        "node `c`",
    ):
        assert words in printed


@pytest.mark.parametrize("target", ["cuda", "metal", "rocm"])
def test_gpus_that_are_absent(source, command, target):
    assert "not compared" in command(source, "--target", target, "--quiet")
    assert target.replace("rocm", "hip") in [
        part.strip()
        for part in subprocess.check_output(
            [os.environ["PACKRT_TEST_COMMAND"], "inspect", "model.so"], text=True
        ).split()
    ]
    with pytest.raises(ValueError, match=f"compiled for {target}"):
        load().run(X)


def test_a_cpu_that_lacks_the_instructions(source, command):
    command(source, "--target", "x86-64-v4", "--no-check")
    old = ["qemu-x86_64", "-cpu", "Nehalem", os.environ["PACKRT_TEST_COMMAND"], "bench", "model.so"]
    done = subprocess.run(old, capture_output=True, text=True, check=False)
    assert (done.returncode, "this CPU lacks (avx, avx2" in done.stderr) == (1, True), done.stderr


def test_aarch64(source, command, tmp_path):
    assert "not compared" in command(source, "--target", "aarch64")
    assert "fmla" in subprocess.check_output(["llvm-objdump", "-d", "model.so"], text=True)


def test_a_cpu_that_llvm_does_not_know(monkeypatch):
    known = choice.this_machine()
    monkeypatch.setattr(choice.codegen, "llvm_get_system_cpu", lambda: "generic")
    assert choice.this_machine().name == known.name


def test_a_full_disk_is_an_error(source, tmp_path):
    script = f"""
import resource, packrt_compile
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    packrt_compile.compile({str(source)!r}, "model.so")
except packrt_compile.CompileError as error:
    print(error)"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("writing model.so: ") and "File too large" in printed
    assert list(tmp_path.iterdir()) == [source]


def test_two_compiles_share_a_folder(source):
    def meanwhile(text):
        if text.startswith("comparing"):
            packrt_compile.compile(source, "other.so", check=False)

    assert packrt_compile.compile(source, "model.so", progress=meanwhile).library.exists()
    assert (source.parent / "other.so").exists()


def test_sigterm_leaves_nothing(source, tmp_path):
    script = f"""
import os, signal, packrt_compile
def stop(text):
    if text.startswith("comparing"):
        os.kill(os.getpid(), signal.SIGTERM)
packrt_compile.compile({str(source)!r}, "model.so", progress=stop)"""
    assert subprocess.call([sys.executable, "-c", script]) == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [source]
