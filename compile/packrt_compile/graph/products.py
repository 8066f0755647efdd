"""Matrix products, and the packing of their right operands."""

from dataclasses import replace

import numpy as np

from . import dims, nodes
from .builder import Graph, as_array
from .view import View, merged_axes


def multiply(graph: Graph, left: View, right: View, batch_rank: int) -> View:
    """(batch..., rows..., depth...) times (batch..., depth..., columns), in float32."""
    left, right, scale = _unscaled(left, right)
    result = _tiled(graph, left, right, batch_rank, "float32", 1)
    return result if scale == 1 else graph.map("mul", result, scale)


def multiply_bytes(graph: Graph, left: View, right: View, batch_rank: int) -> View:
    """The same for uint8 times int8, in int32."""
    group, depth_rank = graph.machine.byte_group, right.rank - batch_rank - 1
    inner = merged_axes([left], range(left.rank - depth_rank, left.rank))[-1:]
    starts = [left.offset, *(stride for stride in left.strides if stride != 1)]
    is_grouped = (
        isinstance(right.base, nodes.Constant)
        and [strides for _, strides in inner] == [(1,)]
        and all(dims.exact_quotient(n, group) is not None for n in (inner[0][0], *starts))
    )
    group = group if is_grouped else 1
    if group == 2:
        left = graph.cast_stored(left, "int16")
    return _tiled(graph, left, right, batch_rank, "int32", group)


def _unscaled(left: View, right: View) -> tuple[View, View, float]:
    """Takes constant factors off the operands, where each would cost a pass over memory."""
    scale, bare = 1.0, []
    for view in (left, right):
        base = view.base
        if isinstance(base, nodes.Map) and base.op in ("mul", "div"):
            scaled, factor = base.operands
            is_number = isinstance(factor.base, nodes.Constant) and factor.base.size == 1
            if is_number and scaled.is_whole and isinstance(factor.base, nodes.Constant):
                number = float(factor.base.array.item())
                if 1e-3 < abs(number) < 1e3:  # so that the sums keep their range
                    scale *= number if base.op == "mul" else 1 / number
                    view = replace(view, base=scaled.base)
        bare.append(view)
    return bare[0], bare[1], scale


def _tiled(graph: Graph, left: View, right: View, batch_rank: int, dtype: str, group: int) -> View:
    batch, columns = left.shape[:batch_rank], right.shape[-1]
    depth = right.shape[batch_rank:-1]
    tile_rows, width = graph.machine.tile(
        columns, dims.typical(dims.product(depth)) * np.dtype(right.dtype).itemsize
    )
    distinct = [n if s != 0 else 1 for n, s in zip(batch, right.strides, strict=False)]
    right = replace(right, shape=(*distinct, *depth, columns))
    matrix = (dims.product(depth), columns)
    packed_shape = (
        *distinct,
        dims.ceil_div(columns, width),
        matrix[0] // group if group > 1 else matrix[0],
        width,
        group,
    )
    array = as_array(right)
    if array is None:
        operand = graph.reshape(right, (*distinct, *matrix))
        packed = graph.add(nodes.Panels, packed_shape, right.dtype, (operand,))
    else:
        packed = graph.constant(
            _pack(array.reshape(*distinct, *matrix), width, group), f"{width}x{group}"
        )
    packed = packed.broadcast((*batch, *packed_shape[-4:]))
    shape = (*left.shape[: left.rank - len(depth)], columns)
    return graph.add(nodes.Product, shape, dtype, (left, packed), batch_rank, tile_rows)


def _pack(matrix: np.ndarray, width: int, group: int) -> np.ndarray:
    *batch, depth, columns = matrix.shape
    padded = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, -columns % width)])
    split = padded.reshape(*batch, depth // group, group, padded.shape[-1] // width, width)
    return np.ascontiguousarray(np.moveaxis(split, (-2, -3), (-4, -1)))
