"""Compiles the models of the section `services`, or times Python's calls of them.

Usage: sessions.py (compile | packrt | onnxruntime) FOLDER
"""

import importlib
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

TINY = """<ir_version: 10, opset_import: ["": 18]>
g (float[1, n] x) => (float[1, n] y) { y = Relu(x) }"""


def compile_both(folder: Path) -> None:
    import onnx
    from huggingface_hub import hf_hub_download

    import packrt_compile

    folder.mkdir(exist_ok=True)
    onnx.save(onnx.parser.parse_model(TINY), folder / "tiny.onnx")
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    (folder / "large.onnx").write_bytes(minilm.read_bytes())
    for name in ("tiny", "large"):
        packrt_compile.compile(folder / f"{name}.onnx", folder / f"{name}.so", check=False)


def report(name: str, call: Callable[[], object], count: int) -> None:
    timeit.timeit(call, number=count // 4)
    print(name, timeit.timeit(call, number=count) / count * 1e9)


def time_case(runtime_name: str, folder: Path, case: str, count: int) -> None:
    runtime, is_ours = importlib.import_module(runtime_name), runtime_name == "packrt"
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 0 if is_ours else 1 if case == "tiny" else 2
    session = runtime.InferenceSession(folder / f"{case}.{'so' if is_ours else 'onnx'}", options)
    ones = np.ones((1, 32), "float32" if case == "tiny" else "int64")
    inputs = {port.name: ones for port in session.get_inputs()}
    report(case, lambda: session.run(None, inputs), count)
    if not is_ours:
        return
    import jax
    import torch

    report(f"{case}_run", lambda: session.model.run(inputs), count)
    module, tensors = runtime.torch.wrap(session.model), [torch.tensor(ones)] * len(inputs)
    report(f"{case}_torch", lambda: module(*tensors), count)
    function, arrays = runtime.jax.wrap(session.model), [jax.numpy.array(ones)] * len(inputs)
    report(f"{case}_jax", lambda: function(*arrays).block_until_ready(), min(count, 2000))


if __name__ == "__main__":
    action, place = sys.argv[1], Path(sys.argv[2])
    if action == "compile":
        compile_both(place)
    else:
        time_case(action, place, "tiny", 40_000)
        time_case(action, place, "large", 60)
