"""Hands paged attention to a KV cache, and with it the rotary positions if it can do them."""

from ..errors import CompileError
from ..ir import lowered, nodes
from ..ir.graph import Graph
from ..ir.joining import concatenate
from ..ir.nodes import Node
from ..ir.program import Cache, Program
from ..ir.view import View
from .rewriting import rewrite


def run(program: Program) -> None:
    found = (node for graph in program.graphs() for node in graph.nodes)
    layers = [node for node in found if isinstance(node, nodes.PagedAttention)]
    if not layers:
        return
    heads = {(n.shape[1], n.operands[1].shape[1], n.shape[2]) for n in layers}
    if len(heads) > 1:
        raise CompileError(f"expected the same heads in every layer, got {sorted(heads)}")
    rotary, *others = {_rotary(view) for node in layers for view in node.operands[:2]}
    if others:
        rotary = None
        program.remark(layers[0], "the cache does not turn the keys: the layers' rotations differ")
    # Beside weights of 8 bits or fewer, float16 loses next to nothing.
    dtype = "float16" if program.rounds_activations or program.precision == "float16" else "float32"
    if len(windows := {node.window for node in layers if node.window}) > 1:
        raise CompileError(f"expected one size of sliding window, got {sorted(windows)}")
    count, window = 1 + max(node.layer for node in layers), min(windows, default=None)
    program.cache = Cache(count, *heads.pop(), rotary, program.precision, window, dtype)

    def rule(graph: Graph, node: Node) -> View | None:
        if not isinstance(node, nodes.PagedAttention):
            return None
        q, k, v, cache = node.operands
        q, k = (view.base.operands[0] if rotary else view for view in (q, k))
        operands = _cast(graph, _joined(graph, [q, k, v]), dtype), cache
        # The scale is all that a cache tells its kernels of a layer.
        scale = -node.scale if node.window else node.scale
        mixed = graph.add(lowered.CacheStep, node.shape, dtype, operands, node.layer, scale)
        return graph.cast(mixed, node.dtype)

    rewrite(program, "page", rule)


def _rotary(view: View) -> nodes.Rotary | None:
    """That of a rotation which is the cache's own kind: of whole heads, by its positions."""
    rope = view.base
    if not (isinstance(rope, nodes.Rope) and rope.rotary and view.is_whole):
        return None
    is_usual = 2 * len(rope.rotary.frequencies) == view.shape[-1] and not rope.is_interleaved
    return rope.rotary if is_usual and isinstance(rope.operands[1].base, nodes.Positions) else None


def _cast(graph: Graph, whole: View, dtype: str) -> View:
    """In its tensor's own shape, so that the kernel which makes that can do it."""
    return View.dense(graph.cast(View.dense(whole.base), dtype).base, whole.shape)


def _joined(graph: Graph, parts: list[View]) -> View:
    """They need no copy if one product has made them all."""
    (tokens, _, width), counts = parts[0].shape, [part.shape[1] for part in parts]
    whole = View.dense(parts[0].base, (tokens, sum(counts), width))
    slices = [whole.slice(1, sum(counts[:at]), count) for at, count in enumerate(counts)]
    return (
        whole if whole.is_whole and slices == parts else graph.whole(concatenate(graph, parts, 1))
    )
