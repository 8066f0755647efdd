"""Runs the classic fixtures through classic TVM's own Python package, on this runtime."""

from __future__ import annotations

import ctypes
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tvm
from tvm.contrib import graph_executor

OUT = Path(sys.argv[1])


def load_case(out: Path, case: str) -> dict[str, np.ndarray]:
    return {p.name.split(".")[1]: np.load(p) for p in (out / "data").glob(f"{case}.*.npy")}


def load(name: str) -> tvm.runtime.Module:
    return tvm.runtime.load_module(str(OUT / name))


def expect(actual: tvm.nd.NDArray, wanted: np.ndarray) -> None:
    tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(actual.numpy(), wanted, rtol=tolerance, atol=tolerance)


def run_case(function: Callable[..., None], case: str, *scalars: float) -> None:
    data = load_case(OUT, case)
    inputs = [tvm.nd.array(data[name]) for name in ("a", "b") if name in data]
    out = tvm.nd.array(np.zeros_like(data["out"]))
    function(*inputs, *scalars, out)
    expect(out, data["out"])


def run_kernels(module: tvm.runtime.Module) -> None:
    run_case(module["vector_add"], "vector_add")
    run_case(module["matmul"], "matmul")
    run_case(module["mirror_workspace"], "mirror")
    run_case(module["mirror_barrier"], "mirror")
    run_case(module["scale_shift"], "scale_shift", 2.5, -3)
    assert module["add_int"](2**40, 2) == 2**40 + 2
    assert module["mul_float"](1.5, 4.0) == 6.0
    assert (module["pick"](1, 3, 4), module["pick"](0, 3, 4)) == (3, 4)


def run_graph(executor: graph_executor.GraphModule, case: str) -> None:
    data = load_case(OUT, case)
    executor.set_input("data", data["data"])
    executor.run()
    assert executor.get_num_outputs() == sum(name.startswith("out") for name in data)
    for index in range(executor.get_num_outputs()):
        expect(executor.get_output(index), data[f"out{index}"])


def check_arrays() -> None:
    values = np.arange(6, dtype="float32").reshape(2, 3)
    array = tvm.nd.array(values)
    expect(array.copyto(tvm.cpu()), values)
    expect(tvm.nd.from_dlpack(array.to_dlpack()), values)
    assert tvm.cpu().exist
    assert not tvm.vulkan(63).exist
    tvm.cpu().sync()


def check_kernels() -> None:
    run_kernels(load("kernels.so"))


def check_c_kernels() -> None:
    run_kernels(load("kernels_c.so"))


def check_half() -> None:
    run_case(load("half.so").entry_func, "to_half")


def check_system_lib() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "system.so"
        subprocess.run(["cc", "-shared", "-o", library, OUT / "kernels_sys.o"], check=True)
        ctypes.CDLL(str(library))
    run_kernels(tvm.runtime.system_lib())


def check_callback() -> None:
    def fill_from(
        a: tvm.nd.NDArray, out: tvm.nd.NDArray, shift: int, scale: float, tag: str
    ) -> None:
        assert tag == "tag"
        out.copyfrom(a.numpy() * np.float32(scale) + np.float32(shift))

    tvm.register_func("testing.fill_from", fill_from, override=True)
    for name in ("kernels.so", "kernels_c.so"):
        run_case(load(name)["call_global"], "call_global")
    echo = tvm.register_func("testing.identity", lambda value: value, override=True)
    for value in (None, 3, 2.5, "text", bytearray(b"a\0b")):
        assert echo(value) == value
    expect(echo(tvm.nd.array(np.ones(3, "float32"))), np.ones(3, "float32"))


def check_errors() -> None:
    def fail() -> None:
        raise KeyError("from callback")

    cases = [
        (lambda: load("kernels.so")["vector_add"](1), tvm.TVMError, "num_args should be 3"),
        (tvm.register_func("testing.fail", fail, override=True), KeyError, "from callback"),
    ]
    for call, kind, text in cases:
        try:
            call()
        except kind as error:
            assert text in str(error)
        else:
            raise AssertionError(f"no {kind.__name__}")


def check_factories() -> None:
    for name, case in (("mlp", "mlp"), ("mlp_linked", "mlp"), ("resnet18", "resnet18")):
        factory = load(f"{name}_factory.so")
        run_graph(graph_executor.GraphModule(factory["default"](tvm.cpu())), case)


def check_three_files() -> None:
    for name in ("mlp", "resnet18"):
        graph = (OUT / f"{name}.graph.json").read_text()
        executor = graph_executor.create(graph, load(f"{name}.so"), tvm.cpu())
        executor.load_params((OUT / f"{name}.params").read_bytes())
        run_graph(executor, name)


def check_timer() -> None:
    timer = load("kernels.so").time_evaluator("add_int", tvm.cpu(), number=10, repeat=3)
    assert len(timer(1, 2).results) == 3


def check_introspection() -> None:
    module = load("kernels_cuda.so")
    assert [m.type_key for m in (module, *module.imported_modules)] == ["library", "cuda"]
    assert ".entry vector_add_kernel" in module.imported_modules[0].get_source()
    assert tvm.runtime.enabled("cpu")


def check_param_dict() -> None:
    params = tvm.runtime.load_param_dict((OUT / "mlp.params").read_bytes())
    again = tvm.runtime.load_param_dict(tvm.runtime.save_param_dict(dict(params.items())))
    assert len(params) == len(again) > 0
    for name, array in params.items():
        expect(again[name], array.numpy())


CHECKS = {name[6:]: f for name, f in list(globals().items()) if name.startswith("check_")}


def main() -> int:
    # The package falls back to its own runtime without a word if it does not find ours.
    mapped = Path("/proc/self/maps").read_text()
    assert "libpackrt_c.so" in mapped
    assert "libtvm" not in mapped
    assert len(CHECKS) == 12
    failures = 0
    for name, check in CHECKS.items():
        try:
            check()
            print(f"ok    {name}")
        except Exception:  # report every failing check, not only the first
            failures += 1
            print(f"FAIL  {name}: {traceback.format_exc(limit=-1)[-400:]}")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
