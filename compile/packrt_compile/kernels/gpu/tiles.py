"""A block of threads multiplies two matrices in plain arithmetic, through shared memory.

A slice is stored as vectors of 16 bytes along the depth: the first vector of every row, then the
second. Both operands lie so.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from ...targets.hardware import Block
from ..code import Expr, Index, ceiling, index, load
from . import lines
from .code import GpuCode
from .fetching import Operand, Share, Task
from .lines import WORDS
from .sums import LongSums

_SKEW = 2  # vectors between two layers of a slice, so that neighbours use different banks
_NEIGHBOURS = 4  # threads that fetch from one line, if it lies along memory
_STAGED_WORDS = 4096


class Tile:
    def __init__(
        self, code: GpuCode, block: Block, thread: Index, dtype: str, precision: str | None
    ) -> None:
        """The sums are of `dtype`. Operands are rounded to any `precision`."""
        self.code, self.block, self.thread, self.dtype = code, block, thread, dtype
        self._rounded = precision or dtype
        self.pitch = block.columns + WORDS  # of the sums, when they are in shared memory
        self._layer = block.rows + block.columns + _SKEW
        self._down = block.rows // block.own_rows
        self._across = block.columns // block.own_columns
        self._words: Expr = None
        rest, self._column = code.split(thread, self._across)
        self._part, self._row = code.split(rest, self._down)

    def zeros(self) -> Expr:
        return self.code.zeros(self.block.sums, self.dtype)

    def _rows_at_once(self) -> int:
        """Of a thread's own, whose sums fit in shared memory together."""
        fitting = _STAGED_WORDS // (self.block.parts * self._down * self.block.columns)
        return min(max(fitting, 1), self.block.own_rows)

    def add_products(
        self, sums: Expr, operands: Sequence[Operand], depth: Index, is_long: bool = False
    ) -> None:
        """The first operand has the rows, and the others share the columns.

        The next slice is on its way while the last is multiplied. A long sum must start at zero.
        """
        code, block, tasks, first = self.code, self.block, list[Task](), 0
        shares = [Share(code, x, self.thread, block.threads, _NEIGHBOURS) for x in operands]
        wanted = min(block.depth, 1 << (depth - 1).bit_length()) if isinstance(depth, int) else None
        slice_ = max(wanted or block.depth, block.parts * WORDS, *(share.run for share in shares))
        for operand, share in zip(operands, shares, strict=True):
            tasks += share.tasks(slice_, WORDS, first)
            first += operand.count
        if self._words is None:
            staged = block.parts * self._rows_at_once() * self._down * self.pitch
            self._words = code.shared(max(max(slice_, block.depth) * self._layer, staged), "uint32")
        steps = code.let(ceiling(depth, slice_))
        long = LongSums(code, sums, steps, slice_ // block.parts) if is_long else None
        with code.loop(steps + 1) as step:
            raws = [task.fetch(step * slice_, depth) for task in tasks]
            with code.when(step > 0):
                self._multiply(long.recent if long else sums, slice_ // WORDS // block.parts)
            if long:
                long.after(step)
            code.barrier()
            for task, raw in zip(tasks, raws, strict=True):
                with code.when(tirx.And(step < steps, task.is_wanted)):
                    self._deposit(task, raw)
            code.barrier()

    def _deposit(self, task: Task, raw: Expr) -> None:
        words = task.words(raw, self._rounded, self.dtype)
        layer = self.code.split(task.first, WORDS)[0]
        for number in range(task.span // WORDS):
            self.code.move(self._vector(layer + number, task.row), load(words, number * WORDS))

    def _vector(self, layer: Index, row: Index) -> Expr:
        return load(self._words, (layer * self._layer + row) * WORDS)

    def _multiply(self, sums: Expr, layers: int) -> None:
        code, block = self.code, self.block
        with code.unrolled(layers) as number:
            layer = code.let(self._part * layers + number)
            rights = code.scratch(block.own_columns * WORDS, "uint32")
            with code.unrolled(block.own_columns) as c:
                column = block.rows + c * self._across + self._column
                code.move(load(rights, c * WORDS), self._vector(layer, column))
            with code.unrolled(block.own_rows) as r:
                lefts = code.scratch(WORDS, "uint32")
                code.move(load(lefts), self._vector(layer, r * self._down + self._row))
                with code.unrolled(block.own_columns) as c, code.unrolled(WORDS) as word:
                    a, b = load(lefts, word), load(rights, c * WORDS + word)
                    at = r * block.own_columns + c
                    code.store(sums, at, self._number(a) * self._number(b) + load(sums, at))

    def _number(self, word: Expr) -> Expr:
        return lines.from_word(word, self.dtype)[0]

    def scale_rows(self, sums: Expr, factor: Callable[[Index], Expr]) -> None:
        code, count = self.code, self.block.own_columns
        with code.unrolled(self.block.own_rows) as r:
            own = code.let(factor(r * self._down + self._row))
            with code.unrolled(count) as c:
                code.store(sums, r * count + c, load(sums, r * count + c) * own)

    def spill(self, sums: Expr, put: Callable[[Index, Expr], None], first: int, count: int) -> None:
        """Gives `put` the sums of some of a thread's own rows, each with a place for it."""
        code, columns = self.code, self.block.own_columns
        with code.unrolled(count) as r, code.unrolled(columns) as c:
            row = (self._part * count + r) * self._down + self._row
            at = code.let(row * self.pitch + c * self._across + self._column)
            put(at, load(sums, (first + r) * columns + c))

    def finish(
        self, sums: Expr, ways: int, take: Callable[[Index, Index, list[Expr]], None]
    ) -> None:
        """Gives `take` each row and column, and its sum from each of `ways` shares of columns.

        The sums pass through shared memory. That joins the parts of the depth, has neighbours
        write next to each other, and needs what follows the product only once in the code.
        """
        code, block, count = self.code, self.block, self._rows_at_once()
        rows, columns = count * self._down, block.columns // ways

        def put(at: Index, value: Expr) -> None:
            code.store(self._words, at, lines.to_word([value]))

        def total(at: Index) -> Expr:
            places = (at + part * rows * self.pitch for part in range(block.parts))
            first, *rest = (self._number(load(self._words, place)) for place in places)
            return sum(rest, first)

        with code.loop(block.own_rows // count) as round_:
            for number in range(block.own_rows // count):
                with code.when(tirx.EQ(round_, index(number))):
                    self.spill(sums, put, number * count, count)
            code.barrier()
            with code.loop(ceiling(rows * columns, block.threads)) as turn:
                row, column = code.split(code.let(turn * block.threads + self.thread), columns)
                with code.when(row < rows):
                    at = code.let(row * self.pitch + column)
                    totals = [code.holding(total(at + way * columns)) for way in range(ways)]
                    take(code.let(round_ * rows + row), column, totals)
            code.barrier()
