"""A block takes its queries past the keys, a tile at a time, with an online softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from ...targets.hardware import Block
from ..code import Expr, Index, ceiling, convert, least, load, splat
from ..softmax import Softmax
from . import lines
from .code import GpuCode
from .fetching import Operand, Share
from .lines import Line
from .slabs import PER_VECTOR, ROW, Landing, Ring, Slab
from .tiles import Tile
from .warps import HELD, SIDE, Lane

# It gets a query, a column, a buffer with the weighted sums from there on, the query's greatest
# score, and the sum of its weights, by which those are still to be divided.
Take: TypeAlias = Callable[[Index, Index, Expr, Expr, Expr], None]

_PLAIN = Block(32, 64, 2, 4, 32)  # queries by keys, and then by the columns of the values
_WARPS = 4
_DEEPEST = 256  # whose queries and keys fit in shared memory


@dataclass
class Inputs:
    """Queries and columns are counted from the block's first. There may be too many of either."""

    keys: Index
    queries: Operand
    key: Callable[[Index], Line]
    are_keys_along_memory: bool
    value: Callable[[Index], Line]  # with all of its columns
    are_values_along_memory: bool
    first_column: Index
    adjust: Callable[[Expr, Index, Index], Expr]  # a score, given its query and its key


def attender(code: GpuCode, precision: str | None, depth: Index, width: Index) -> "Plain | OnWarps":
    """For keys of that `depth`, and values of that `width`."""
    fits = isinstance(depth, int) and 0 < depth <= _DEEPEST
    if precision and code.machine.device.warp_blocks and fits:
        return OnWarps(code, precision, depth, width)
    return Plain(code, precision, depth, width)


def _masked(score: Expr, is_there: Expr) -> Expr:
    return tirx.Select(is_there, score, splat(-math.inf, 1))


