"""Finds the products of a float16 model, which lose nothing on tensor cores."""

import numpy as np

from ..ir import nodes
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.view import View
from .rewriting import readers

HALF = "float16"
_MOST_STEPS = 3  # between a product and its rounding, such as a scale and a bias
_LARGEST_READ = 1 << 16  # elements of a constant, to see whether they are all halves


def products(program: Program) -> set[Node]:
    """Their operands are all float16 that has been widened, and so will their results be."""
    found = readers(program)

    def is_rounded(node: Node | None, steps: int = _MOST_STEPS) -> bool:
        return node is not None and all(
            isinstance(x, nodes.Map | nodes.Assemble)
            and (x.dtype == HALF or (steps and is_rounded(x, steps - 1)))
            for x in found[node]
        )

    return {
        node
        for graph in program.graphs()
        for node in graph.nodes
        if node.dtype == "float32" and _multiplies_halves(node) and is_rounded(node)
    }


def _multiplies_halves(node: Node) -> bool:
    """Tensor cores round an attention's weights too, so the model must round its scores."""
    if isinstance(node, nodes.Attention):
        rounds_scores = any(dtype == HALF for _, dtype, _ in node.steps)
        return rounds_scores and all(map(_holds_halves, node.operands[:3]))
    return isinstance(node, nodes.MatMul) and all(map(_holds_halves, node.operands))


def _holds_halves(view: View) -> bool:
    node = view.base
    if isinstance(node, nodes.Assemble):
        return all(map(_holds_halves, node.operands))
    if not isinstance(node, nodes.Constant):
        return isinstance(node, nodes.Map) and node.op == "cast" and node.operands[0].dtype == HALF
    if node.stored == HALF or node.size > _LARGEST_READ:
        return node.stored == HALF
    with np.errstate(over="ignore"):
        return np.array_equal(node.array.astype(HALF), node.array)
