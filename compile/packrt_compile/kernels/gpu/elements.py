"""Stages with neither a product nor reductions of rows. Each thread has one run, if it can."""

from contextlib import ExitStack

from ...ir import nodes
from ...ir.stages import Stage
from .. import scalar
from ..code import Code, Cursor, Expr, Index, load
from ..elements import LARGEST_WINDOW, merge_axes, write_elements
from ..sums import is_short
from . import runs
from .code import GpuCode
from .runs import WIDTH, Runs

_UNROLLED = 7  # steps along each axis of a window


def write(code: Code, stage: Stage) -> None:
    assert isinstance(code, GpuCode)
    windows = next((node for node in stage.anchors if isinstance(node, nodes.Reduce)), None)
    if not windows:
        merge_axes(stage)
    if runs.width_for(code, stage) == 1 or (windows and not _has_wide_windows(code, windows)):
        write_elements(code, stage, 1)
        return
    *rows, length = stage.shape
    count, axes = code.split(code.size(length), WIDTH)[0], range(len(rows))
    with code.parallel(code.count(rows) * count) as task:
        row, number = code.split(task, count)
        cursor, column = code.advance(code.start(stage.views()), axes, row), number * WIDTH
        own = Runs(code, stage, 1, WIDTH)
        own.fetch(0, cursor, column)
        if windows:
            starts = code.advance(code.start(windows.operands), axes, row)
            totals = _reduce(code, windows, starts, column)
        own.store(0, cursor, column, lambda n: {windows: load(totals, n)} if windows else {})


def _has_wide_windows(code: Code, node: nodes.Reduce) -> bool:
    rank = len(node.shape)
    extents = [*map(code.size, node.operands[0].shape[rank:])]
    is_wide = rank > 0 and all(runs.is_wide(code, view, rank - 1) for view in node.operands)
    return is_wide and is_short(extents, LARGEST_WINDOW)


def _reduce(code: GpuCode, node: nodes.Reduce, cursor: Cursor, column: Index) -> Expr:
    first, totals = node.operands[0], code.scratch(WIDTH, node.dtype)
    with code.unrolled(WIDTH) as n:
        code.store(totals, n, scalar.identity(node.op, node.dtype))
    with ExitStack() as loops:
        for axis in range(len(node.shape), first.rank):
            step = loops.enter_context(code.short_loop(code.size(first.shape[axis]), _UNROLLED))
            cursor = code.advance(cursor, [axis], step)
        factors = [runs.read(code, view, cursor[view] + column) for view in node.operands]
        with code.unrolled(WIDTH) as n:
            term = code.let(scalar.product(code, [load(x, n) for x in factors], node.dtype))
            code.store(totals, n, scalar.combine(code, node.op, code.let(load(totals, n)), term))
    return totals