class Plain:
    """The scores pass through shared memory."""

    rows, columns, threads = _PLAIN.rows, _PLAIN.columns, _PLAIN.threads

    def __init__(self, code: GpuCode, precision: str | None, depth: Index, width: Index) -> None:
        self._code, self._precision, self._depth, self._width = code, precision, depth, width

    def attend(self, thread: Index, inputs: Inputs, take: Take) -> None:
        code, keys, width, group = self._code, inputs.keys, self.columns, self.threads // self.rows
        tile = Tile(code, _PLAIN, thread, "float32", self._precision)
        query, lane = code.split(thread, group)
        scores = code.shared(self.rows * tile.pitch, "float32")
        fadings, peaks, totals = (code.shared(self.rows, "float32") for _ in range(3))
        mixed, softmax = tile.zeros(), Softmax(code)

        def weights(row: Index) -> Line:
            return lines.Vectors(code, "float32", lambda at: load(scores, row * tile.pitch + at))

        with code.loop(ceiling(keys, width)) as number:
            first, sums = code.let(number * width), tile.zeros()

            def key(n: Index) -> Index:
                return code.let(least(first + n, keys - 1))

            def values(column: Index) -> Line:
                at = code.let(least(inputs.first_column + column, self._width - 1))
                return lines.Scalars(
                    code, "float32", lambda n: lines.one(inputs.value(first + n), at)
                )

            columns = Operand(width, lambda n: inputs.key(key(n)), inputs.are_keys_along_memory)
            tile.add_products(sums, [inputs.queries, columns], self._depth)
            tile.spill(sums, lambda at, x: code.store(scores, at, x), 0, _PLAIN.own_rows)
            code.barrier()
            own, peak = code.scratch(width // group, "float32"), code.holding(splat(-math.inf, 1))
            with code.unrolled(width // group) as step:
                n = code.let(step * group + lane)
                score = inputs.adjust(code.let(load(scores, query * tile.pitch + n)), query, key(n))
                code.store(own, step, _masked(score, first + n < keys))
                code.store(peak, 0, tirx.Max(load(peak), load(own, step)))
            fading = softmax.raise_peak(code.across(load(peak), self.threads, group, tirx.Max))
            with code.unrolled(width // group) as step:
                at = query * tile.pitch + step * group + lane
                code.store(scores, at, softmax.weigh(load(own, step)))
            with code.when(lane < 1):
                code.store(fadings, query, fading)
            code.barrier()
            tile.scale_rows(mixed, lambda row: load(fadings, row))
            operands = Operand(self.rows, weights, True), Operand(width, values, False)
            tile.add_products(mixed, operands, code.let(least(keys - first, width)))
        total = code.across(softmax.total, self.threads, group, tirx.Add)
        with code.when(lane < 1):
            code.store(peaks, query, softmax.peak)
            code.store(totals, query, total)

        def finish(row: Index, column: Index, sums: list[Expr]) -> None:
            take(row, column, sums[0], load(peaks, row), code.let(load(totals, row)))

        tile.finish(mixed, 1, finish)


class OnWarps:
    """Each warp has 16 queries, whose scores stay in its registers."""

    rows, threads = _WARPS * SIDE, _WARPS * 32

    def __init__(self, code: GpuCode, precision: str, depth: int, width: Index) -> None:
        self._code, self._dtype, self._depth, self._width = code, precision, depth, width
        row = ROW * PER_VECTOR
        self._keys = 64 if depth <= 2 * row else SIDE
        wanted = min(max(width, 1), 2 * row) if isinstance(width, int) else row
        self.columns = ceiling(wanted, SIDE) * SIDE
        self._deep, self._wide = (ceiling(n, row) * row for n in (depth, self.columns))

    def attend(self, thread: Index, inputs: Inputs, take: Take) -> None:
        code, lane, tile = self._code, Lane(self._code, thread), self._keys
        q = Slab(code, self._dtype, self.rows, self._deep, inputs.queries.is_along_memory)
        k = Slab(code, self._dtype, tile, self._deep, inputs.are_keys_along_memory)
        v = Slab(code, self._dtype, tile, self._wide, inputs.are_values_along_memory)
        ring = Ring(code, k.vectors + v.vectors, ceiling(inputs.keys, tile), 2, q.vectors)
        words, softmaxes = ring.words, [Softmax(code), Softmax(code)]
        mixed = code.zeros(self.columns // SIDE * HELD, "float32")
        queries = [code.let(lane.warp * SIDE + half * 8 + lane.row) for half in range(2)]

        def key(step: Index, n: Index) -> Index:
            return code.let(least(step * tile + n, inputs.keys - 1))

        def fill(slab: Slab, line: Callable[[Index], Line], start: Index, end: Index) -> Landing:
            operand = Operand(slab.count, line, slab.is_swizzled)
            tasks = Share(code, operand, thread, self.threads, ROW).tasks(slab.depth, PER_VECTOR)
            return slab.fetch(words, tasks, start, end)

        def land(step: Index, slot: Index) -> None:
            own = fill(k, lambda n: inputs.key(key(step, n)), 0, self._depth)
            other = fill(v, lambda n: inputs.value(key(step, n)), inputs.first_column, self._width)
            own(slot)
            other(slot + k.vectors)

        def use(step: Index, slot: Index) -> None:
            scores = code.zeros(tile // SIDE * HELD, "float32")
            with code.unrolled(ceiling(self._depth, SIDE)) as at:
                left = q.square(words, 0, lane.warp * SIDE, at * SIDE, lane.number)
                with code.unrolled(tile // SIDE) as n:
                    right = k.square(words, slot, n * SIDE, at * SIDE, lane.number)
                    self._multiply(load(scores, n * HELD), left, right)
            for half, (query, softmax) in enumerate(zip(queries, softmaxes, strict=True)):
                peak = code.holding(splat(-math.inf, 1))
                with code.unrolled(tile // 4) as number:
                    pair, second = code.split(number, 2)
                    at, n = _place(code, number, half), pair * 8 + lane.quarter * 2 + second
                    score = inputs.adjust(code.let(load(scores, at)), query, key(step, n))
                    code.store(scores, at, _masked(score, step * tile + n < inputs.keys))
                    code.store(peak, 0, tirx.Max(load(peak), load(scores, at)))
                fading = softmax.raise_peak(code.across(load(peak), self.threads, 4, tirx.Max))
                with code.unrolled(tile // 4) as number:
                    at = _place(code, number, half)
                    code.store(scores, at, softmax.weigh(load(scores, at)))
                with code.unrolled(self.columns // 4) as number:
                    at = _place(code, number, half)
                    code.store(mixed, at, load(mixed, at) * fading)
            with code.unrolled(tile // SIDE) as n:
                weights = code.scratch(4, "uint32")
                with code.unrolled(4) as word:
                    pair = (load(scores, n * HELD + word * 2 + second) for second in range(2))
                    code.store(
                        weights, word, lines.to_word([convert(x, self._dtype) for x in pair])
                    )
                with code.unrolled(self.columns // SIDE) as at:
                    right = v.turned(words, slot + k.vectors, n * SIDE, at * SIDE, lane.number)
                    self._multiply(load(mixed, at * HELD), weights, right)

        with code.when(inputs.keys > 0):
            fill(q, inputs.queries.line, 0, self._depth)(0)
        ring.run(lambda step: lambda slot: land(step, slot), use)
        for half, (query, softmax) in enumerate(zip(queries, softmaxes, strict=True)):
            total = code.across(softmax.total, self.threads, 4, tirx.Add)
            with code.unrolled(self.columns // SIDE) as n:
                run = lane.run([load(mixed, at) for at in Lane.places(n, half)])
                take(query, n * SIDE + lane.column, run, softmax.peak, total)

    def _multiply(self, sums: Expr, left: Expr, right: Expr) -> None:
        self._code.act(f"multiply.{self._dtype}", sums, load(left), load(right))


def _place(code: GpuCode, number: Index, half: int) -> Index:
    """Among a lane's sums, that of its `number`th in one row."""
    pair, second = code.split(number, 2)
    return code.let(pair * 4 + half * 2 + second)
