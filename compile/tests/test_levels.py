"""One library for every processor: each level's kernels, emulated here and chosen under qemu."""

import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import packrt
import packrt_compile
from packrt_compile.targets import choice
from packrt_compile.targets.levels import LEVELS

from support import assert_agrees, parse

RANDOM = np.random.default_rng(0)
# No size but the depth fills a tile. Small whole numbers, and blocks that span 255, are exact.
WEIGHTS, BYTES = RANDOM.integers(-7, 8, (128, 83)), RANDOM.integers(-128, 128, (128, 83), "i1")
WEIGHTS[::32] = -8
X = RANDOM.integers(-100, 156, (37, 128))
X[:, ::32], X[:, 1::32] = -100, 155
TEXT = """(float[n, 128] x, uint8[n, 128] u) => (float y, int32 z) {
    y = MatMul(x, weights) z = MatMulInteger(u, bytes) }"""
INPUTS = X.astype("f4"), (X + 100).astype("u1")
WANTED = X @ WEIGHTS, (X + 100) @ BYTES
WAYS = {"bf16": {"precision": "bf16"}, "int4": {"quantize": "int4"}, "int8": {"quantize": "int8"}}


def library(folder, target, text=TEXT, **options):
    path = parse(folder, text, weights=WEIGHTS.astype("f4"), bytes=BYTES)
    return packrt_compile.compile(
        path, folder / "m.so", target=target, check=False, **options
    ).library


def expect_right(got, way, rows=None):
    """Only int8's scales do not hold these weights exactly."""
    np.testing.assert_allclose(got[0], WANTED[0][:rows], atol=70 * (way == "int8") + 0.05)
    np.testing.assert_array_equal(got[1], WANTED[1][:rows])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "machine",
    [choice.at_level(name, level) for name, own in LEVELS.items() for level in own],
    ids=lambda machine: machine.name,
)
def test_a_level_in_plain_arithmetic(tmp_path, machine, way):
    emulated = replace(machine, emulator=choice.this_machine().target)
    main = packrt.Model(packrt.load_module(library(tmp_path, emulated, **WAYS[way])))["main"]
    for rows in None, 1:
        expect_right([result.numpy() for result in main(*(x[:rows] for x in INPUTS))], way, rows)


class Attending(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])


@pytest.mark.parametrize(
    ("name", "level", "width"), [("x86_64", -2, 38), ("x86_64", -2, 64), ("aarch64", -1, 10)]
)
def test_attention_in_pairs_of_halves(tmp_path, name, level, width):
    def case(queries, keys):
        q, k, v = (RANDOM.standard_normal((2, 3, n, width), "f4") for n in (queries, keys, keys))
        mask = np.ones((2, keys), bool)
        mask[1, : keys // 3] = mask[1, keys - keys // 4 :] = False
        return [q, k, v, mask]

    inputs = (*map(torch.from_numpy, case(5, 7)),)
    axes = {"q": {2: "n"}, "k": {2: "m"}, "v": {2: "m"}, "mask": {1: "m"}}
    path = tmp_path / "model.onnx"
    torch.onnx.export(
        Attending(), inputs, path, input_names=[*axes], dynamic_axes=axes, dynamo=False
    )
    machine = choice.at_level(name, LEVELS[name][level])
    emulated = replace(machine, emulator=choice.this_machine().target)
    cases = [case(*sizes) for sizes in ((1, 1), (9, 4), (33, 35), (300, 1031))]
    assert_agrees(path, cases, emulated, 2e-2, precision="bf16")
    with pytest.raises(AssertionError):  # or the operands were not rounded
        assert_agrees(path, cases, emulated, 1e-4, precision="bf16")


@pytest.mark.parametrize(
    ("target", "way", "instructions"),
    [
        (
            "x86-64",
            "bf16",
            "tdpbf16ps tdpbusd ldtilecfg tilerelease vdpbf16ps {vex} vpdpbusd pmaddwd",
        ),
        ("x86-64", "int4", "vpmaddubsw vpdpbusd"),
        ("aarch64", "bf16", "bfdot sdot usdot"),
    ],
)
def test_a_library_has_each_instruction(tmp_path, target, way, instructions):
    tool = "objdump" if target == "x86-64" else "llvm-objdump"
    code = subprocess.check_output([tool, "-d", library(tmp_path, target, **WAYS[way])], text=True)
    assert set(instructions.split()) <= set(code.split())


def test_each_processor_takes_its_own_kernels(tmp_path):
    built = library(tmp_path, "x86-64", quantize="int4")
    for name, array in zip("xu", INPUTS, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    # The last has AVX2's registers and not all the rest of its level.
    for cpu, is_wide in ("qemu64", False), ("Haswell", True), ("Haswell,-bmi2", False):
        watch = "-d", "in_asm", "-D", "log", "-cpu", cpu
        words = os.environ["PACKRT_TEST_COMMAND"], "run", built, "x.npy", "u.npy", "--out", "."
        subprocess.run(
            ["qemu-x86_64", *watch, *words], cwd=tmp_path, check=True, capture_output=True
        )
        expect_right([np.load(tmp_path / f"{n}.npy") for n in range(2)], "int4")
        assert ("vpmaddubsw" in (tmp_path / "log").read_text()) == is_wide


def test_the_default_is_every_processor_and_has_its_weights_once(tmp_path):
    path = parse(
        tmp_path,
        "(float[n, 999] x) => (float y) { y = MatMul(x, w) }",
        w=RANDOM.random((999, 1024), "f4"),
    )
    subprocess.run(["packrt-compile", path, "-q"], cwd=tmp_path, check=True)
    assert (tmp_path / "model.so").stat().st_size < 1.1 * path.stat().st_size
    words = "qemu-x86_64", "-cpu", "qemu64", os.environ["PACKRT_TEST_COMMAND"], "bench", "--runs=1"
    subprocess.run([*words, "model.so"], cwd=tmp_path, check=True, capture_output=True)
    assert "__level" not in subprocess.check_output(
        ["nm", "-D", "--defined-only", tmp_path / "model.so"], text=True
    )
