"""The rarer operators, through TVM's own importer. Their loops are right but not fast."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from ..errors import CompileError
from ..graph import dims, nodes
from ..program import Symbols
from .call import Call, Value

# These index without a check, ignore attributes that change the result, or are not on tensors.
_LEFT_OUT = (
    "RoiAlign",
    "MaxRoiPool",
    "MaxUnpool",
    "EmbedLayerNormalization",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "Resize",
    "Upsample",
)
_NOT_TENSORS = ("Sequence", "Optional")


def knows(domain: str, operator: str) -> bool:
    return (
        domain in ("", "com.microsoft")
        and operator in onnx_frontend._get_convert_map()
        and operator not in _LEFT_OUT
        and not any(word in operator for word in _NOT_TENSORS)
    )


def _state_limits_of_suppression(call: Call) -> None:
    """TVM has defaults of its own, which it also takes for any limit that is not a constant."""
    defaults = {2: np.int64(0), 3: np.float32(0), 4: np.finfo("float32").min}
    limits = [call.value(at) if call.has(at) else np.array(x) for at, x in defaults.items()]
    count, overlap, score = (limit if isinstance(limit, np.ndarray) else None for limit in limits)
    if count is None or overlap is None or score is None:
        raise CompileError("the box count and the thresholds must be constants")
    # TVM also suppresses a box whose overlap equals the threshold.
    above = np.maximum(np.nextafter(overlap, np.float32(2)), np.finfo("float32").tiny)
    call.inputs[2:] = [count, np.array(above), score]


def convert(call: Call) -> list[Value]:
    graph, node = call.graph, call.node
    if node.op_type == "NonMaxSuppression":
        _state_limits_of_suppression(call)
    varying = {
        position: graph.whole(call.tensor(position))
        for position, value in enumerate(call.inputs)
        if value is not None and (position == 0 or not isinstance(value, np.ndarray))
    }
    attributes = onnx_frontend.ONNXGraphImporter({}, "float32")._parse_attr(node.attribute)
    attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}

    def translate(builder: Any, tensors: list[Any]) -> list[Any]:
        given = dict(zip(varying, tensors, strict=True))
        inputs = onnx_frontend.onnx_input(
            given[at] if at in given else None if value is None else relax.const(value)
            for at, value in enumerate(call.inputs)
        )
        converter = onnx_frontend._get_convert_map()[node.op_type].get_converter(call.opset)
        result = builder.emit(converter(builder, inputs, dict(attributes), [{}, {}]))
        if not isinstance(result.ty, relax.TupleType):
            return [result]
        return [builder.emit(relax.TupleGetItem(result, at)) for at in range(len(result.ty.fields))]

    # A trial, to learn the results' shapes and whether TVM has loops for them.
    size, trial = Symbols(), relax.BlockBuilder()
    parameters = [relax.Var("x", size.type_of(view.shape, view.dtype)) for view in varying.values()]
    try:
        with trial.function("trial", parameters, pure=False):
            results = translate(trial, parameters)[: len(node.output)]
            trial.emit_func_output(relax.Tuple(results))
        types = [(result.ty.ndim, result.ty.shape, str(result.ty.dtype)) for result in results]
        if any(rank < 0 for rank, _, _ in types):
            raise ValueError("the number of axes depends on the inputs")
    except Exception as error:  # its converters raise all kinds
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise CompileError(f"TVM's importer fails on this form ({cause[0]})") from error

    known = [extent for view in varying.values() for extent in view.shape]

    def extent_of(shape: Any, axis: int) -> dims.Dim:
        # For this one, TVM declares the most rows that there could be.
        if isinstance(shape, relax.ShapeExpr) and (node.op_type, axis) != ("NonMaxSuppression", 0):
            extent = tvm.sym.Analyzer().simplify(shape.values[axis])
            if isinstance(extent, tirx.IntImm):
                return int(extent)
            for candidate in known:
                if tvm_ffi.structural_equal(size(candidate), shape.values[axis]):
                    return candidate
        return graph.symbol(f"axis {axis} of a result of {graph.operation}", nonnegative=True)

    source = graph.add(nodes.Foreign, (), "bool", tuple(varying.values()), translate).base
    return [
        graph.add(
            nodes.ForeignResult, [extent_of(shape, a) for a in range(rank)], dtype, (), source, at
        )
        for at, (rank, shape, dtype) in enumerate(types)
    ]
