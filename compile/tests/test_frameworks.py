"""A compiled model in place of ONNX Runtime's session, and inside PyTorch and JAX."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import packrt
import packrt.jax
import packrt.torch

from support import compiled, parse

# The second output's size is a formula of the input's.
GRAPH = """(float[n, m] x, int64[n] shift) => (float[n, m] y, float[n, h] halves, int64[n] best) {
    wide = Cast<to = 1>(shift)  column = Unsqueeze(wide, one)  y = Add(x, column)
    halves = Slice(y, zero, end, one, two)  best = ArgMax<axis = 1, keepdims = 0>(y)
}"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = parse(tmp_path_factory.mktemp("m"), GRAPH, zero=[0], one=[1], two=[2], end=[2**40])
    onnx.helper.set_model_props(model := onnx.load(path), {"character": "a\né"})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def model(source):
    return compiled(source)


def case(source, n, m):
    inputs = {"x": np.random.default_rng(n).random((n, m), "float32"), "shift": np.arange(n)}
    return inputs, onnxruntime.InferenceSession(source).run(None, inputs)


def assert_same(got, want):
    for one, other in zip(got, want, strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_session_answers_as_onnx_runtimes(source, model):
    def use(runtime, file):
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        inputs, _ = case(source, 3, 5)
        arrays = session.run(None, inputs)
        arrays += session.run(["best", "y"], inputs | {"shift": [4, 5, 6]}, runtime.RunOptions())
        ports = [
            (x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()[:1]
        ]
        facts = [(type(x), x.dtype, x.flags.writeable, x.flags.c_contiguous) for x in arrays]
        metadata = session.get_modelmeta().custom_metadata_map
        return [x.tolist() for x in arrays], facts, ports, session.get_providers(), metadata

    library, expected = source.with_suffix(".so"), use(onnxruntime, source)
    assert use(packrt, library) == use(packrt, library.read_bytes()) == expected

    session, options = packrt.InferenceSession(library), packrt.RunOptions()
    with pytest.raises(packrt.InputError, match="'halves', 'best'.*'z'"):
        session.run(["z"], case(source, 1, 1)[0])
    options.terminate = True
    with pytest.raises(packrt.CancelledError):
        session.run(None, case(source, 1, 1)[0], options)
    with pytest.raises(ValueError, match="ONNX.*packrt-compile"):
        packrt.InferenceSession(source)


def test_pytorch_compiles_it_once_for_all_sizes(source, model):
    wrapped = packrt.torch.wrap(model)
    whole = torch.compile(
        lambda x, shift: [y + 0 for y in wrapped(x * 1, shift=shift)],
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ((3, 5), (4, 8), (9, 7)):
            inputs, expected = case(source, *sizes)
            for function in (
                whole,
                wrapped,
                copy.deepcopy(wrapped),
                pickle.loads(pickle.dumps(wrapped)),
            ):
                assert_same(function(*map(torch.from_numpy, inputs.values())), expected)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        wrapped(torch.ones(2, 2, requires_grad=True), torch.arange(2))[0].sum().backward()
    with pytest.raises(packrt.InputError, match="shift"):
        wrapped(torch.ones(2, 2))


def test_a_size_that_values_decide(tmp_path):
    model = compiled(parse(tmp_path, "(float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
    whole = torch.compile(packrt.torch.wrap(model), fullgraph=True, backend="aot_eager")
    assert whole(torch.tensor([0.0, 2, 0, 3])).tolist() == [[1, 3]]
    with pytest.raises(ValueError, match="shape of `y`"):
        packrt.jax.wrap(model)(np.ones(3, "float32"))


@pytest.mark.parametrize("is_wide", [False, True])
def test_jax_jits_it(source, model, is_wide):
    with jax.enable_x64(is_wide):
        wrapped = packrt.jax.wrap(model)
        whole = jax.jit(lambda x, shift: [y + 0 for y in wrapped(x * 1, shift=shift)])
        for sizes in ((3, 5), (4, 8)):
            inputs, expected = case(source, *sizes)
            assert_same(whole(**inputs), expected)
            assert_same(wrapped(**inputs), expected)
        twice = jax.vmap(whole)(*(np.stack([x, x]) for x in inputs.values()))
        assert_same([y[1] for y in twice], expected)


def test_neither_framework_is_copied(tmp_path):
    model = compiled(parse(tmp_path, "(float[n] x) => (float[n] y) { y = Neg(x) }"))
    staged = model.device.memory_stats()["staged"]
    assert packrt.jax.wrap(model)(jax.numpy.ones(1 << 16))[0] == -1
    assert model.stats()["peak"] < 1 << 10
    assert packrt.torch.wrap(model)(torch.ones(1 << 16))[0] == -1
    assert model.device.memory_stats()["staged"] == staged


def test_importing_packrt_imports_no_framework():
    text = "import packrt, sys; assert not {'jax', 'numpy', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", text], check=True)
