"""Computes a stage's members for a run of elements along its last axis."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ..ir import dims, nodes
from ..ir.nodes import Node
from ..ir.stages import Stage
from ..ir.view import View, merged_axes
from . import scalar
from .code import (
    Code,
    Cursor,
    Expr,
    Index,
    ceiling,
    lanes_of,
    least,
    load,
    quotient,
    ramp,
    spread,
)
from .sums import Ranges, in_blocks, is_short

LARGEST_WINDOW = 64  # elements that are summed as one block
_BLOCK = 16


@dataclass
class Run:
    """`lanes` elements from `column` on. A value that is the same for all of them is a scalar."""

    code: Code
    stage: Stage
    row: Cursor
    column: Index
    lanes: int
    known: dict[Node, Expr] = field(default_factory=dict)
    # Members that an earlier pass over the row left in a buffer.
    kept: dict[Node, Expr] = field(default_factory=dict)
    fetched: dict[View, Expr] = field(default_factory=dict)  # what need not be read again

    def position(self, view: View) -> Expr:
        stride = self.code.size(view.strides[-1])
        return ramp(self.row[view] + self.column * stride, self.lanes, stride)

    def value(self, view: View) -> Expr:
        node = view.base
        if view in self.fetched:
            return self.fetched[view]
        if node in self.kept and node not in self.known:
            self.known[node] = tirx.BufferLoad(self.kept[node], [ramp(self.column, self.lanes)])
        elif node in self.stage.members and node not in self.known:
            self.known[node] = self.code.let(self._compute(node), is_link=True)
        return self.known[node] if node in self.known else self.code.read(node, self.position(view))

    def _compute(self, node: Node) -> Expr:
        assert isinstance(node, nodes.Map)
        operands = self.stage.members[node]
        if node.op == "take":
            at, more = self.position(operands[0]), self.value(operands[1])
            if isinstance(at, tirx.Ramp) and lanes_of(more) == 1:
                return self.code.read(
                    operands[0].base, tirx.Ramp(at.base + more, at.stride, at.lanes)
                )
            lanes = max(lanes_of(at), lanes_of(more))
            return self.code.read_unchecked(
                operands[0].base, spread(at, lanes) + spread(more, lanes)
            )
        values = [scalar.as_number(self.code, view.dtype, self.value(view)) for view in operands]
        return scalar.apply(self.code, node.op, node.dtype, values)

    def store(self) -> None:
        destination = self.stage.destination
        value = self.value(self.stage.source)
        self.code.write(destination.base, self.position(destination), value)


def sweep(code: Code, length: Index, widest: int, body: Callable[[Index, int], None]) -> None:
    """Calls `body` with a column and a number of lanes, in loops that cover `length` elements."""
    if isinstance(length, int):
        widths = [widest >> shift for shift in range(widest.bit_length())]
    else:
        widths = sorted({widest, max(widest // 4, 1), 1}, reverse=True)
    done: Index = 0
    for lanes in widths:
        count = code.let(quotient(length - done, lanes))
        if not isinstance(count, int) or count:
            with code.loop(count) as step:
                body(done + step * lanes, lanes)
            done = code.let(done + count * lanes)


def merge_axes(stage: Stage) -> None:
    runs = merged_axes(stage.views(), range(len(stage.shape)))
    stage.reshape(tuple(extent for extent, _ in runs) or (1,))


def write_elements(code: Code, stage: Stage, piece: int) -> None:
    """For a stage with neither a product nor reductions of rows. A task takes `piece` elements."""
    windows = next((node for node in stage.anchors if isinstance(node, nodes.Reduce)), None)
    if not windows:
        merge_axes(stage)
    *rows, columns = stage.shape
    length, axes = code.size(columns), range(len(rows))
    work = dims.product(windows.operands[0].shape if windows else stage.shape)
    pieces = ceiling(length, piece)

    def write_piece(step: Index) -> None:
        row, number = code.split(step, pieces)
        first = code.let(number * piece)
        cursor = code.advance(code.start(stage.views()), axes, row)
        starts = code.advance(code.start(windows.operands), axes, row) if windows else {}

        def body(column: Index, lanes: int) -> None:
            run = Run(code, stage, cursor, first + column, lanes)
            if windows:
                [run.known[windows]] = reduce_windows(code, windows, [starts], run.column, lanes)
            run.store()

        if piece == 1:
            body(0, 1)
            return
        with if_needed(code, stage, cursor):
            count = code.let(least(length - first, piece))
            sweep(code, count, code.lanes * (2 if windows else 1), body)

    code.each_step(code.count(rows) * pieces, work, write_piece)


def if_needed(code: Code, stage: Stage, row: Cursor) -> Any:
    needed = stage.needed
    return code.when(code.read(needed.base, row[needed])) if needed else nullcontext()


def reduce_windows(
    code: Code, node: nodes.Reduce, starts: list[Cursor], column: Index, lanes: int
) -> list[Expr]:
    """A vector of results for each of the `starts`, which have the operands at a row's start."""
    last, first = len(node.shape) - 1, node.operands[0]
    extents = [code.size(extent) for extent in first.shape[last + 1 :]]
    is_small = len(starts) == 1 and dims.typical(dims.product(first.shape[last + 1 :])) <= 25
    places = range(0, len(starts) * lanes, lanes)

    def reduce_block(ranges: Ranges) -> Expr:
        totals, cursors = code.scratch(len(starts) * lanes, node.dtype), starts
        for place in places:
            code.store(totals, ramp(place, lanes), scalar.identity(node.op, node.dtype))
        with ExitStack() as loops:
            for axis, (start, count) in enumerate(ranges, last + 1):
                unrolled = 25 if is_small else 7 * (len(starts) > 1 and axis == first.rank - 1)
                step = loops.enter_context(code.short_loop(count, unrolled))
                cursors = [code.advance(cursor, [axis], start + step) for cursor in cursors]
            for place, cursor in zip(places, cursors, strict=True):
                factors = []
                for view in node.operands:
                    stride = code.size(view.strides[last]) if node.shape else 0
                    at = ramp(cursor[view] + column * stride, lanes, stride)
                    factor = scalar.as_number(code, view.dtype, code.read(view.base, at))
                    factors.append(code.let(spread(factor, lanes)))
                so_far = code.let(load(totals, place, lanes))
                term = scalar.product(code, factors, node.dtype)
                code.store(totals, ramp(place, lanes), scalar.combine(code, node.op, so_far, term))
        return totals

    if node.op == "add" and not is_short(extents, LARGEST_WINDOW):
        totals = in_blocks(code, extents, _BLOCK, (len(starts), lanes, node.dtype), reduce_block)
    else:
        totals = reduce_block([(0, extent) for extent in extents])
    return [code.let(load(totals, place, lanes)) for place in places]
