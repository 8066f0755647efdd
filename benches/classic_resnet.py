"""Times a classic ResNet-18 through TVM's Python package, on whichever runtime that loads."""

import statistics
import sys
import timeit

import numpy as np
import tvm
from tvm.contrib import graph_executor

executor = graph_executor.GraphModule(tvm.runtime.load_module(sys.argv[1])["default"](tvm.cpu()))
executor.run(data=np.linspace(0, 1, 3 * 224 * 224, dtype="float32").reshape(1, 3, 224, 224))
print("checksum", float(executor.get_output(0).numpy()[0, 1]).hex())
print("time", statistics.median(timeit.repeat(executor.run, number=1, repeat=21)) * 1e9)
