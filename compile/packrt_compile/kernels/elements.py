"""Computes a stage's members for a run of elements along its last axis."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from tvm import tirx

from ..graph import dims, nodes
from ..graph.nodes import Node
from ..graph.view import View
from . import scalar
from .code import Code, Cursor, Expr, Index, lanes_of, quotient, ramp, spread
from .fusion import Stage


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

    def position(self, view: View) -> Expr:
        stride = self.code.size(view.strides[-1])
        return ramp(self.row[view] + self.column * stride, self.lanes, stride)

    def value(self, view: View) -> Expr:
        node = view.base
        if node in self.kept and node not in self.known:
            self.known[node] = tirx.BufferLoad(self.kept[node], [ramp(self.column, self.lanes)])
        elif node in self.stage.members and node not in self.known:
            self.known[node] = self.code.let(self._compute(node))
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
            return self.code.read(operands[0].base, spread(at, lanes) + spread(more, lanes))
        return scalar.apply(self.code, node.op, node.dtype, [self.value(v) for v in operands])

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


def reduce_windows(
    code: Code, node: nodes.Reduce, starts: Cursor, column: Index, lanes: int
) -> Expr:
    """A reduction for several results at once. `starts` has the operands, at the row's start."""
    last, first = len(node.shape) - 1, node.operands[0]
    total = code.scratch(lanes, node.dtype)
    code.store(total, ramp(0, lanes), scalar.identity(node.op, node.dtype))
    is_small = dims.typical(dims.product(first.shape[last + 1 :])) <= 25
    with ExitStack() as loops:
        for axis in range(last + 1, first.rank):
            step = loops.enter_context(code.short_loop(code.size(first.shape[axis]), 25 * is_small))
            starts = code.advance(starts, [axis], step)
        factors = []
        for view in node.operands:
            stride = code.size(view.strides[last]) if node.shape else 0
            at = ramp(starts[view] + column * stride, lanes, stride)
            factors.append(code.let(spread(code.read(view.base, at), lanes)))
        so_far = code.let(tirx.BufferLoad(total, [ramp(0, lanes)]))
        term = math.prod(factors[1:], start=factors[0])
        code.store(total, ramp(0, lanes), scalar.combine(node.op, so_far, term))
    return code.let(tirx.BufferLoad(total, [ramp(0, lanes)]))
