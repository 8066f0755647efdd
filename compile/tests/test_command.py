"""The command and `compile`, on each kind of source and target."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import transformers

import packrt
import packrt_compile
from packrt_compile import __main__, compiler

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


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["packrt-compile", *map(str, words)])
        found, printed = __main__.main(), capsys.readouterr().err
        assert found == status, printed
        return printed

    return run


def load(path="model.so", **options):
    return packrt.Model(packrt.load_module(path), **options)


def test_it_compares_and_says_so(source, command):
    assert "largest difference" in command(source)
    np.testing.assert_allclose(load().run(x=X)["y"].numpy(), X @ WEIGHT, 1e-6)


def test_a_wrong_result_leaves_no_file(source, command, monkeypatch):
    honest = compiler.import_model

    def faulty(model, *rest):
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(WEIGHT * 1.01, "w"))
        return honest(model, *rest)

    monkeypatch.setattr(compiler, "import_model", faulty)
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
        (["--target", "vulkan"], "no code generator for vulkan"),
        (["--target", "rocm"], "cannot generate code for rocm"),
        (["-o", "nowhere/m.so"], "folder that exists"),
    ],
)
def test_wrong_options(source, command, options, words):
    assert words in command(source, *options, status=1)


def test_files_that_are_no_model(source, command, tmp_path):
    for content, words in [
        (b"", "expected an ONNX"),
        (b"version https://git-lfs", "LFS pointer"),
        (source.read_bytes()[:999], "expected an ONNX"),
    ]:
        source.write_bytes(content)
        assert words in command(source, status=1)
    torch.save({"w": torch.ones(1)}, "state.pt")
    assert "torch.export.save" in command("state.pt", status=1)
    assert "no file or folder" in command("absent.onnx", status=1)


def test_all_unsupported_nodes_are_named(tmp_path, command):
    text = """(float[2, 2] x) => (float a, float b, float c) {
        a = odd.Frob(x) d = Det(x) b = Relu(d) c = Transpose<perm = [0, 0]>(x) }"""
    printed = command(parse(tmp_path, text), "-o", tmp_path / "m.so", status=1)
    for words in (
        "odd.Frob is not supported: node `a`",
        "Det is not supported: node `d`",
        "node `c`",
    ):
        assert words in printed


@pytest.mark.parametrize("target", ["cuda", "metal"])
def test_gpus_that_are_absent(source, command, target):
    assert "not compared" in command(source, "--target", target)
    assert target in [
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
    assert "fmla" in subprocess.check_output(
        ["aarch64-linux-gnu-objdump", "-d", "model.so"], text=True
    )


def test_a_module_and_its_archive(tmp_path, command):
    module, x = torch.nn.Sequential(torch.nn.Linear(20, 3), torch.nn.Dropout()), torch.from_numpy(X)
    report = packrt_compile.compile(
        module, tmp_path / "a.so", example_inputs=x, dynamic_shapes=({0: "batch"},)
    )
    assert report.largest_difference < 1e-5
    assert module.training
    program = torch.export.export(
        module.eval(), (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=6)},)
    )
    torch.export.save(program, tmp_path / "b.pt2")
    assert "comparing with PyTorch" in command(tmp_path / "b.pt2", "-o", tmp_path / "b.so")
    for name in ("a.so", "b.so"):
        np.testing.assert_allclose(
            load(tmp_path / name)["main"](x[:1]).numpy(), module(x[:1]).detach(), 1e-5, 1e-6
        )
    with pytest.raises(packrt.InputError):
        load(tmp_path / "b.so")["main"](torch.ones(7, 20))


def test_a_hugging_face_folder(tmp_path, command):
    config = transformers.RobertaConfig(
        vocab_size=40,
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=30,
        max_position_embeddings=70,
        type_vocab_size=1,
    )
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path / "tiny")
    assert "largest difference" in command(tmp_path / "tiny", "-o", tmp_path / "m.so")
    model, ids = load(tmp_path / "m.so"), np.full((1, 69), 5)
    assert list(model.run(input_ids=ids[:, 1:], attention_mask=np.ones((1, 68), "i8"))) == [
        "logits"
    ]
    with pytest.raises(packrt.InputError, match="input_ids"):
        model.run(input_ids=ids, attention_mask=np.ones_like(ids))
