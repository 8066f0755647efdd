"""Runs libraries for aarch64, with the command that the arguments give, beside this machine's."""

import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import torch

import packrt
import packrt_compile

from language import compile_model, make
from support import parse, results
from test_classical import X, ensemble_of

with tempfile.TemporaryDirectory() as name:
    folder, nn = pathlib.Path(name), torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 22, 3), nn.GELU(), nn.Conv2d(22, 22, 3, groups=22), nn.Flatten(2)
    module = nn.Sequential(*layers, nn.TransformerEncoderLayer(36, 3, 50, batch_first=True)).eval()
    x = torch.randn(2, 3, 10, 10)
    packrt_compile.compile(module, folder / "m.so", example_inputs=x, target="aarch64")
    np.save(folder / "x.npy", x.numpy())
    subprocess.run([*sys.argv[1:], "run", "m.so", "x.npy", "--out", "."], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "0.npy"), module(x).detach(), atol=1e-4)

    weight, bytes_ = (
        np.random.default_rng(0).integers(256, size=(n, 64), dtype="u1") for n in (64, 13)
    )
    text = "(uint8[n, 64] x) => (int32 y) { y = MatMulInteger(x, w) }"
    target = '{"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+i8mm"]}'
    packrt_compile.compile(parse(folder, text, w=weight.view("i1")), folder / "m.so", target=target)
    np.save(folder / "x.npy", bytes_)
    subprocess.run([*sys.argv[1:], "run", "m.so", "x.npy", "--out", "."], cwd=folder, check=True)
    np.testing.assert_array_equal(
        np.load(folder / "0.npy"), bytes_.astype("i4") @ weight.view("i1")
    )

    packrt_compile.compile(trees := ensemble_of(folder), folder / "m.so", target="aarch64")
    np.save(folder / "x.npy", rows := X[:, :2])
    subprocess.run([*sys.argv[1:], "run", "m.so", "x.npy", "--out", "."], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "0.npy"), results(trees, rows.copy())[0], 1e-6)

    for quantize in ("f16", "int4"):
        here, there = (
            compile_model(make("llama"), folder, target or "here", target=target, quantize=quantize)
            for target in (None, "aarch64")
        )
        want = packrt.LanguageModel(here).generate("Hello there", temperature=0, max_tokens=20)
        list(want)
        command = ["generate", there, "Hello there", "--temperature=0", "--max-tokens=20", "--json"]
        assert (
            json.loads(subprocess.check_output([*sys.argv[1:], *command]))["tokens"] == want.tokens
        )
