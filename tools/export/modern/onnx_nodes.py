"""ONNX's own node tests, compiled by TVM and run on TVM's runtime.

Writes <test>.so and cases/<test>/ for each test that TVM can import, compile and run, and
operators.json, which says what became of each operator.
"""

import json
import multiprocessing
import os
import signal
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.backend.test.case.node import collect_testcases
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx, onnx_frontend

from common import OUT, cpu_target, export, flatten, load_vm, record, to_tvm

SECONDS_FOR_A_TEST = 60
STORABLE = {"bool", "bfloat16"} | {np.dtype(code).name for code in "bhilBHILefd"}


def as_array(value: Any) -> np.ndarray:
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    if not isinstance(array, (np.ndarray, np.generic)) or array.dtype.name not in STORABLE:
        raise TypeError("an .npy file cannot hold this value")
    return np.array(array, order="C")


def with_constant_parameters(model: onnx.ModelProto, inputs: list[np.ndarray]) -> onnx.ModelProto:
    """TVM wants axes, pads and the like as constants, which is how real models have them."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for port, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        fixed.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
    del fixed.graph.input[1:]
    return fixed


def export_test(name: str, model: onnx.ModelProto, inputs: list[np.ndarray]) -> None:
    module = relax.transform.DecomposeOpsForInference()(from_onnx(model))
    export(tvm.compile(module, cpu_target()), name)

    def run() -> list[np.ndarray]:
        return [as_array(leaf) for leaf in flatten(load_vm(name)["main"](*map(to_tvm, inputs)))]

    outputs = run()
    if [leaf.tobytes() for leaf in outputs] != [leaf.tobytes() for leaf in run()]:
        raise ValueError("TVM's own results vary")
    record(name, "node", "main", inputs, outputs)


def attempt(test: Any) -> None:
    """Runs in a process of its own, since the compiler aborts or hangs on some models."""
    signal.alarm(SECONDS_FOR_A_TEST)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    inputs = [as_array(value) for value in test.data_sets[0][0]]
    try:
        export_test(test.name, test.model, inputs)
    except Exception:  # The importer raises every kind.
        export_test(test.name, with_constant_parameters(test.model, inputs), inputs[:1])


def main() -> None:
    warnings.simplefilter("ignore")
    imported = set(onnx_frontend._get_convert_map())
    outcomes: dict[str, dict[str, list[str]]] = defaultdict(
        lambda: {"ran": [], "failed_in_tvm": []}
    )
    for test in collect_testcases():
        operators = {node.op_type for node in test.model.graph.node}
        # An expanded test repeats another one with simpler operators.
        if not operators <= imported or "_expanded" in test.name:
            continue
        child = multiprocessing.get_context("fork").Process(target=attempt, args=(test,))
        child.start()
        child.join()
        if child.exitcode != 0:
            (OUT / f"{test.name}.so").unlink(missing_ok=True)
        for operator in operators:
            outcomes[operator]["failed_in_tvm" if child.exitcode else "ran"].append(test.name)
    (OUT / "operators.json").write_text(json.dumps(outcomes, indent=1))
    covered = {operator for operator, tests in outcomes.items() if tests["ran"]}
    print(
        f"{len(covered)} of the {len(imported)} operators that TVM imports have a test that it runs"
    )
    print("without one:", ", ".join(sorted(imported - covered)))


if __name__ == "__main__":
    main()
