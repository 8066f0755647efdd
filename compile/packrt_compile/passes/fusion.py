"""Decides which nodes are computed together, so that their values never reach memory."""

from collections import defaultdict
from collections.abc import Iterator

from ..errors import working_on
from ..ir import dims, lowered, nodes
from ..ir.graph import Graph, is_inlined, reads
from ..ir.nodes import Node
from ..ir.program import Program
from ..ir.stages import Stage
from ..ir.view import View
from .rewriting import product_of

# Beyond this, a kernel's values no longer fit in registers, and compilers take ever longer.
_MOST_MEMBERS = 96
_MOST_TENSORS = 20  # Metal binds at most 31 to a kernel
_FUSABLE = (nodes.Map, nodes.Reduce, lowered.Tiled)


def run(program: Program) -> None:
    for graph in program.graphs():
        graph.plan = _plan(graph)


def _plan(graph: Graph) -> dict[Node, list[Stage]]:
    # None stands for a reader that needs the node in memory.
    readers: dict[Node, set[Stage | None]] = defaultdict(set)
    stored: dict[Node, list[Stage]] = {}

    def note(node: Node, stage: Stage | None) -> None:
        for position, base in enumerate(reads(node)):
            is_table = isinstance(node, nodes.Map) and node.op == "take" and position == 0
            readers[base].add(stage if stage and node in stage.members and not is_table else None)

    for view in (*graph.outputs.values(), *graph.needed.values()):
        readers[view.base].add(None)
    for node in (node for node in reversed(graph.nodes) if not isinstance(node, nodes.Counter)):
        with working_on("the step `fuse` fails on", node.operation):
            if isinstance(node, _FUSABLE) and None not in readers[node]:
                reader, *others = readers[node]
                assert reader is not None
                why = "several kernels read it" if others else _absorb(reader, node)
                if why is None:
                    note(node, reader)
                    continue
                graph.program.remark(node, f"its result goes through memory: {why}")
            stages = stored[node] = list(_own_stages(node))
        if isinstance(node, nodes.Assemble | nodes.Extend):
            for stage in stages:
                readers[stage.source.base].add(stage)
        else:
            note(node, stages[0] if stages else None)
    for node, stages in stored.items():
        for stage in stages:
            stage.needed = _needed(graph, node, stage)
    return dict(reversed(stored.items()))


def _needed(graph: Graph, node: Node, stage: Stage) -> View | None:
    if isinstance(node, nodes.Assemble):
        is_computed = stage.source.base in stage.computed()
        needed = graph.needed.get(stage.source.base) if is_computed else None
    elif (needed := graph.needed.get(node)) and node.size != dims.product(stage.shape):
        needed = needed.insert(needed.rank, stage.shape[-1])
    needed = needed and needed.reshape(stage.shape)
    return needed if needed and any(needed.strides) and not needed.strides[-1] else None


def _own_stages(node: Node) -> Iterator[Stage]:
    if isinstance(node, nodes.Assemble | nodes.Extend):
        for source, (strides, offset) in zip(node.operands, node.places, strict=True):
            views = View(node, source.shape, strides, offset), source
            to, origin = (view if view.shape else view.insert(0, 1) for view in views)
            yield Stage(to, origin)
    elif isinstance(node, _FUSABLE):
        whole = View.dense(node, node.shape or (1,))
        if _runs_along_memory(node):
            whole = View.dense(node).insert(len(node.shape), node.operands[0].shape[-1])
        stage = Stage(whole, whole)
        refusal = _absorb(stage, node)
        assert refusal is None, refusal
        yield stage


def _absorb(stage: Stage, node: Node) -> str | None:
    """Makes a node that only this stage reads a part of it, or says why it cannot be."""
    found = {view for view in stage.views() if view.base is node}
    *rows, length = stage.shape
    is_full = all(view.is_whole for view in found)
    once_a_row = {View.dense(node, rows).insert(len(rows), length)}
    is_row = node.size == dims.product(rows) and found == once_a_row
    if not is_full and not is_row:
        return "its reader repeats, skips or reorders its elements"
    if len(stage.members) >= _MOST_MEMBERS:
        return f"its reader's kernel has {_MOST_MEMBERS} operations already"
    tensors = {
        view.base for view in stage.views() if not is_inlined(view.base)
    } - stage.members.keys()
    if len(tensors) >= _MOST_TENSORS:
        return f"its reader's kernel reads {_MOST_TENSORS} tensors already"
    if stage.anchors and _narrows_another_product(node, stage.anchors[0]):
        return "it is half the size of the product before it, which needs a kernel of its own"
    if isinstance(node, nodes.Map) and is_full:
        return _admit(stage, node, [view.reshape(stage.shape) for view in node.operands])
    if isinstance(node, nodes.Map):
        views = (view.reshape(rows) for view in node.operands)
        return _admit(stage, node, [view and view.insert(len(rows), length) for view in views])
    if stage.anchors and not (len(stage.anchors) == 1 and _are_twins(stage.anchors[0], node)):
        return f"its reader's kernel is that of {stage.anchors[0].operation}"
    if _runs_along_memory(node):
        if not is_row or node.operands[0].shape[-1] != length:
            return "its reader's rows are not those that it reduces"
        return _admit(stage, node, [view.reshape(stage.shape) for view in node.operands])
    if stage.reduces_rows or not is_full:
        return "its reader needs whole rows"
    if not stage.reshape(node.shape or (1,)):
        return "its reader's loops cannot take its shape"
    stage.anchors.append(node)
    return None


def _admit(stage: Stage, node: Node, operands: list[View | None]) -> str | None:
    if not all(operands):
        return "its operands cannot follow its reader's loops"
    stage.members[node] = tuple(view for view in operands if view)
    return None


def _narrows_another_product(node: Node, anchor: Node) -> bool:
    if not (isinstance(node, nodes.Map) and node.op == "cast" and "float16" in node.dtype):
        return False
    product = product_of(node.operands[0].base)
    return product is not None and not _are_twins(anchor, product)


def _runs_along_memory(node: Node) -> bool:
    return isinstance(node, nodes.Reduce) and all(
        view.rank == len(node.shape) + 1 and view.strides[-1] == 1 for view in node.operands
    )


def _are_twins(a: Node, b: Node) -> bool:
    """Whether they are products that differ only in their weights."""
    return (
        isinstance(a, lowered.Product)
        and isinstance(b, lowered.Product)
        and (a.shape, a.operands[0], a.settings()) == (b.shape, b.operands[0], b.settings())
        and all(isinstance(node.operands[1].base, nodes.Constant) for node in (a, b))
        and a.is_packed
    )
