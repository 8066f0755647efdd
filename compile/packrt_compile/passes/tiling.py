"""Chooses the arithmetic of each product, and packs its right operand into panels."""

from dataclasses import replace

import numpy as np

from .. import kernels
from ..ir import dims, layers, lowered, nodes
from ..ir.graph import Graph, as_array, is_inlined, is_known
from ..ir.nodes import Node
from ..ir.packing import PANEL, Packing
from ..ir.program import Program
from ..ir.view import View, lies_in_groups
from ..targets.machine import Machine
from . import halves
from .rewriting import rewrite

_ROUNDED_BLOCK = 32  # activations that share a scale


def run(program: Program, machine: Machine) -> None:
    chosen = kernels.choose(machine)
    # The panels of a matrix that is also a table serve for both.
    panels_of: dict[View, Packing] = {}
    exact = halves.products(program) if machine.device.warp_blocks and program.may_round else set()

    def grouped(packing: Packing, matrix: View) -> Packing:
        dtype = packing.encoding.dtype if packing.encoding else matrix.dtype
        return replace(packing, group=chosen.group(packing, dtype)) if is_known(matrix) else packing

    def multiplying(graph: Graph, node: Node) -> View | None:
        precision = program.precision or (halves.HALF if node in exact else None)
        if isinstance(node, nodes.Attention):
            return _attention(graph, node, machine, precision)
        if not isinstance(node, nodes.MatMul):
            return None
        (left, right), rank = node.operands, node.batch_rank
        packing = grouped(Packing(dims.product(right.shape[rank:-1]), node.encoding), right)
        precision = precision if node.dtype == "float32" else None
        if machine.device.shares_memory:
            precision, packing = _on_a_cpu(program, node, packing)
        panels_of[right.move(-1, rank)] = packing
        is_packed = chosen.packs_activations or is_known(right)
        operands = left, pack(graph, right, rank, packing) if is_packed else right.move(-1, rank)
        settings = rank, precision, packing, node.is_mostly_one_row, is_packed
        return graph.add(lowered.Product, node.shape, node.dtype, operands, *settings)

    def looking_up(graph: Graph, node: Node) -> View | None:
        if not isinstance(node, nodes.Lookup):
            return None
        table, positions = node.operands
        packing = panels_of.get(table)
        if packing is None and node.encoding:
            packing = grouped(Packing(table.shape[1], node.encoding), table)
        if packing is None:
            return layers.take_along(graph, table, 0, graph.map("mul", positions, table.strides[0]))
        operands = pack(graph, table.move(0, 1), 0, packing), graph.whole(positions)
        return graph.add(lowered.PackedRows, node.shape, node.dtype, operands, packing)

    rewrite(program, "tile", multiplying)
    rewrite(program, "tile", looking_up)


def pack(graph: Graph, right: View, batch_rank: int, packing: Packing) -> View:
    """(batch..., depth..., columns) as (batch..., panels, a panel's elements)."""
    batch, columns, base = right.shape[:batch_rank], right.shape[-1], right.base
    distinct = [n if stride != 0 else 1 for n, stride in zip(batch, right.strides, strict=False)]
    right = replace(right, shape=(*distinct, *right.shape[batch_rank:]))
    panels = dims.ceil_div(columns, PANEL)
    shape = (*distinct, panels, packing.panel_size)
    if is_known(right) and isinstance(base, nodes.Constant):
        dtype = packing.encoding.dtype if packing.encoding else right.dtype

        def read() -> np.ndarray:
            is_given = packing.encoding and packing.encoding.scale_bits == 32
            elements = base.parts() if base.parts and is_given else None
            return packing.pack(as_array(right.move(-1, batch_rank), elements), batch_rank, dtype)

        packed = graph.program.lazy((right, packing), shape, dtype, read, dtype, base.names)
    else:
        matrices = graph.reshape(right, (*distinct, packing.depth, columns))
        own = (*distinct, panels, packing.depth, PANEL)
        packed = View.dense(graph.add(lowered.Panels, own, right.dtype, (matrices,)).base, shape)
    return packed.broadcast((*batch, *shape[-2:]))


def _on_a_cpu(program: Program, node: nodes.MatMul, packing: Packing) -> tuple[str | None, Packing]:
    """Its instructions for narrow types take several elements of a row at once."""
    (left, right), encoding = node.operands, node.encoding
    if node.dtype != "float32":
        precision, group = None, 4
    elif (
        encoding
        and encoding.kind == "scaled"
        and ((program.rounds_activations and not program.precision) or encoding.allows_bytes)
    ):
        precision, group = "uint8", _ROUNDED_BLOCK
    elif program.precision:
        precision, group = program.precision, 2
    else:
        return None, packing
    axes = range(len(node.shape) - 1, left.rank)
    if not is_known(right):
        reason = "the right operand is not constant"
    elif not lies_in_groups(left, axes, group) or is_inlined(left.base):
        reason = f"the left operand's rows do not lie together in groups of {group}"
    elif dims.exact_quotient(left.base.size, group) is None:
        reason = f"{group} does not divide the left operand's tensor"
    elif precision == "uint8" and (packing.block != group or (encoding and encoding.has_zeros)):
        reason = f"the weights are not in symmetric blocks of {group}"
    elif precision == "bfloat16" and not (encoding and encoding.exact_for == precision):
        reason = "the weights are of another type"
    else:
        return precision, packing
    program.remark(node, f"elements are multiplied one at a time: {reason}")
    return None, replace(packing, group=1)


def _attention(
    graph: Graph, node: nodes.Attention, machine: Machine, precision: str | None
) -> View:
    count, rank = len(node.operands) - node.has_span, len(node.shape) - 2
    (q, k, v, *others), span = node.operands[:count], node.operands[count:]
    if not kernels.choose(machine).packs_activations:
        own = rank, precision, node.steps, node.zeroes_nan
        return graph.add(lowered.StreamedAttention, node.shape, node.dtype, node.operands, *own)
    # The kernel's vectors run across queries, so what differs between those is laid out likewise.
    packing = Packing(k.shape[-2])
    others = [pack(graph, x.move(-2, -1), rank, packing) if x.strides[-2] else x for x in others]
    is_packed = tuple(x.strides[-2] != 0 for x in node.operands[3:count])
    operands = q, k, pack(graph, v, rank, packing), *others, *span
    # Rounding the keys and values does not pay for a few queries.
    has_few = dims.is_static(q.shape[-2]) and q.shape[-2] < PANEL
    is_paired = not has_few and dims.is_static(q.shape[-1]) and q.shape[-1] % 2 == 0
    precision = precision if is_paired else None
    settings = rank, precision, node.steps, node.zeroes_nan, is_packed, node.has_span
    return graph.add(lowered.TiledAttention, node.shape, node.dtype, operands, *settings)
