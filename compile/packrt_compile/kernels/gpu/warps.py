"""A block multiplies on tensor cores. Each warp sums squares of 16 x 16, across all the columns."""

from collections.abc import Callable, Sequence

from tvm import tirx

from ...targets.hardware import WarpBlock
from ..code import Expr, Index, ceiling, index, load
from . import lines
from .code import GpuCode
from .fetching import Operand, Share, Task
from .lines import WORDS
from .runs import WIDTH, TileResults
from .slabs import PER_VECTOR, ROW, Landing, Ring, Slab
from .sums import LongSums

SIDE = 16
HELD = 8  # of a square's sums, by each lane
_GROUP = 4  # warps that multiply together on Hopper
_WORDS_AT_ONCE = 48  # that a thread fetches for what follows the product, before it stores any


class Lane:
    """In each half of a square, a lane has two pairs of sums from one row."""

    def __init__(self, code: GpuCode, thread: Index) -> None:
        self._code = code
        self.warp, self.number = code.split(thread, 32)
        self.row, self.quarter = code.split(self.number, 4)
        high, self._is_odd = code.split(self.quarter, 2)
        self.column = code.let(self._is_odd * 8 + high * WIDTH)  # of its run

    @staticmethod
    def places(square: Index, half: Index) -> list[Index]:
        return [square * HELD + half * 2 + n for n in (0, 1, 4, 5)]

    def run(self, pairs: Sequence[Expr]) -> Expr:
        """Swaps a pair with its neighbour, so that it has four sums in a row."""
        code, is_odd = self._code, self._is_odd > 0
        run = code.scratch(WIDTH, "float32")
        for n in range(2):
            left, right = code.let(pairs[n]), code.let(pairs[2 + n])
            other = code.shuffled(tirx.Select(is_odd, left, right), 1)
            code.store(run, n, tirx.Select(is_odd, other, left))
            code.store(run, 2 + n, tirx.Select(is_odd, right, other))
        return run


