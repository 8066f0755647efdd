"""Matrix products, softmax and normalisation."""

from collections.abc import Callable

import numpy as np

from ..errors import CompileError
from ..graph import dims, products
from ..graph.builder import Graph
from ..graph.view import View
from .arithmetic import mean
from .call import Call, Declined, Value, converts

Multiply = Callable[[Graph, View, View, int], View]


def multiply(graph: Graph, left: View, right: View, batch_rank: int) -> View:
    """`products.multiply`, for any type."""
    if left.dtype in ("float32", "float16"):
        wide = [graph.cast_stored(view, "float32") for view in (left, right)]
        return graph.cast(products.multiply(graph, wide[0], wide[1], batch_rank), left.dtype)
    depth_rank = right.rank - batch_rank - 1
    outer = left.rank - depth_rank
    right = right.move(-1, batch_rank).insert(batch_rank, *[1] * (outer - batch_rank))
    total = graph.reduce("add", range(outer + 1, left.rank + 1), left.insert(outer, 1), right)
    return total.permute(range(outer + 1))


def matrix_product(graph: Graph, a: View, b: View, kernel: Multiply = multiply) -> View:
    """NumPy's `matmul`."""
    left, right = a.insert(0, 1) if a.rank == 1 else a, b.insert(1, 1) if b.rank == 1 else b
    graph.equate(left.shape[-1], right.shape[-2])
    batch = graph.common_shape(left.shape[:-2], right.shape[:-2])
    left, right = (view.broadcast((*batch, *view.shape[-2:])) for view in (left, right))
    # Batch axes that share one right operand are just more rows.
    batch_rank = max(
        (axis + 1 for axis in range(len(batch)) if right.strides[axis] != 0), default=0
    )
    right = right.splice(batch_rank, [], [], drop=len(batch) - batch_rank)
    result = kernel(graph, left, right, batch_rank)
    kept = [a.rank > 1, b.rank > 1]
    return result.permute([*range(len(batch)), *(len(batch) + i for i in (0, 1) if kept[i])])


@converts("MatMul")
def _matmul(call: Call) -> Value:
    return matrix_product(call.graph, *call.tensors()[:2])  # type: ignore[arg-type]


@converts("Gemm")
def _gemm(call: Call) -> Value:
    graph = call.graph
    a, b = (
        call.tensor(at).move(0, -1) if call.attribute(flag) else call.tensor(at)
        for at, flag in enumerate(("transA", "transB"))
    )

    def scaled(view: View, name: str) -> View:
        factor = call.attribute(name, 1.0)
        return view if factor == 1 else graph.map("mul", view, factor)

    result = scaled(matrix_product(graph, a, b), "alpha")
    return graph.map("add", result, scaled(call.tensor(2), "beta")) if call.has(2) else result


@converts("Einsum")
def _einsum(call: Call) -> Value:
    graph, equation = call.graph, call.attribute("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    names = given.split(",")
    if "." in equation or not arrow or len(names) != 2 or any(len(set(n)) < len(n) for n in names):
        raise Declined("expected two operands, and an equation with an arrow and no dots")
    shared = [letter for letter in names[0] if letter in names[1]]
    batch, depth = ([x for x in shared if (x in wanted) == is_kept] for is_kept in (True, False))
    rows, columns = ([letter for letter in name if letter not in shared] for name in names)
    if not set(rows + columns) <= set(wanted):
        raise Declined("an axis of one operand alone is summed")
    operands, extents = [], {}
    for position, groups in enumerate(((rows, depth), (depth, columns))):
        x, name = call.tensor(position), names[position]
        extents.update(own := dict(zip(name, x.shape, strict=True)))
        x = x.permute([name.index(letter) for letter in (*batch, *groups[0], *groups[1])])
        merged = [dims.product(own[letter] for letter in group) for group in groups]
        operands.append(graph.reshape(x, [*x.shape[: len(batch)], *merged]))
    result, order = matrix_product(graph, operands[0], operands[1]), batch + rows + columns
    result = graph.reshape(result, [*result.shape[:-2], *(extents[x] for x in rows + columns)])
    return result.permute([order.index(letter) for letter in wanted])


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    is_old = call.opset < 13  # then, the axis was the first of several
    axis = call.axis(x.rank, 1 if is_old else -1)
    axes = list(range(axis, x.rank)) if is_old else [axis]
    shifted = graph.map("sub", x, graph.reduce("peak", axes, x))
    raised = graph.map("exp", shifted)
    total = graph.reduce("add", axes, raised)
    if call.node.op_type == "LogSoftmax":
        return graph.map("sub", shifted, graph.map("log", total))
    return graph.map("mul", raised, graph.map("div", 1, total))


@converts("LpNormalization")
def _normalise(call: Call) -> Value:
    graph, x, is_square = call.graph, call.tensor(0), call.attribute("p", 2) == 2
    total = graph.reduce(
        "add", [call.axis(x.rank, -1)], *((x, x) if is_square else (graph.map("abs", x),))
    )
    norm = graph.map("sqrt", total) if is_square else total
    return graph.map("div", x, graph.map("where", graph.map("equal", norm, 0), 1, norm))


def _standardise(call: Call, x: View, axes: list[int]) -> list[View]:
    """The result, the mean, and the reciprocal of the deviation."""
    graph = call.graph
    wide = x if x.dtype == "float64" else graph.cast(x, "float32")
    average = mean(graph, axes, wide)
    centred = graph.map("sub", wide, average)
    variance = graph.map(
        "add", mean(graph, axes, centred, centred), call.attribute("epsilon", 1e-5)
    )
    inverse = graph.map("div", 1, graph.map("sqrt", variance))
    return [graph.cast(graph.map("mul", centred, inverse), x.dtype), average, inverse]


@converts("LayerNormalization")
def _layer_norm(call: Call) -> list[Value]:
    graph, x = call.graph, call.tensor(0)
    result, *statistics = _standardise(call, x, list(range(call.axis(x.rank, -1), x.rank)))
    result = graph.map("mul", result, call.tensor(1))
    return [graph.map("add", result, call.tensor(2)) if call.has(2) else result, *statistics]


def _scale_channels(graph: Graph, x: View, scale: View, shift: View) -> View:
    scale, shift = (
        graph.cast(view, x.dtype).insert(1, *[1] * (x.rank - 2)) for view in (scale, shift)
    )
    return graph.map("add", graph.map("mul", x, scale), shift)


@converts("InstanceNormalization")
def _instance_norm(call: Call) -> Value:
    x = call.tensor(0)
    result = _standardise(call, x, list(range(2, x.rank)))[0]
    return _scale_channels(call.graph, result, call.tensor(1), call.tensor(2))


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    """One multiply-add, which the convolution before it does while its sums are at hand."""
    graph = call.graph
    if call.attribute("training_mode"):
        raise CompileError("it is in training mode; export the model after calling eval()")
    gain, bias, average, variance = (call.constant(at).astype("float64") for at in range(1, 5))
    scale = gain / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return _scale_channels(
        graph, call.tensor(0), graph.constant(scale), graph.constant(bias - average * scale)
    )
