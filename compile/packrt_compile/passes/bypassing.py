"""Lets a GPU's products and attention read their operands where they lie.

They widen 16-bit floats themselves. Attention follows any strides, so it also needs no copy, and no
mask that repeats.
"""

from dataclasses import replace
from functools import cache

from ..ir import lowered, nodes
from ..ir.dims import Shape
from ..ir.graph import Graph
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.view import View, dense_strides, distinct
from ..targets.machine import Machine
from .rewriting import rewrite

_LONGEST_CHAIN = 16  # of operations that make a mask


def run(program: Program, machine: Machine) -> None:
    if machine.device.shares_memory:
        return

    @cache
    def shrunk(graph: Graph, view: View, depth: int = _LONGEST_CHAIN) -> View:
        view = _uncopied(graph, view)
        node = view.base
        if not (depth and isinstance(node, nodes.Map) and node.op != "take" and graph.has(node)):
            return view
        operands = [distinct(shrunk(graph, x, depth - 1)) for x in node.operands]
        if graph.common_shape(*(x.shape for x in operands)) == node.shape:
            return view
        fewer = graph.map(node.op, *operands, dtype=node.dtype).broadcast(node.shape)
        return _through(view, dense_strides(node.shape), fewer)

    def rule(graph: Graph, node: Node) -> None:
        if isinstance(node, lowered.StreamedAttention):
            own = (_uncopied(graph, _unwidened(graph, view)) for view in node.operands[:3])
            node.operands = *own, *(shrunk(graph, view) for view in node.operands[3:])
        elif isinstance(node, lowered.Product):
            node.operands = tuple(_unwidened(graph, view) for view in node.operands)

    rewrite(program, "bypass", rule)


def _unwidened(graph: Graph, view: View) -> View:
    node = view.base
    if not (isinstance(node, nodes.Map) and node.op == "cast" and graph.has(node)):
        return view
    [source] = node.operands
    is_widening = (source.dtype, node.dtype) == ("float16", "float32")
    return replace(view, base=source.base) if is_widening and source.is_whole else view


def _uncopied(graph: Graph, view: View) -> View:
    node = view.base
    if not (isinstance(node, nodes.Assemble) and len(node.operands) == 1 and graph.has(node)):
        return view
    [source], [(strides, offset)] = node.operands, node.places
    found = _through(view, strides, source) if offset == 0 else view
    # A copy that brings a row's elements together is worth keeping.
    return view if view.strides[-1:] == (1,) and found.strides[-1] not in (0, 1) else found


def _through(view: View, strides: Shape, source: View) -> View:
    """Its base holds `source` at those strides. It stays if it does not keep to their axes."""
    followed = dict(zip(zip(source.shape, strides, strict=True), source.strides, strict=True))
    axes = [*zip(view.shape, view.strides, strict=True)]
    moving = [axis for axis in axes if axis[1] != 0]
    if view.offset != 0 or len(set(moving)) < len(moving) or not followed.keys() >= set(moving):
        return view
    new = tuple(followed[axis] if axis in moving else 0 for axis in axes)
    return replace(source, shape=view.shape, strides=new)
