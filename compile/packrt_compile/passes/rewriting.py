"""Replaces nodes one at a time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from ..errors import working_on
from ..ir import lowered, nodes
from ..ir.graph import Graph, reads
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.view import View

# Gives the node's elements in its shape, from nodes that it adds to the graph; or None to keep it.
Rule: TypeAlias = Callable[[Graph, Node], View | None]


def rewrite(program: Program, step: str, rule: Rule) -> None:
    """Also drops the nodes that nothing reads."""
    successors: dict[Node, Node] = {}

    def followed(view: View) -> View:
        base = successors.get(view.base, view.base)
        return view if base is view.base else replace(view, base=base)

    # An outer graph comes before its regions, so what they read has been replaced by then.
    graphs = program.graphs()
    prune(graphs)
    for graph in graphs:
        for node in graph.restart():
            node.operands, graph.operation = tuple(map(followed, node.operands)), node.operation
            with working_on(f"the step `{step}` fails on", node.operation):
                view = rule(graph, node)
                successors[node] = graph.adopt(node) if view is None else graph.owned(view).base
        graph.outputs = {name: followed(view) for name, view in graph.outputs.items()}
    prune(graphs)


def prune(graphs: list[Graph]) -> None:
    for graph in reversed(graphs):
        live = {*graph.inputs, *(view.base for view in graph.outputs.values())}
        for node in reversed(graph.nodes):
            if node in live or isinstance(node, nodes.Effect):
                live.update([node, *reads(node)])
        graph.nodes = [node for node in graph.nodes if node in live]


def readers(program: Program) -> dict[Node, set[Node | None]]:
    """None stands for a graph's output."""
    found: dict[Node, set[Node | None]] = defaultdict(set)
    graphs = program.graphs()
    prune(graphs)
    for graph in graphs:
        for node in graph.nodes:
            for base in reads(node):
                found[base].add(node)
        for view in graph.outputs.values():
            found[view.base].add(None)
    return found


def product_of(node: Node) -> Node | None:
    """The product that it is, with any bias."""
    is_biased = isinstance(node, nodes.Map) and node.op == "add"
    source = node.operands[0].base if is_biased else node
    return source if isinstance(source, lowered.Product) else None


def after_products(program: Program) -> set[Node]:
    """The nodes that are costly, or depend on one that is."""
    found: set[Node] = set()
    for node in (node for graph in program.graphs() for node in graph.nodes):
        is_costly = isinstance(node, nodes.MatMul | nodes.Attention | lowered.Tiled | nodes.Control)
        if is_costly or not found.isdisjoint(reads(node)):
            found.add(node)
    return found
