"""The loops around a product's tiles: which thread takes which."""

from tvm import tirx

from ...ir import dims, lowered, nodes
from ...ir.packing import PANEL
from ...ir.stages import Stage
from ..code import Code, Expr, Index, ceiling, greatest, index, least, load, quotient
from . import arithmetic
from .arithmetic import Arithmetic, Matrices, Right
from .needed import Rows
from .panels import Panels
from .results import TileResults
from .tiles import heights, of_height

_BLOCK_BYTES = 384 << 10  # of the left operand, which stays in the second-level cache
_FEWEST_UNPACKED_ROWS = 96  # in a block, so that unpacking a panel is a small part of its use


class _Task:
    """The products of a stage, for `width` columns of one matrix of the batch."""

    def __init__(
        self, code: Code, stage: Stage, rows: Rows, width: int, matrix: Index, number: Index
    ) -> None:
        node = stage.anchors[0]
        assert isinstance(node, lowered.Product)
        self.code, self.node, self.number, self._rows = code, node, number, rows
        self.results, left = TileResults(code, stage, matrix, width, rows.at), node.operands[0]
        batch, rights = range(node.batch_rank), [anchor.operands[1] for anchor in stage.anchors]
        self._lefts = code.advance(code.start([left]), batch, matrix)
        starts = code.advance(code.start(rights), batch, matrix)
        self.panels = [
            Panels.of_tile(code, x, node.packing, starts[x], number, width) for x in rights
        ]

    def start_of(self, row: Index) -> Index:
        """In the left operand."""
        [start] = self.code.advance(self._lefts, self.results.row_axes, self._rows.at(row)).values()
        return start

    def store(self, first: Index, count: Index, sums: list[Expr]) -> None:
        self.results.store_tile(
            first, count, self.number, lambda _, at, n: [load(x, at, n) for x in sums]
        )


def write(code: Code, stage: Stage) -> None:
    node = stage.anchors[0]
    assert isinstance(node, lowered.Product)
    row_axes = range(node.batch_rank, len(node.shape) - 1)
    rows, all_rows = Rows(code, stage, row_axes), dims.product(node.shape[node.batch_rank : -1])
    is_streamed = node.dtype == "float32" and isinstance(node.operands[1].base, nodes.Constant)
    # Rows that are the product of several sizes are seldom one.
    may_be_one = all_rows == 1 or getattr(all_rows, "is_Symbol", False) or rows.is_listed
    if not (is_streamed and may_be_one):
        _write_tiles(code, stage, node, rows)
        return
    with code.when(tirx.EQ(index(rows.count), index(1))):
        _write_one_row(code, stage, node, rows)
    if all_rows != 1:
        with code.when(rows.count > 1):
            _write_tiles(code, stage, node, rows)


def _write_one_row(code: Code, stage: Stage, node: lowered.Product, rows: Rows) -> None:
    way, width = arithmetic.choose(code, node), max(PANEL, 2 * code.lanes)
    across = ceiling(code.size(node.shape[-1]), width)
    way.prepare_row(rows)
    with code.evenly(code.count(node.shape[: node.batch_rank]) * across) as step:
        task = _Task(code, stage, rows, width, *code.split(step, across))
        start = task.start_of(0)
        task.store(0, 1, [way.times_row(start, panels) for panels in task.panels])


def _write_tiles(code: Code, stage: Stage, node: lowered.Product, rows: Rows) -> None:
    way, matrices = arithmetic.choose(code, node), code.count(node.shape[: node.batch_rank])
    height, row_bytes = way.height, dims.typical(node.packing.depth) * way.left_bytes
    fewest_tiles = (_FEWEST_UNPACKED_ROWS if way.unpacks else 72) // height
    most_tiles = min(max(_BLOCK_BYTES // max(row_bytes * height, 1), fewest_tiles), 192 // height)
    tiles, across = ceiling(rows.count, height), ceiling(code.size(node.shape[-1]), way.width)
    blocks = code.let(greatest(ceiling(tiles, most_tiles), 1))
    block_rows = code.let(ceiling(tiles, blocks) * height)
    # Where a few rows are usual, there is a tile of each height, and they share the rows evenly.
    is_even = node.is_mostly_one_row and not isinstance(rows.count, int)
    possible = heights(rows.count, height, range(height) if is_even else [height // 2])
    way.prepare_left(rows)
    with code.evenly(matrices * blocks * across) as step:
        matrix, rest = code.split(step, blocks * across)
        block, column = _divide(code, node, rest, blocks, across)
        first = code.let(block * block_rows)
        with code.when(first < rows.count), way.task():
            task = _Task(code, stage, rows, way.width, matrix, column)
            count, rights = (
                code.let(least(rows.count - first, block_rows)),
                [*map(way.prepare_right, task.panels)],
            )
            with code.loop(own_tiles := code.let(ceiling(count, height))) as number:
                ends = [
                    quotient(count * n, own_tiles) if is_even else least(n * height, count)
                    for n in (number, number + 1)
                ]
                row, own = code.let(first + ends[0]), code.let(ends[1] - ends[0])
                if not node.batch_rank * (node.shape[0] != 1):
                    task.results.fetch(row, own, column)
                task.store(row, own, _sum_tile(way, task, rights, (row, own, number), possible))


def _sum_tile(
    way: Arithmetic,
    task: _Task,
    rights: list[Right],
    tile: tuple[Index, Index, Index],
    possible: list[range],
) -> list[Expr]:
    code, (first, count, number) = way.code, tile
    sums = [code.scratch(way.height * way.width, task.node.dtype) for _ in rights]
    if isinstance(way, Matrices):
        with code.loop(count) as row:
            way.copy_row(row, task.start_of(code.let(first + row)))
        for own, right in zip(sums, rights, strict=True):
            way.sum_copied(own, right)
        return sums
    for some in possible:
        with of_height(code, count, some) as offsets:
            starts = [task.start_of(first + offset) for offset in offsets]
            for own, right in zip(sums, rights, strict=True):
                way.sum(own, starts, right, number)
    return sums


def _divide(
    code: Code, node: lowered.Product, task: Index, blocks: Index, panels: Index
) -> tuple[Index, Index]:
    """Neighbouring tasks run on one thread. They share the operand that is larger."""
    block, panel = code.split(task, panels)
    if any(isinstance(n, int) and n == 1 for n in (blocks, panels)):
        return block, panel
    left, right = (index(code.size(view.base.size)) for view in node.operands)
    other_panel, other_block = code.split(task, blocks)
    return (
        code.let(tirx.Select(left < right, other_block, block)),
        code.let(tirx.Select(left < right, other_panel, panel)),
    )
