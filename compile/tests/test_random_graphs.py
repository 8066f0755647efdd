"""Random graphs against ONNX Runtime: at odd sizes, on large values, and on NaN and infinities."""

import numpy as np
import onnx
import pytest

import packrt
import packrt_compile

from random_graphs.builder import F16, F64, Builder
from random_graphs.steps import STEPS
from support import GPU

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:not compared")


def same(a, b):
    return (a == b) | (a != a) & (b != b)


def mismatch(got, want, noisy, exact):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"expected {want.dtype}{want.shape}, got {got.dtype}{got.shape}"
    if exact or want.dtype.kind != "f":
        bad = ~same(got, want) & same(want, noisy)
    else:
        step, most = (2e-2 if want.dtype == F16 else 1e-4), np.finfo(want.dtype).max / 1e3
        got, want, noisy = (a.astype(F64) for a in (got, want, noisy))
        tame = (abs(want) < most) & (abs(noisy) < most)
        allowed = step * (abs(want) + (np.median(abs(want[tame])) if tame.any() else 0) + 0.05)
        allowed = allowed + 30 * abs(want - noisy)[tame].max(initial=0)
        # Where the result is not finite or nearly so, only a tame number in its place is wrong.
        bad = np.where(
            tame,
            ~(abs(got - want) <= allowed),
            ~np.isfinite(want) & ~np.isfinite(noisy) & (abs(got) < most / 1e3),
        )
    if np.any(bad):
        at = tuple(np.argwhere(bad)[0])
        return f"{np.sum(bad)} of {want.size} differ; at {at} expected {want[at]}, got {got[at]}"
    return None


def first_fault(builder, outputs, folder, target, check=False):
    onnx.save(builder.model(outputs), folder / "model.onnx")
    ports = (port.type.tensor_type.shape.dim for port in builder.declared)
    axes = {dim.dim_param for dims in ports for dim in dims if dim.dim_param}
    # Made-up inputs need not suit the graph, so the compiler's check gets ones that do.
    options = {"check": check, "example_inputs": {v.name: v.arrays[0] for v in builder.inputs}}
    shapes = dict.fromkeys(axes, (0, None)) if builder.empty else None
    packrt_compile.compile(
        folder / "model.onnx", folder / "model.so", target=target, shapes=shapes, **options
    )
    main = packrt.Model(packrt.load_module(folder / "model.so"), target or "cpu")["main"]
    for case, (sizes, kind) in enumerate(builder.cases):
        if any(value.arrays[case] is None for value in builder.made):
            continue
        results = main(*[value.arrays[case].copy() for value in builder.inputs])
        for value, got in zip(outputs, results if outputs[1:] else [results], strict=True):
            if fault := mismatch(got.numpy(), value.arrays[case], value.noisy[case], value.exact):
                return f"{value.name} at the sizes {sizes}, on {kind} values: {fault}"
    return None


def seeds(target, usual, deep):
    return [pytest.param(target, n, marks=[pytest.mark.deep] * (n >= usual)) for n in range(deep)]


@pytest.mark.parametrize(("target", "seed"), seeds(None, 12, 1000) + seeds(GPU, 2, 100))
def test_a_graph(tmp_path, target, seed):
    builder = Builder(seed, 10, STEPS)
    try:
        fault = first_fault(builder, builder.outputs, tmp_path, target, check=True)
    except packrt_compile.CompileError as error:
        if target != "vulkan" or "of float64" not in str(error):
            raise
        pytest.xfail(str(error))
    if fault:
        # The graph up to its first wrong node stays in the test's folder.
        earlier = (first_fault(builder, [value], tmp_path, target) for value in builder.made)
        pytest.fail(f"{next(filter(None, earlier), fault)}; see {tmp_path / 'model.onnx'}")
