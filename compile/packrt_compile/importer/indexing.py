"""Operators that take positions from a tensor. Each position is checked before it is used."""

from dataclasses import replace
from functools import reduce

import numpy as np

from ..graph import dims, nodes
from ..graph.builder import Graph
from ..graph.dims import Dim
from ..graph.view import View, dense_strides
from .call import Call, Declined, Value, converts


def _offsets(graph: Graph, indices: View, extent: Dim, stride: Dim, from_end: bool = True) -> View:
    low = dims.tidy(-extent) if from_end else 0
    graph.check_values(
        indices,
        low,
        dims.tidy(extent - 1),
        ("expected indices from ", low, " to ", dims.tidy(extent - 1)),
    )
    indices = graph.cast(indices, "int64")
    if from_end:
        indices = graph.map(
            "where", graph.map("less", indices, 0), graph.map("add", indices, extent), indices
        )
    return graph.map("mul", indices, stride)


def take_along(graph: Graph, x: View, axis: int, offsets: View) -> View:
    """Puts the axes of `offsets`, which are multiples of its stride, in place of `axis`."""
    table = x.splice(axis, offsets.shape, [0] * offsets.rank)
    return graph.map("take", table, offsets.insert(offsets.rank, *[1] * (x.rank - axis - 1)))


def _is_straight_from_input(node: nodes.Node) -> bool:
    while isinstance(node, nodes.Assemble) or (isinstance(node, nodes.Map) and node.op == "cast"):
        if len(node.operands) != 1:
            return False
        node = node.operands[0].base
    return isinstance(node, nodes.Input)


@converts("Gather")
def _gather(call: Call) -> Value:
    graph, x, given = call.graph, call.tensor(0), call.value(1)
    axis = call.axis(x.rank)
    extent = x.shape[axis]
    if not isinstance(given, View) and not given.shape:
        [position] = call.sizes(1)
        for margin in (extent - 1 - position, extent + position):
            graph.require(
                margin, ("expected an axis that has the index ", position, ", got one of ", extent)
            )
        first = x.slice(axis, dims.if_negative(position, position + extent, position), 1)
        return first.splice(axis, [], [])
    indices = call.tensor(1)
    # ONNX lets -100 mean the hundredth row from the end, but as a token id it is a mistake.
    is_table = isinstance(call.value(0), np.ndarray) and axis == 0 and x.rank > 1
    from_end = not (is_table and _is_straight_from_input(indices.base))
    return take_along(graph, x, axis, _offsets(graph, indices, extent, x.strides[axis], from_end))


def _elements(call: Call, x: View) -> tuple[View, View]:
    """For `GatherElements` and its inverse: a view of the other axes, and offsets on this one."""
    indices, axis = call.tensor(1), call.axis(x.rank)
    for other in (other for other in range(x.rank) if other != axis):
        most, got = x.shape[other], indices.shape[other]
        call.graph.require(
            most - got, ("expected at most ", most, " indices along an axis, got ", got)
        )
    table = replace(x.splice(axis, [1], [0]), shape=indices.shape)
    return table, _offsets(call.graph, indices, x.shape[axis], x.strides[axis])


def _slices(call: Call, x: View) -> tuple[View, View]:
    """The same for `GatherND` and its inverse."""
    graph, indices, shared = call.graph, call.tensor(1), call.attribute("batch_dims", 0)
    count, outer = indices.shape[-1], indices.shape[:-1]
    for own, other in zip(x.shape[:shared], outer, strict=False):
        graph.equate(own, other)
    terms = [
        _offsets(
            graph,
            indices.slice(len(outer), at, 1).splice(len(outer), [], []),
            x.shape[shared + at],
            x.strides[shared + at],
        )
        for at in range(count)
    ]
    offsets = reduce(lambda a, b: graph.map("add", a, b), terms)
    table = x.splice(shared, outer[shared:], [0] * len(outer[shared:]), drop=count)
    return table, offsets.insert(len(outer), *[1] * (table.rank - len(outer)))


@converts("GatherElements", "GatherND")
def _gather_many(call: Call) -> Value:
    locate = _slices if call.node.op_type == "GatherND" else _elements
    return call.graph.map("take", *locate(call, call.tensor(0)))


@converts("ScatterElements", "ScatterND")
def _scatter(call: Call) -> Value:
    graph, locate = call.graph, _slices if call.node.op_type == "ScatterND" else _elements
    x, updates = graph.whole(call.tensor(0)), call.tensor(2)
    table, offsets = locate(call, x)
    places = graph.map("add", replace(table, base=graph.count(1).base), offsets)
    graph.equate(places.size, updates.size)
    op = call.attribute("reduction", "none")
    if op not in ("none", "add", "mul", "min", "max"):
        raise Declined(f"the reduction {op} is not supported")
    operands = (x, graph.whole(places), graph.whole(updates))
    return graph.add(
        nodes.Sequential, x.shape, x.dtype, operands, "scatter", (None if op == "none" else op,)
    )


@converts("NonZero")
def _nonzero(call: Call) -> Value:
    graph = call.graph
    mask = graph.whole(graph.cast(call.tensor(0), "bool"))
    total = graph.reduce("add", range(mask.rank), graph.cast(mask, "int64"))
    count = dims.maximum(graph.read_sizes(total)[0], 0)
    flat = graph.add(nodes.Sequential, (count,), "int64", (mask,), "positions", ())
    pieces = []
    for axis, (extent, stride) in enumerate(
        zip(mask.shape, dense_strides(mask.shape), strict=True)
    ):
        steps = graph.map("div", flat, dims.maximum(stride, 1))
        passed = graph.map("mul", graph.map("div", steps, dims.maximum(extent, 1)), extent)
        pieces.append(
            (graph.map("sub", steps, passed), lambda whole, at=axis: whole.slice(0, at, 1))
        )
    if not pieces:
        return graph.lift(0, "int64").broadcast((0, count))
    return graph.assemble((mask.rank, count), [0, 1], pieces)
