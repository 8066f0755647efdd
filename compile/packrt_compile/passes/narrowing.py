"""Stores a result in a lower precision if all its readers would round it to that anyway.

What a product rounds is also stored so for additions and multiplications that read it: on a CPU if
it is an image, and on a GPU always. Moving it in float32 takes longer than the arithmetic on it.
"""

from ..ir import lowered, nodes
from ..ir.graph import Graph
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.view import View
from ..targets.machine import Machine
from .halves import HALF
from .rewriting import product_of, readers, rewrite

_NARROWABLE = nodes.Assemble | nodes.Map | nodes.Reduce | lowered.Tiled
_IMAGE_RANK = 4


def run(program: Program, machine: Machine) -> None:
    found = (node for graph in program.graphs() for node in graph.nodes)
    is_half = any(isinstance(node, lowered.Tiled) and node.precision == HALF for node in found)
    if (precision := program.precision or (HALF if is_half else None)) is None:
        return
    narrowed, stored = _chosen(program, machine.device.shares_memory), set[Node]()

    def rule(graph: Graph, node: Node) -> View | None:
        if isinstance(node, nodes.Map):
            node.operands = tuple(
                cast(graph, view, "float32") if view.base in stored else view
                for view in node.operands
            )
        if node not in narrowed:
            return None
        if isinstance(node, nodes.Assemble):
            pieces = tuple(cast(graph, view, precision) for view in node.operands)
            result = graph.add(nodes.Assemble, node.shape, precision, pieces, node.places)
        else:
            result = cast(graph, View.dense(graph.adopt(node)), precision)
        stored.add((result := graph.owned(result)).base)
        return result

    def cast(graph: Graph, view: View, dtype: str) -> View:
        if view.base.size == 1 or view.dtype == dtype:
            return graph.cast(view, dtype)
        return graph.add(nodes.Map, view.shape, dtype, (view,), "cast")

    rewrite(program, "narrow", rule)


def _chosen(program: Program, is_cpu: bool) -> set[Node]:
    found, narrowed = readers(program), set[Node]()

    def rounds(reader: Node | None, node: Node) -> bool:
        if isinstance(reader, lowered.TiledAttention):  # which not every processor rounds
            return False
        if isinstance(reader, lowered.Tiled) and reader.precision not in (None, "uint8"):
            return all(view.base is not node for view in reader.operands[3:])  # which adjust scores
        if isinstance(reader, nodes.Assemble) or _has_windows(reader, "max", 1):
            return reader in narrowed  # these only pick elements
        return is_cpu and _has_windows(reader, "add", 2)  # a depthwise convolution

    every = (node for graph in program.graphs() for node in graph.nodes)
    order = {node: position for position, node in enumerate(every)}
    for node in reversed(order):
        if node.dtype != "float32" or not isinstance(node, _NARROWABLE):
            continue
        others = [reader for reader in found[node] if not rounds(reader, node)]
        is_moved = len(others) < len(found[node]) and (len(node.shape) == _IMAGE_RANK or not is_cpu)
        # Unless it was asked for, no reader may get less than it had.
        if not others or (
            program.precision and is_moved and all(_is_arithmetic(reader) for reader in others)
        ):
            narrowed.add(node)
    if program.precision and not is_cpu:
        for first, second in filter(None, map(_two_products, [*narrowed])):
            # The later one is computed in the sum's own kernel.
            earlier = first if order[first] < order[second] else second
            narrowed.update([earlier] * (len(found[earlier]) == 1))
    return narrowed


def _two_products(node: Node) -> list[Node]:
    """If an image comes from the sum of two convolutions, one of those must go through memory."""
    sources = [node]
    while len(sources) == 1 and isinstance(node := sources[0], nodes.Map) and node.op != "take":
        sources = [view.base for view in node.operands if view.is_whole]
    is_sum = isinstance(node, nodes.Map) and node.op == "add" and len(node.shape) == _IMAGE_RANK
    return sources if is_sum and len(sources) == 2 and all(map(product_of, sources)) else []


def _has_windows(node: Node | None, op: str, operands: int) -> bool:
    return (
        isinstance(node, nodes.Reduce)
        and (node.op, node.dtype, len(node.operands)) == (op, "float32", operands)
        and node.operands[0].rank - 2 == len(node.shape) == _IMAGE_RANK
    )


def _is_arithmetic(node: Node | None) -> bool:
    return isinstance(node, nodes.Map) and node.op in ("add", "mul")
