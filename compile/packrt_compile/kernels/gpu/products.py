"""Which block of threads takes which part of a product, and the rows of a packed table."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce

import numpy as np
from tvm import tirx

from ...ir import dims, lowered
from ...ir.packing import PANEL
from ...ir.stages import Stage
from ...ir.view import View, merged_axes
from ...targets.hardware import Block, WarpBlock
from ..code import Code, Expr, Index, ceiling, constant, convert, index, least, load
from ..sums import Ranges, in_blocks
from . import lines
from .code import GpuCode
from .fetching import Operand
from .lines import Line
from .runs import TileResults
from .tiles import Tile
from .warps import SIDE, WarpTile

_FEW_ROWS = 4  # up to which each row is bound by memory, and gets blocks of its own
_PARTS = 16  # of the depth, which the threads of such a block share out
_IN_FLIGHT = 32  # elements of each line that one of those fetches before it uses any
_ALL_AT_ONCE = 96  # or all, if its columns have no more than this
_LONGEST_PLAIN_SUM = 2048  # terms that a thread adds with no correction
_MOST_PREFETCHED = 16 << 20  # bytes of one product's weights, which any such GPU's cache can hold


class _Matrix:
    """The operands and results of one product of a batch, from a block's first row and column."""

    def __init__(self, results: TileResults, number: Index) -> None:
        code, node = results.code, results.node
        assert isinstance(node, lowered.Product)
        self.code, self.node, self.results = code, node, results
        self.left, self.rights = node.operands[0], [x.operands[1] for x in results.stage.anchors]
        self.depth = code.size(node.packing.depth)
        self.depth_axes = range(len(node.shape) - 1, self.left.rank)
        self.right_axes = range(node.batch_rank + 1, self.rights[0].rank)
        self._starts = {
            x: code.advance(code.start([x]), range(node.batch_rank), number)[x]
            for x in (self.left, *self.rights)
        }

    def row(self, number: Index) -> Line:
        code, left, results = self.code, self.left, self.results
        start = {left: self._starts[left]}
        start = code.advance(start, results.row_axes, results.nearest_row(number))
        return lines.of_view(code, left, start[left], self.depth_axes)

    def column(self, right: View, number: Index) -> Line:
        code, node, start = self.code, self.node, self._starts[right]
        number = self.results.nearest_column(number)
        if node.is_packed:
            return lines.of_panels(code, right.base, node.packing, start, number)
        start = code.advance({right: start}, [node.batch_rank], number)[right]
        return lines.of_view(code, right, start, self.right_axes)

    def prefetch(self, width: int, thread: Index) -> None:
        """The first row of blocks asks for its weights, while the last launch is still running."""
        code, packing, first = self.code, self.node.packing, self.rights[0].base
        if not (code.machine.device.overlaps and self.node.is_packed and first.size):
            return
        size = np.dtype(first.dtype).itemsize
        share = min(_MOST_PREFETCHED / (len(self.rights) * first.size * size), 1)
        count = int(packing.panel_size * size * share) // 16 * 16
        panel = code.let(code.split(self.results.first_column, PANEL)[0] + thread)
        is_own = tirx.And(thread < width // PANEL, panel * PANEL < self.results.columns)
        with code.when(tirx.And(is_own, index(self.results.first_row) < 1)):
            for right in self.rights if count else ():
                at = self._starts[right] + panel * packing.panel_size
                code.act("prefetch", load(code.buffer(right.base), at), index(count))


def write(code: Code, stage: Stage) -> None:
    """Sizes that vary may call for several shapes of block. Each call launches one of them."""
    node = stage.anchors[0]
    assert isinstance(node, lowered.Product) and isinstance(code, GpuCode)
    matrices, columns = code.count(node.shape[: node.batch_rank]), code.size(node.shape[-1])
    rows, device = code.count(node.shape[node.batch_rank : -1]), code.machine.device

    def launch(
        height: int, width: int, size: tuple[int, int], work: Callable[[_Matrix, Index], None]
    ) -> None:
        down, across = ceiling(rows, height), ceiling(columns, width)
        with code.launch(matrices * down * across, *size) as (block, thread):
            rest, column = code.split(block, across)
            number, row = code.split(rest, down)
            corner = code.let(row * height), code.let(column * width)
            matrix = _Matrix(TileResults(code, stage, number, *corner), number)
            matrix.prefetch(width, thread)
            work(matrix, thread)

    choices: list[tuple[Expr, Callable[[], None]]] = []
    if node.dtype == "float32" and (node.is_mostly_one_row or isinstance(rows, int)):
        choices.append((rows <= _FEW_ROWS, partial(launch, 1, PANEL, (PANEL * _PARTS, 1), _row)))
    blocks, depth = _suitable(code, stage, node), code.size(node.packing.depth)
    widths, costs = [block.columns // len(stage.anchors) for block in blocks], list[Index]()
    for block, width in zip(blocks, widths, strict=True):
        count = matrices * ceiling(rows, block.rows) * ceiling(columns, width)
        costs.append(code.let(ceiling(count, device.multiprocessors) * block.cost(depth)))
    lowest = code.let(reduce(least, costs))
    for block, width, cost in zip(blocks, widths, costs, strict=True):
        size = block.threads, block.resident
        work = partial(launch, block.rows, width, size, partial(_square, block))
        choices.append((block is blocks[-1] or cost <= lowest, work))
    is_most = dims.typical(stage.destination.base.size) <= 4 * dims.typical(node.size)
    with code.carrying() if is_most and dims.is_nonnegative(node.size - 1) else nullcontext():
        _write_first(code, choices)


def _suitable(code: Code, stage: Stage, node: lowered.Product) -> list[Block | WarpBlock]:
    ways, columns = len(stage.anchors), code.size(node.shape[-1])
    blocks = code.machine.device.blocks_for(node.precision)
    *larger, smallest = (x for x in blocks if x.columns % (SIDE * ways) == 0)
    is_narrow = [isinstance(columns, int) and columns <= x.columns // ways // 2 for x in larger]
    # A corrected sum needs three registers.
    return [
        *(
            block
            for block, is_half_empty in zip(larger, is_narrow, strict=True)
            if not is_half_empty and (block.sums <= 32 or not _is_long(node, block))
        ),
        smallest,
    ]


def _write_first(code: Code, choices: list[tuple[Expr, Callable[[], None]]]) -> None:
    none_so_far = constant(True, "bool")
    for condition, write_choice in (choice for choice in choices if choice[0] is not False):
        with code.when(none_so_far if condition is True else tirx.And(none_so_far, condition)):
            write_choice()
        if condition is True:
            break
        none_so_far = tirx.And(none_so_far, tirx.Not(condition))


def _is_long(node: lowered.Product, block: Block | WarpBlock) -> bool:
    """Rounded operands lose far more than a long sum does."""
    depth, longest = node.packing.depth, _LONGEST_PLAIN_SUM * (16 if node.precision else 1)
    return node.dtype == "float32" and not (
        dims.is_static(depth) and depth <= longest * block.parts
    )


def _square(block: Block | WarpBlock, matrix: _Matrix, thread: Index) -> None:
    code, node, ways = matrix.code, matrix.node, len(matrix.rights)
    is_along = lines.is_along_memory(matrix.left, matrix.depth_axes)
    has_windows = len(merged_axes([matrix.left], matrix.depth_axes)) > 1
    is_scattered = has_windows and not is_along and isinstance(block, WarpBlock)
    operands = [Operand(block.rows, matrix.row, is_along, is_scattered)]
    is_long = _is_long(node, block)
    for right in matrix.rights:
        is_along = not node.is_packed and lines.is_along_memory(right, matrix.right_axes)
        operands.append(Operand(block.columns // ways, partial(matrix.column, right), is_along))
    if isinstance(block, WarpBlock):
        assert node.precision
        warps = WarpTile(code, block, thread, node.precision)
        warps.multiply(operands, matrix.depth, is_long, matrix.results)
        return
    own = Tile(code, block, thread, node.dtype, node.precision)
    sums = own.zeros()
    own.add_products(sums, operands, matrix.depth, is_long)
    own.finish(sums, ways, matrix.results.put)


def _row(matrix: _Matrix, thread: Index) -> None:
    """Each thread has one column and a part of the depth. No weight is kept."""
    code, precision = matrix.code, matrix.node.precision or "float32"
    part, lane = code.split(thread, PANEL)
    left, rights = matrix.row(0), [matrix.column(x, lane) for x in matrix.rights]
    span, ways = math.lcm(left.run, rights[0].run), len(rights)
    at_once, needed = max(min(_IN_FLIGHT // span, 4), 1), ceiling(matrix.depth, _PARTS * span)
    if isinstance(needed, int) and 0 < needed * max(span, 8) * ways <= _ALL_AT_ONCE:
        at_once = needed

    def sum_block(ranges: Ranges) -> Expr:
        [(start, count)], sums = ranges, code.zeros(ways, "float32")
        with code.loop(count) as step:
            places = [
                (((start + step) * at_once + n) * _PARTS + part) * span for n in range(at_once)
            ]
            raws = [
                [lines.fetched(code, x, code.let(at), span, matrix.depth) for x in (left, *rights)]
                for at in places
            ]
            for own, *others in raws:
                factors = [convert(x, precision) for x in lines.decoded(left, own, span)]
                factors = [code.let(convert(x, "float32")) for x in factors]
                for way, (right, raw) in enumerate(zip(rights, others, strict=True)):
                    for a, b in zip(factors, lines.decoded(right, raw, span), strict=True):
                        code.store(sums, way, a * convert(b, "float32") + load(sums, way))
        return sums

    steps, most = ceiling(matrix.depth, at_once * _PARTS * span), 512 // (at_once * span)
    sums = in_blocks(code, [steps], most, (ways, 1, "float32"), sum_block)
    common = code.shared(ways * _PARTS * PANEL, "float32")
    for way in range(ways):
        code.store(common, way * _PARTS * PANEL + thread, load(sums, way))
    code.barrier()
    with code.when(part < 1):
        starts = range(0, _PARTS * PANEL, PANEL)
        terms = [
            [load(common, way * _PARTS * PANEL + n + lane) for n in starts] for way in range(ways)
        ]
        matrix.results.put(0, lane, [code.holding(sum(own[1:], own[0])) for own in terms])


def write_look_up(code: Code, node: lowered.PackedRows) -> None:
    assert isinstance(code, GpuCode)
    (table, positions), packing = node.operands, node.packing
    run = packing.group * packing.per_word
    with code.parallel(code.size(positions.size) * (packing.depth // run)) as task:
        row, number = code.split(task, packing.depth // run)
        column = code.let(code.read(positions.base, row))
        with code.if_inside(column, code.size(table.shape[-2]) * PANEL):
            line = lines.of_panels(code, table.base, packing, 0, column)
            for n, value in enumerate(lines.read(code, line, number * run, run, packing.depth)):
                code.write(node, task * run + n, value)