class WarpTile:
    def __init__(self, code: GpuCode, block: WarpBlock, thread: Index, precision: str) -> None:
        self._code, self._block, self._thread, self._dtype = code, block, thread, precision
        self._lane = Lane(code, thread)
        # From one lane, so that the compiler knows it to be the same for all.
        warp = code.let(code.ask("of_first_lane", self._lane.warp) & index(block.threads // 32 - 1))
        self._part, self._warp = code.split(warp, block.warps)
        self._leader = code.let(code.split(self._warp, _GROUP)[0] * _GROUP)
        self._part = self._part if block.parts > 1 else 0
        self._down, self._across = block.rows // block.warps // SIDE, block.columns // SIDE
        self._sums = code.zeros(block.sums, "float32")

    def multiply(
        self, operands: Sequence[Operand], depth: Index, is_long: bool, results: TileResults
    ) -> None:
        """The first operand has the rows, and the others share the columns."""
        code, block, ways = self._code, self._block, len(operands) - 1
        count = self._down * self._across // ways * 2
        own = -(-count // block.parts)
        most = max(_WORDS_AT_ONCE // max(results.fetched_words, 6), 1)
        at_once = max(n for n in range(1, most + 1) if own % n == 0)
        runs = results.runs(at_once, WIDTH)

        def place(number: Index) -> tuple[Index, Index, Index, Index]:
            """A square down and across, its half, and the run's row."""
            square, half = code.split(number * block.parts + self._part, 2)
            down, across = code.split(square, self._across // ways)
            return down, across, half, self._row(down) + half * 8 + self._lane.row

        def fetch(first: Index) -> None:
            with code.unrolled(at_once) as slot:
                _, across, _, row = place(first + slot)
                results.fetch(runs, slot, row, across * SIDE + self._lane.column)

        # Where registers allow it, this hides one wait for memory.
        if is_early := own == at_once and block.sums <= 32:
            fetch(0)
        words = self._add_products(operands, depth, is_long)
        total = self._joined(words) if block.parts > 1 else lambda at: load(self._sums, at)
        with code.unrolled(own // at_once) as turn:
            if not is_early:
                fetch(turn * at_once)
            with code.unrolled(at_once) as slot:
                down, across, half, row = place(turn * at_once + slot)
                with code.when(count % block.parts == 0 or down < self._down):
                    squares = (
                        down * self._across + way * (self._across // ways) + across
                        for way in range(ways)
                    )
                    sums = [self._lane.run([*map(total, Lane.places(n, half))]) for n in squares]
                    results.store_run(runs, slot, row, across * SIDE + self._lane.column, sums)

    def _row(self, down: Index) -> Index:
        return (down * self._block.warps + self._warp) * SIDE

    def _add_products(self, operands: Sequence[Operand], depth: Index, is_long: bool) -> Expr:
        code, block = self._code, self._block
        slice_ = max(ROW * PER_VECTOR, SIDE * block.parts)
        while slice_ < (min(block.depth, depth) if isinstance(depth, int) else block.depth):
            slice_ *= 2
        left, right = (
            Slab(code, self._dtype, count, slice_, operand.is_along_memory)
            for count, operand in zip((block.rows, block.columns), operands, strict=False)
        )

        def tasks(operand: Operand, first_row: int) -> list[Task]:
            share = Share(code, operand, self._thread, block.threads, ROW)
            return share.tasks(slice_, PER_VECTOR, first_row)

        rows = tasks(operands[0], 0)
        columns = [task for n, x in enumerate(operands[1:]) for task in tasks(x, n * x.count)]
        steps = code.let(ceiling(depth, slice_))
        # Through registers, only one slice can be on its way.
        is_direct = all(task.is_ready(self._dtype) for task in rows + columns)
        joined = block.threads * block.sums // WORDS * (block.parts > 1)
        stages = block.stages if is_direct else 2
        ring = Ring(code, left.vectors + right.vectors, steps, stages, least=joined)
        long = LongSums(code, self._sums, steps, slice_ // block.parts) if is_long else None
        has_groups = not long and block.warps % _GROUP == 0
        lag = code.let(code.ask("groups_of", _GROUP)) if has_groups else 0

        def fetch(step: Index) -> Landing:
            landings = [
                slab.fetch(ring.words, own, step * slice_, depth)
                for slab, own in ((left, rows), (right, columns))
            ]

            def land(slot: Index) -> None:
                landings[0](slot)
                landings[1](slot + left.vectors)

            return land

        def use(step: Index, slot: Index) -> None:
            if has_groups:
                with code.when(lag > 0):
                    self._by_groups(ring.words, slot, left, right)
            with code.when(lag < 1):
                self._by_warps(long.recent if long else self._sums, ring.words, slot, left, right)
            if long:
                long.after(step + 1)

        ring.run(fetch, use, lag)
        if has_groups:
            code.act("await_products")
            with code.unrolled(block.sums) as at:
                code.act("settle", load(self._sums, at))
        return ring.words

    def _by_warps(self, sums: Expr, words: Expr, slot: Index, left: Slab, right: Slab) -> None:
        code, parts, lane = self._code, self._block.parts, self._lane.number
        with code.unrolled(left.depth // SIDE // parts) as step:
            at = code.let((step * parts + self._part) * SIDE)
            lefts = [left.square(words, slot, self._row(n), at, lane) for n in range(self._down)]
            with code.unrolled(self._across) as across:
                other = right.square(words, slot + left.vectors, across * SIDE, at, lane)
                for down, own in enumerate(lefts):
                    first = load(sums, (down * self._across + across) * HELD)
                    code.act(f"multiply.{self._dtype}", first, load(own), load(other))

    def _by_groups(self, words: Expr, slot: Index, left: Slab, right: Slab) -> None:
        code, block = self._code, self._block
        code.act("open_products")
        with code.unrolled(left.depth // SIDE // block.parts) as step:
            vector = code.let((step * block.parts + self._part) * (SIDE // PER_VECTOR))
            with code.unrolled(self._down) as down:
                own = left.place((down * block.warps + self._leader) * SIDE, vector)
                code.act(
                    f"multiply_group.{self._dtype}.{block.columns}",
                    load(self._sums, down * self._across * HELD),
                    load(words),
                    code.let(slot + own),
                    left.layout,
                    code.let(slot + left.vectors + right.place(0, vector)),
                    right.layout,
                )
        code.act("close_products")

    def _joined(self, words: Expr) -> Callable[[Index], Expr]:
        """Gives a lane's sum over all the parts of the depth, by its place."""
        code, block = self._code, self._block
        each = block.threads // block.parts
        own = code.split(self._thread, each)[1]
        code.barrier()
        with code.unrolled(block.sums) as at:
            place = (self._part * block.sums + at) * each + own
            code.store(words, place, lines.to_word([load(self._sums, at)]))
        code.barrier()

        def total(at: Index) -> Expr:
            places = ((part * block.sums + at) * each + own for part in range(block.parts))
            first, *rest = (lines.from_word(load(words, x), "float32")[0] for x in places)
            return sum(rest, first)

        return total
