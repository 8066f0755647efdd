"""Finds the attention and the norms that an exporter has written out in their parts."""

from ..ir import layers, nodes
from ..ir.graph import Graph
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.view import View
from .rewriting import readers, rewrite

_MOST_STEPS = 16  # between the scores and the softmax


class _Unlike(Exception):
    """Says how the nodes differ from attention."""


def run(program: Program) -> None:
    found = readers(program)

    def rule(graph: Graph, node: Node) -> View | None:
        if isinstance(node, nodes.Map):
            return _norm(graph, node)
        try:
            return _attention(graph, node, found) if isinstance(node, nodes.MatMul) else None
        except _Unlike as reason:
            program.remark(node, f"a product of a softmax is not taken for attention: {reason}")
            return None

    rewrite(program, "recognise", rule)


def _norm(graph: Graph, node: nodes.Map) -> View | None:
    """Along the last axis. It builds what a norm would be, and sees whether it gets these nodes."""

    def operands(view: View, op: str) -> tuple[View, ...]:
        return view.base.operands if isinstance(view.base, nodes.Map) and view.base.op == op else ()

    def number(view: View) -> float | None:
        base = view.base
        return (
            float(base.array.item())
            if isinstance(base, nodes.Constant) and base.size == 1
            else None
        )

    if node.op not in ("div", "mul") or node.dtype != "float32" or not node.shape:
        return None
    (x, factor), last = node.operands, [len(node.shape) - 1]
    one, root = (operands(factor, "div") or (x, x)) if node.op == "mul" else (None, factor)
    terms = [term for total in operands(root, "sqrt") for term in operands(total, "add")]
    if not terms or (epsilon := number(terms[1])) is None or (one and number(one) != 1):
        return None
    squares = layers.mean(graph, last, graph.map("mul", x, x))
    built = graph.map("sqrt", graph.map("add", squares, terms[1].permute([])))
    built = graph.map("div", one.permute([]), built) if one else built
    if built.broadcast(node.shape) != factor:
        return None
    for whole in (view.reshape(node.shape) for view in operands(x, "sub")[:1]):
        if whole and graph.map("sub", whole, layers.mean(graph, last, whole)) == x:
            return layers.norm(graph, whole, last, epsilon, is_centred=True)
    return layers.norm(graph, x, last, epsilon, is_centred=False)


def _attention(
    graph: Graph, mix: nodes.MatMul, readers: dict[Node, set[Node | None]]
) -> View | None:
    weights = mix.operands[0]
    inner, zeroes_nan = _after_softmax(weights.base)
    if not isinstance(softmax := inner[-1], nodes.Softmax):
        if _leading_to(nodes.Softmax, inner[-1], _MOST_STEPS):
            raise _Unlike(f"{inner[-1].operation} changes its weights")
        return None
    shape = weights.shape
    is_along_keys = softmax.axes == (len(softmax.shape) - 1,) and softmax.shape[-1] == shape[-1]
    if not (weights.is_whole and softmax.operands[0].is_whole and is_along_keys):
        raise _Unlike("the softmax is not along the rows that the product sums")
    before = _leading_to(nodes.MatMul, softmax.operands[0].base, _MOST_STEPS)
    if not before:
        raise _Unlike("the softmax's input does not come from a product, element by element")
    scores, *maps = before
    assert isinstance(scores, nodes.MatMul)
    if scores.shape != shape or not scores.dtype == softmax.dtype == mix.dtype == "float32":
        raise _Unlike(
            f"expected scores of float32{list(shape)}, got {scores.dtype}{[*scores.shape]}"
        )
    for node in (*before, *inner):
        if not readers[node] <= {mix, *before, *inner}:
            raise _Unlike(f"the result of {node.operation} is also used elsewhere")

    operands = {node: [view.reshape(shape) for view in node.operands] for node in maps}
    if not all(view for views in operands.values() for view in views):
        raise _Unlike("a mask does not have the axes of the scores")
    read = dict.fromkeys(view for views in operands.values() for view in views if view)
    others = [view for view in read if view.base not in before]
    values = [View.dense(scores), *others, *(View.dense(node, shape) for node in maps)]
    if not all(view in values for view in read):
        raise _Unlike("the scores are read in two orders")
    steps = tuple(
        (node.op, node.dtype, tuple(values.index(view) for view in operands[node] if view))
        for node in maps
        if isinstance(node, nodes.Map)
    )
    q, k, v = scores.operands[0], _for_each_matrix(scores).move(-2, -1), _for_each_matrix(mix)
    return graph.add(nodes.Attention, mix.shape, mix.dtype, (q, k, v, *others), steps, zeroes_nan)


def _after_softmax(node: Node) -> tuple[list[Node], bool]:
    """Goes back over changes of precision, and over one that turns NaN into zero."""
    passed: list[Node] = []
    zeroes_nan = False
    while isinstance(node, nodes.Map) and "float" in node.dtype and node.operands[-1].is_whole:
        if node.op == "where":
            test, zero, kept = node.operands
            is_test = isinstance(test.base, nodes.Map) and test.base.op == "is_nan"
            is_zero = isinstance(zero.base, nodes.Constant) and not zero.base.array.any()
            if not (is_test and is_zero and test.is_whole):
                break
            [tested] = test.base.operands
            if _is_cast(tested) and kept.dtype == "float16":
                passed, [tested] = [*passed, tested.base], tested.base.operands
            if tested.base is not kept.base or not tested.is_whole:
                break
            passed, zeroes_nan = [*passed, test.base], True
        elif node.op != "cast" or "float" not in node.operands[0].dtype:
            break
        passed, node = [*passed, node], node.operands[-1].base
    return [*passed, node], zeroes_nan


def _is_cast(view: View) -> bool:
    return isinstance(view.base, nodes.Map) and view.base.op == "cast" and view.is_whole


def _leading_to(kind: type[Node], last: Node, most: int) -> list[Node]:
    """The nearest node of that kind, and then the maps that carry it to `last`, in their order."""
    seen = [last]
    for node in seen:
        if isinstance(node, kind):
            break
        if isinstance(node, nodes.Map) and node.op != "take" and len(seen) < 2 * most:
            seen += (v.base for v in node.operands if v.is_whole and v.base not in seen)
    else:
        return []
    found, visited = {node: None}, {node}

    def visit(later: Node) -> bool:
        if later not in visited and later in seen and isinstance(later, nodes.Map):
            visited.add(later)
            if later.op != "take" and sum(visit(view.base) for view in later.operands):
                found[later] = None
        return later in found

    visit(last)
    return [*found]


def _for_each_matrix(product: nodes.MatMul) -> View:
    """Its right operand, repeated along all the axes of rows but the last."""
    return product.operands[1].insert(product.batch_rank, *product.shape[product.batch_rank : -2])
