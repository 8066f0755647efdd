"""Attention over keys and values that are in tensors."""

from tvm import tirx

from ...ir import lowered
from ...ir.stages import Stage
from ...ir.view import View
from .. import scalar
from ..code import Code, Expr, Index, ceiling, index, least, load, splat
from . import lines
from .attending import Inputs, attender
from .code import GpuCode
from .fetching import Operand
from .lines import Line
from .runs import TileResults


def write(code: Code, stage: Stage) -> None:
    """Values that are wider than a tile take several blocks, each of which finds the scores."""
    node = stage.anchors[0]
    assert isinstance(node, lowered.StreamedAttention) and isinstance(code, GpuCode)
    (q, k, v, *others), rank = node.operands, node.batch_rank
    queries, keys, columns = map(code.size, (q.shape[-2], k.shape[-2], v.shape[-1]))
    block, last = attender(code, node.precision, code.size(q.shape[-1]), columns), [rank + 1]
    down, across = ceiling(queries, block.rows), ceiling(columns, block.columns)
    with code.launch(code.count(node.shape[:-2]) * down * across, block.threads) as (task, thread):
        rest, first_column = code.split(task, across)
        matrix, first = code.split(rest, down)
        first, first_column = code.let(first * block.rows), code.let(first_column * block.columns)
        starts = {x: code.advance(code.start([x]), range(rank), matrix)[x] for x in node.operands}
        results = TileResults(code, stage, matrix, first, first_column)

        def place(x: View, row: Index, column: Index) -> Index:
            down, across = map(code.size, x.strides[-2:])
            return code.let(starts[x] + row * down + column * across)

        def line(x: View, row: Index) -> Line:
            return lines.of_view(code, x, place(x, row, 0), last)

        def query(row: Index) -> Index:
            return least(first + row, queries - 1)

        def adjust(score: Expr, row: Index, key: Index) -> Expr:
            given = (code.let(code.read(x.base, place(x, query(row), key))) for x in others)
            return scalar.apply_steps(code, node.steps, [score, *given])

        def take(row: Index, column: Index, mixed: Expr, peak: Expr, total: Expr) -> None:
            has_weights = total > 0 if node.zeroes_nan else index(keys) > 0
            share = code.let(splat(1, 1) / total)
            with code.unrolled(int(mixed.shape[0])) as n:
                code.store(mixed, n, tirx.Select(has_weights, load(mixed, n) * share, splat(0, 1)))
            results.put(row, column, [mixed])

        inputs = Inputs(
            keys,
            Operand(block.rows, lambda row: line(q, query(row)), lines.is_along_memory(q, last)),
            lambda key: line(k, key),
            lines.is_along_memory(k, last),
            lambda key: line(v, key),
            lines.is_along_memory(v, last),
            first_column,
            adjust,
        )
        block.attend(thread, inputs, take)
