"""Prints ONNX Runtime's nanoseconds and peak bytes for a first result, less Python's own.

Usage: onnx_first_result.py MODEL.onnx INPUT.npy...
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


arrays, before, start = (
    [np.load(path) for path in sys.argv[2:]],
    status("VmRSS"),
    time.perf_counter_ns(),
)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})
print(time.perf_counter_ns() - start, status("VmHWM") - before)
