"""A library does what its module does, or says that it cannot. The module stays as it was."""

import collections
import copy
import math
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import packrt
import packrt_compile

X = np.ones((2, 20), "f4")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def load(path):
    return packrt.Model(packrt.load_module(path))


def build(folder, module, *example, **options):
    packrt_compile.compile(module, folder / "m.so", example_inputs=example or None, **options)
    return load(folder / "m.so")["main"]


def assert_right_or_refused(main, module, right, refused):
    for x in map(torch.randn, right):
        np.testing.assert_allclose(main(x).numpy(), module(x).detach(), 1e-4, 1e-5, strict=True)
    for x in map(torch.randn, refused):
        with pytest.raises(packrt.InputError, match="input `"):
            main(x)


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


def centred(x):
    return x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x


def padded(x):
    return (functional.pad(x, (0, 8 - x.shape[1] % 8)) if x.shape[1] % 8 else x).softmax(1)


def by_aspect(x):
    return x + 1 if 2 * x.shape[1] > 3 * x.shape[0] and math.ceil(x.shape[1] / 4) != 5 else x


BOTH = {0: "rows", 1: "columns"}


@pytest.mark.parametrize(
    ("function", "axes", "right", "refused"),
    [
        (centred, BOTH, [(1, 2)], [(2, 1)]),
        (torch.neg, {1: Dim("n", min=2, max=20)}, [(2, 2)], [(2, 1), (2, 21)]),
        (padded, BOTH, [(1, 8), (3, 24)], [(2, 13)]),
        (by_aspect, BOTH, [(2, 4), (1, 21)], [(2, 3), (2, 17)]),
        (lambda x: -x if x.shape[0] == 1 and x.shape[1] > 99 else x, BOTH, [], [(1, 100)]),
        (lambda x: x.flip(1), {1: 4 * Dim("quarter")}, [(2, 8)], [(2, 10)]),
    ],
)
def test_a_branch_on_a_size_becomes_a_check(tmp_path, function, axes, right, refused):
    main = build(tmp_path, Calls(function), torch.zeros(2, 16), dynamic_shapes=(axes,))
    assert_right_or_refused(main, function, right, refused)


def test_pytorchs_own_branches_do_not_rule_out_a_size_of_one(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 20, batch_first=True).eval()
    main = build(tmp_path, layer, torch.randn(2, 5, 16), dynamic_shapes=(BOTH,))
    assert_right_or_refused(main, layer, [(1, 1, 16), (1, 7, 16), (3, 1, 16)], [])


@pytest.mark.deep
def test_nor_do_those_in_an_archive_or_in_generated_code(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    axes = {0: Dim("batch"), 1: Dim("n", max=99)}
    program = torch.export.export(layer, (torch.randn(2, 5, 8),), dynamic_shapes=(axes,))
    assert_right_or_refused(build(tmp_path, program), layer, [(1, 1, 8), (2, 1, 8)], [])
    # PyTorch generates that code only for the first LSTM of a process.
    script = """import sys, torch, packrt, packrt_compile
lstm, x = torch.nn.LSTM(4, 5, batch_first=True), torch.ones(2, 3, 4)
packrt_compile.compile(lstm, sys.argv[1], example_inputs=x, dynamic_shapes=({0: "b"},), check=False)
packrt.Model(packrt.load_module(sys.argv[1]))["main"](x[:1])"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "lstm.so"], check=True)


def test_pytorchs_rounding_of_positions_passes_the_check(tmp_path):
    resize = Calls(lambda x: functional.interpolate(x, (224, 224), mode="bicubic"))
    x = torch.randn(1, 1, 300, 400)
    np.testing.assert_allclose(build(tmp_path, resize, x)(x).numpy(), resize(x), atol=1e-3)


def test_the_guards_of_an_archive(tmp_path, command):
    module = Calls(lambda x: x.flip(1) if x.shape[0] > x.shape[1] else x + 1)
    program = torch.export.export(module, (torch.ones(4, 6),), dynamic_shapes=([Dim.AUTO] * 2,))
    torch.export.save(program, archive := tmp_path / "m.pt2")
    assert "least size of 2" in command(archive, "-o", tmp_path / "m.so", "--quiet")
    model = load(tmp_path / "m.so")
    assert_right_or_refused(model["main"], module, [(3, 3)], [(5, 4), (1, 4)])
    rows = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    command(archive, "-o", tmp_path / "m.so", "--shape", f"{rows}=1:")
    assert_right_or_refused(load(tmp_path / "m.so")["main"], module, [(1, 4)], [(5, 4)])
    assert "<=" in command(archive, "-o", tmp_path / "m.so", "--shape", "x=9,3", status=1)


class Remembers(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("past", torch.zeros(2))
        self.weight, self.last, self.calls = nn.Parameter(torch.ones(2)), None, 0
        self.box = types.SimpleNamespace(frames=[], inner=types.SimpleNamespace(seen=set()))
        self.step = step

    def forward(self, x):
        return self.step(self, x)


def previous(self, x):
    before, self.last = x if self.last is None else self.last, x
    return x - before


def peak(self, x):
    self.last = x if self.last is None else torch.maximum(self.last, x)
    return x / self.last


def counting(self, x):
    self.calls += 1
    return x * (self.calls < 100)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda self, x: self.past.add_(x) * 2, "`past`"),
        (lambda self, x: self.weight.data.mul_(2) * x, "`weight`"),
        (lambda self, x: self.box.frames.append(x) or sum(self.box.frames), "`box.frames.0`"),
        (counting, "`calls`"),
        (peak, "`last`"),
        (lambda self, x: self.box.inner.seen.add(len(self.box.inner.seen)) or x, "`box.inner.seen"),
        (previous, "earlier calls"),
        (lambda self, x: x * np.random.rand(), "random numbers"),
    ],
)
def test_state_is_refused_and_left_alone(tmp_path, step, words):
    module = Remembers(step)
    with pytest.raises(packrt_compile.CompileError, match=words):
        build(tmp_path, module, torch.ones(2), check=False)
    assert (module.past.tolist(), module.weight.tolist()) == ([0, 0], [1, 1])
    assert (module.last, module.calls, module.box.frames, module.training) == (None, 0, [], True)


def test_state_in_a_program_or_an_input_is_refused(tmp_path):
    program = torch.export.export(
        Remembers(lambda self, x: self.past.add_(x) * 2), (torch.ones(2),)
    )
    with pytest.raises(packrt_compile.CompileError, match="`past`"):
        build(tmp_path, program)

    class Appends(nn.Module):
        def forward(self, x, cache):
            cache[0] = x
            return cache.sum(0)

    with pytest.raises(packrt_compile.CompileError, match="writes to its input `cache`"):
        build(tmp_path, Appends(), torch.ones(2), torch.zeros(3, 2))


def test_compiling_changes_neither_the_module_nor_its_examples(tmp_path):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout())
    x, before, generator = (
        -torch.ones(2, 3),
        copy.deepcopy(module.state_dict()),
        torch.get_rng_state(),
    )
    module.counts = collections.Counter(a=3)
    with pytest.warns(UserWarning, match="the library does not"):
        main = build(tmp_path, module, x)
    assert module.counts == {"a": 3}
    assert (x == -1).all() and module[2].training and torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_allclose(main(x).numpy(), 0)


def test_weights_that_have_no_values_yet_are_refused(tmp_path):
    with pytest.raises(packrt_compile.CompileError, match="`weight` has no value yet"):
        build(tmp_path, nn.LazyLinear(3), torch.ones(2))
