"""Runs a compiled text encoder with the command, and compares it with ONNX Runtime.

Usage: same_as_onnx_runtime.py ONNX_FILE LIBRARY COMMAND...
"""

import subprocess
import sys

import numpy as np
import onnxruntime

source, library, *command = sys.argv[1:]
ids = np.array([[101, 7592, 2088, 102]], "int64")
inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
for name, array in inputs.items():
    np.save(name, array)
given = [f"{name}={name}.npy" for name in inputs]
subprocess.run([*command, "run", library, *given, "--out", "résultats"], check=True)
expected = onnxruntime.InferenceSession(source).run(None, inputs)[0]
np.testing.assert_allclose(np.load("résultats/0.npy"), expected, atol=1e-4)
