"""The innermost loop of every product and convolution: a tile of sums that stays in registers."""

from contextlib import ExitStack

from tvm import tirx

from ..graph import nodes
from ..graph.view import merged_axes
from .code import Code, Expr, Index, constant, ramp, spread, vector_type

_LINE_BYTES = 64
_UNROLL = 4


def sum_tile(
    code: Code, node: nodes.Product, rows: list[Index], panel: Index, ahead: Index | None
) -> Expr:
    """A buffer of the rows that start at `rows` times the panel that starts at `panel`.

    `ahead` is where to start fetching the right operand for later tiles.
    """
    left, right = node.operands
    width, group = right.shape[-2:]
    lanes = code.machine.lanes
    places = [(r, c) for r in range(len(rows)) for c in range(0, width, lanes)]
    sums = code.scratch(len(rows) * width, node.dtype)
    for r, c in places:
        code.store(sums, ramp(r * width + c, lanes), constant(0, node.dtype))

    runs = merged_axes([left], range(len(node.shape) - 1, left.rank)) or [(1, (0,))]
    with ExitStack() as loops:
        along: Index = 0
        step: Index = 0
        for number, (extent, (stride,)) in enumerate(runs, 1):
            is_inner = number == len(runs)
            count = code.size(extent // group if is_inner and group > 1 else extent)
            if is_inner and isinstance(count, int) and count % _UNROLL == 0:
                counter = loops.enter_context(code.loop(count // _UNROLL)) * _UNROLL
                counter += loops.enter_context(code.short_loop(_UNROLL, _UNROLL))
            else:
                counter = loops.enter_context(code.short_loop(count, 7 * is_inner))
            along = along + counter * code.size(stride) * (group if is_inner else 1)
            step = step * count + counter
        along, step = code.let(along), code.let(step)
        at = panel + step * (width * group)
        columns = {
            c: code.let(code.read(right.base, ramp(at + c * group, lanes * group)))
            for c in range(0, width, lanes)
        }
        if ahead is not None:
            prefetch(code, right.base, ahead + step * line_elements(node))
        for r, start in enumerate(rows):
            factor = code.let(_left_factor(code, node, start + along))
            for c, column in columns.items():
                place = ramp(r * width + c, lanes)
                code.store(
                    sums,
                    place,
                    _add_product(code, tirx.BufferLoad(sums, [place]), factor, column, group),
                )

    # A second buffer, since one index that is not a constant would keep `sums` in memory.
    results = code.scratch(len(rows) * width, node.dtype)
    for r, c in places:
        place = ramp(r * width + c, lanes)
        code.store(results, place, tirx.BufferLoad(sums, [place]))
    return results


def line_elements(node: nodes.Product) -> int:
    return _LINE_BYTES // (4 if node.dtype == "float32" else 1)


def prefetch(code: Code, node: nodes.Node, at: Index) -> None:
    code.prefetch(code.buffer(node)[0], at)


def _left_factor(code: Code, node: nodes.Product, at: Index) -> Expr:
    """One group of the left operand, in every lane."""
    base, group, lanes = node.operands[0].base, node.operands[1].shape[-1], code.machine.lanes
    if group == 1:
        return spread(code.read(base, at), lanes)
    word = tirx.reinterpret("int32", code.read(base, ramp(at, group)))
    return tirx.reinterpret(vector_type(base.dtype, lanes * group), spread(word, lanes))


def _add_product(code: Code, total: Expr, left: Expr, right: Expr, group: int) -> Expr:
    dtype, is_512 = str(total.ty.dtype), code.machine.lanes == 16
    if group == 4:
        name = f"llvm.x86.avx512.vpdpbusd.{512 if is_512 else 256}"
        return tirx.call_llvm_pure_intrin(dtype, name, total, left, right)
    if group == 2:
        name = "llvm.x86.avx512.pmaddw.d.512" if is_512 else "llvm.x86.avx2.pmadd.wd"
        return total + tirx.call_llvm_pure_intrin(dtype, name, left, tirx.Cast(left.ty, right))
    return left.astype(dtype) * right.astype(dtype) + total
