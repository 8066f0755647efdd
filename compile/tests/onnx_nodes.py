"""ONNX's own node tests. A model may be refused with a message; any other miss is a failure.

Usage: onnx_nodes.py [PATTERN [TARGET]]
"""

import collections
import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import packrt
import packrt_compile

PATTERN, TARGET = [*sys.argv[1:], "", ""][:2]
# The expected values of these are one particular random draw.
RANDOM = re.compile("bernoulli|training_dropout|random")
HAS_CONSTANTS = re.compile("resize|upsample|cumsum|batchnorm|nonmax")
# ONNX Runtime's results differ from the recorded ones here, and are the ones that we follow.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(number):
    case = CASES[number]
    model, (inputs, outputs) = case.model, (map(as_array, part) for part in case.data_sets[0])
    inputs = list(inputs)
    if case.name == DISPUTED:
        model.ir_version = 10
        session = onnxruntime.InferenceSession(model.SerializeToString())
        outputs = session.run(None, {"x": inputs[0]})
    # Real models have their axes, pads and scales as constants.
    for port, value in list(zip(model.graph.input, inputs, strict=True))[1:]:
        is_array = isinstance(value, np.ndarray | np.generic)
        if is_array and (value.dtype == "int64" or HAS_CONSTANTS.search(case.name)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), port.name))
            inputs = [other for other in inputs if other is not value]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        try:
            packrt_compile.compile(
                f"{folder}/model.onnx", f"{folder}/m.so", target=TARGET or None, check=False
            )
            device = TARGET if TARGET == "opencl" else "cpu"
            results = packrt.Model(packrt.load_module(f"{folder}/m.so"), device)["main"](
                *map(np.array, inputs)
            )
            results = results if isinstance(results, tuple) else [results]
            for got, want in zip(results, outputs, strict=True):
                got = got.numpy()
                assert (got.shape, got.dtype) == (want.shape, want.dtype), (got.shape, want.shape)
                coarse = {"float16": 4e-3, "bfloat16": 3e-2}.get(got.dtype.name, 0)
                np.testing.assert_allclose(
                    got.astype("f8"), want.astype("f8"), case.rtol + coarse, 1e-5 + coarse
                )
        except packrt_compile.CompileError as error:
            outcome = "FAILED" if "cannot generate" in str(error) else "refused"
            return outcome, str(error).splitlines()[-1].strip()
        except Exception:
            lines = [
                line.strip()
                for line in traceback.format_exc().splitlines()
                if "<unknown>" not in line
            ]
            places = [line for line in lines if "packrt_compile" in line]
            return "FAILED", " | ".join([*places[-1:], *lines[-2:]])
    return "passed", ""


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [
        case
        for case in collect_testcases()
        if re.search(PATTERN, case.name)
        and "expanded" not in case.name
        and not RANDOM.search(case.name)
    ]
counts = collections.Counter()
with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
    for case, (outcome, detail) in zip(CASES, pool.map(run, range(len(CASES))), strict=True):
        counts[outcome] += 1
        if detail:
            print(outcome, case.name, detail, flush=True)
print(dict(counts))
sys.exit(counts["FAILED"] > 0 or counts["passed"] < counts["refused"])
