"""Warm calls replay one CUDA graph, as the double of NVIDIA's driver shows."""

import ctypes
import inspect
import json
import os
import sys
import threading

import numpy as np
import pytest

import packrt
import packrt_compile

from support import parse
from test_gpu_kernels import on_double  # noqa: F401

# A process chooses its driver once, so each function here runs in one of its own, after this.
PRELUDE = "import ctypes, os, threading, numpy as np, packrt, pytest"
NETWORK = """(float[n, 4] x, int64[n] i) => (float y) {
    a = Gather(table, i) b = Add(a, x) y = MatMul(b, matrix) }"""


def driver():
    return ctypes.CDLL(os.environ["PACKRT_CUDA_LIBRARY"])


def count_calls(work, *names):
    """How many of the driver's calls during `work` have each name in theirs."""
    calls = ctypes.create_string_buffer(1 << 16)
    driver().double_take_calls(calls)
    work()
    driver().double_take_calls(calls)
    return [calls.value.decode().count(name) for name in names]


def run_alone(run, *functions):
    """Calls the last of `functions`, which may use the others."""
    sources = map(inspect.getsource, (driver, count_calls, *functions))
    run(sys.executable, "-c", "\n".join([PRELUDE, *sources, f"{functions[-1].__name__}()"]))


def calls_of_every_kind():
    os.environ["PACKRT_CUDA_GRAPHS"] = "6"
    model, weights = packrt.Model(packrt.load_module("model.so"), "cuda"), np.load("weights.npz")
    gpu, kept = model.device, []

    def call(rows, seed=0):
        random = np.random.default_rng(seed)
        x, i = random.standard_normal((rows, 4), "f4"), random.integers(0, 5, rows)
        got = model["main"](packrt.tensor(x, gpu), packrt.tensor(i, gpu))
        kept.append((got, (weights["table"][i] + x) @ weights["matrix"]))

    def check():
        while kept:
            got, want = kept.pop()
            np.testing.assert_allclose(got.numpy(), want, atol=1e-5)

    def work(rows, seed=0):
        return count_calls(lambda: call(rows, seed), "BeginCapture", "GraphLaunch", "LaunchKernel")

    def graphs():
        driver().double_live(counts := (ctypes.c_int * 5)())
        return counts[4]

    [_, _, kernels] = first = work(3)
    assert first[:2] == [0, 0] and kernels > 1
    assert [work(3, seed) for seed in (1, 2, 3)] == [[1, 1, kernels], [0, 1, 0], [0, 1, 0]]
    assert [work(0)[1] for _ in range(3)] == [0, 1, 1]
    with pytest.raises(packrt.InputError, match="got 5"):
        model["main"](np.zeros((3, 4), "f4"), np.array([0, 5, 0]))
    call(3, 4)
    check()

    # The driver has no memory for this graph.
    call(900)
    driver().double_fail(b"GraphInstantiate", 2)
    assert work(900)[:2] == [1, 0]
    assert work(900)[:2] == [0, 0]

    def repeat(worker):
        with packrt.Stream(gpu) if worker < 2 else packrt.Stream.current(gpu):
            for seed in range(40):
                call(3, 100 * worker + seed)
            packrt.Stream.current(gpu).synchronize()

    workers = [threading.Thread(target=repeat, args=[number]) for number in range(5)]
    for step in threading.Thread.start, threading.Thread.join:
        [*map(step, workers)]
    assert len(kept) == 203 and graphs() == 4
    check()

    rounds = [np.sum([work(rows) for rows in range(4, 12)], axis=0) for _ in range(4)]
    assert [tuple(counts[:2]) for counts in rounds] == [(0, 0), (2, 2), (0, 2), (0, 2)]
    assert graphs() == 6
    check()
    gpu.trim_memory()
    assert graphs() == 0


def test_a_warm_call_replays_one_graph(tmp_path, on_double):  # noqa: F811
    random = np.random.default_rng(0)
    weights = {"table": random.standard_normal((5, 4), "f4"), "matrix": random.random((4, 3), "f4")}
    np.savez(tmp_path / "weights.npz", **weights)
    path = parse(tmp_path, NETWORK, **weights)
    options = {"target": "cuda", "shapes": {"n": (0, 1000)}, "check": False}
    packrt_compile.compile(path, tmp_path / "model.so", **options)
    run_alone(on_double, calls_of_every_kind)

    # The timed calls have recorded a graph by then.
    command = f"{os.environ['PACKRT_TEST_COMMAND']} bench --json --profile --runs 3 model.so"
    np.save(tmp_path / "x.npy", np.zeros((2, 4), "f4"))
    np.save(tmp_path / "i.npy", np.zeros(2, "i8"))
    report = json.loads(on_double("sh", "-c", f"{command} x.npy i.npy >&2"))
    assert len(report["kernels"]) > 2
    assert len({kernel["calls"] for kernel in report["kernels"]}) == 1


def layers():
    model = packrt.Model(packrt.load_module("model.so"), "cuda")
    gpu, main = model.device, model["main"]
    [stored] = packrt.load_weights("model.safetensors").values()
    weights = {factor: [packrt.tensor(stored.numpy() * factor, gpu)] for factor in (1, 2)}
    x = packrt.tensor(np.ones((512, 32), "f4"), gpu)
    for factor in [1, 2] * 3:
        np.testing.assert_array_equal(main(x, weights[factor]).numpy(), factor**12)
    assert count_calls(lambda: main(x, weights[2]), "GraphLaunch", "LaunchKernel") == [1, 0]
    # Beside `x`, each of two graphs has its input and two tensors that take turns.
    assert gpu.memory_stats()["in_use"] // x.numpy().nbytes == 7

    # The application's capture gets the launches, even at a shape that has a graph.
    with packrt.Stream(gpu) as stream:
        handle, graph, out = ctypes.c_void_p(stream.native_handle), ctypes.c_void_p(), []
        for _ in range(2):
            main(x, weights[2])
        driver().double_begin_capture(handle)
        counts = count_calls(lambda: out.append(main(x, weights[2])), "GraphLaunch", "LaunchKernel")
        assert counts == [0, 12]
        driver().double_end_capture(handle, ctypes.byref(graph))
        driver().double_launch_graph(graph, handle)
        np.testing.assert_array_equal(out[0].numpy(), 2**12)


def test_layers_share_memory_and_other_weights_get_another_graph(tmp_path, on_double):  # noqa: F811
    steps = " ".join(f"h{n + 1} = MatMul(h{n}, matrix)" for n in range(12))
    text = f"(float[512, 32] h0) => (float h12) {{ {steps} }}"
    path = parse(tmp_path, text, matrix=np.eye(32, dtype="f4"))
    options = {"target": "cuda", "weights_apart": True, "check": False}
    packrt_compile.compile(path, tmp_path / "model.so", **options)
    run_alone(on_double, layers)
