"""A tiny model from packrt-compile, for any x86-64 processor -> described.so.

Its input `input.1` picks rows of a table, whose row i is [i, 10 i]. `weights` scales each row.
"""

import tempfile

import numpy as np
import onnx

import packrt_compile

from common import OUT, TARGET, strip

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
described (int64[batch, length] ids, float[batch] weights)
    => (float[batch, length, 2] rows, float total)
<int64[2] axes = {1, 2}> {
    picked = Gather(table, ids)
    column = Unsqueeze(weights, axes)
    rows = Mul(picked, column)
    total = ReduceSum<keepdims = 0>(rows)
}
"""


def main() -> None:
    model = onnx.parser.parse_model(MODEL)
    model.graph.input[0].name = model.graph.node[0].input[1] = "input.1"
    table = np.arange(5, dtype="float32")[:, None] * np.array([1, 10], "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        packrt_compile.compile(
            file.name, OUT / "described.so", target=TARGET, shapes={"length": (1, 8)}
        )
    strip(OUT / "described.so")


if __name__ == "__main__":
    main()
