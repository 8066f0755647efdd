"""Attention, over tensors or over a cache's pages. A block of queries keeps its scores in cache.

Each lane of a vector has a query of its own. So keys are read where they lie, and the softmax never
has to combine lanes. A few queries have their keys in the lanes instead.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Protocol

from tvm import tirx

from ...ir import dims, lowered
from ...ir.packing import PANEL, Packing
from ...ir.stages import Stage
from ...ir.view import View
from ...targets.hardware import Dot
from .. import scalar
from ..code import (
    Code,
    Expr,
    Index,
    ceiling,
    greatest,
    index,
    lanes_of,
    least,
    load,
    ramp,
    splat,
    spread,
)
from ..softmax import share
from ..sums import Ranges, in_blocks
from . import pairs
from .panels import Panels
from .results import TileResults
from .tiles import Size, choose_tile, of_height, sum_tile

_BLOCK = 512  # weights that are summed in a register at a time
_MOST_SHARING = 8  # blocks of queries that share one rounded copy of the keys and values


class Row(Protocol):
    """The elements of one query, key or value."""

    def __call__(self, at: Index, lanes: int = 1) -> Expr: ...


@dataclass
class Weights:
    """For each `run` of keys, `width` queries' exponentials of their scores less their peaks."""

    code: Code
    buffer: Expr
    keys: Index
    width: int
    peaks: Expr
    totals: Expr
    run: int = 1
    dot: Dot | None = None  # with one, each element is a pair of keys' weights

    def in_pairs(self, dot: Dot) -> "Weights":
        code, count = self.code, self.code.let(ceiling(self.keys, 2))
        words = code.scratch(count * self.width, "int32")
        rows = pairs.vectors_in(code, self.buffer, 0, self.width)
        pairs.across_rows(code, rows, self.keys, words, 0)
        return replace(self, buffer=words, keys=count, dot=dot)

    def of_key(self, key: Index, queries: list[Index]) -> list[Expr]:
        within = key & (self.run - 1) if self.run > 1 else 0
        at = self.code.let((key - within) * self.width + within)
        return [load(self.buffer, at + query * self.run) for query in queries]

    def peak(self, query: Index) -> Expr:
        return load(self.peaks, query)

    def total(self, query: Index) -> Expr:
        return self.code.let(load(self.totals, query))

    def share(self, query: Index) -> Expr:
        return self.code.let(share(self.total(query)))

    def drop_nan(self) -> None:
        """Gives no weight to a query that has a NaN among its own. Then all of them are NaN."""
        code = self.code
        with code.loop(self.width) as query, code.when(tirx.isnan(self.total(query))):
            code.store(self.totals, query, splat(0, 1))
            with code.loop(self.keys) as key:
                code.store(self.buffer, key * self.width + query, splat(0, 1))


def block_width(code: Code) -> int:
    return code.machine.vectors.narrow_tile.vectors * code.lanes


def weigh(
    code: Code,
    query: Callable[[Index], Row],
    queries: Index,
    depth: Index,
    key: Callable[[Index], Row],
    keys: Index,
    adjust: Callable[[Expr, Index, int], Expr],
    lowest: float,
    dot: Dot | None = None,
) -> Weights:
    """For up to a block of queries. `adjust` changes a key's scores from some query on."""
    width, lanes, height = block_width(code), code.lanes, code.machine.vectors.narrow_tile.rows
    places = range(0, width, lanes)
    panel = code.scratch(depth * width, "int32" if dot else "float32")
    with code.loop(width) as lane:
        own = query(code.let(least(lane, queries - 1)))
        with code.loop(depth) as at:
            code.store(panel, at * width + lane, own(at))
    scores, peaks = code.scratch(keys * width, "float32"), code.scratch(width, "float32")
    for at in places:
        code.store(peaks, ramp(at, lanes), splat(lowest, lanes))
    with code.loop(ceiling(keys, height)) as tile:
        first, sums = code.let(tile * height), code.scratch(height * width, "float32")
        count = code.let(least(keys - first, height))
        for possible in range(1, height // 2 + 1), range(height // 2 + 1, height + 1):
            with of_height(code, count, possible) as offsets:
                rows = [key(code.let(first + offset)) for offset in offsets]

                def operands(
                    step: list[Index], rows: list[Row] = rows
                ) -> tuple[list[Expr], list[Expr]]:
                    columns = [load(panel, step[0] * width + at, lanes) for at in places]
                    return columns, [row(step[0]) for row in rows]

                sum_tile(code, sums, (len(rows), len(places), lanes), [depth], operands, dot)
        with code.loop(count) as row:
            for at in places:
                raw = code.let(load(sums, row * width + at, lanes))
                score = code.let(spread(adjust(raw, code.let(first + row), at), lanes))
                code.store(scores, ramp((first + row) * width + at, lanes), score)
                code.store(peaks, ramp(at, lanes), tirx.Max(score, load(peaks, at, lanes)))
    totals = _exponentiate(code, scores, keys, [load(peaks, at, lanes) for at in places], lanes)
    return Weights(code, scores, keys, width, peaks, totals)


def weigh_few(
    code: Code,
    queries: list[Row],
    depth: int,
    key: Callable[[Index], Row],
    keys: Index,
    scale: Expr,
    lowest: float,
    hidden: Index | None = None,
) -> Weights:
    """Keys lie together in runs of a vector's lanes. Those that fill the last may hold anything.

    The first `hidden` get no weight.
    """
    lanes, count = math.gcd(depth, code.lanes), len(queries)
    runs, places = code.let(ceiling(keys, lanes)), range(0, count * lanes, lanes)
    scores, tops = (code.scratch(n * count * lanes, "float32") for n in (runs, 1))
    wide = [code.scratch(depth, "float32") for _ in queries]
    for at, own, query in zip(places, wide, queries, strict=True):
        code.store(tops, ramp(at, lanes), splat(lowest, lanes))
        with code.loop(depth // lanes) as step:
            code.store(own, ramp(step * lanes, lanes), query(step * lanes, lanes))
    with code.loop(runs) as run:
        rows, sums = key(code.let(run * lanes)), code.scratch(count * lanes * lanes, "float32")
        with code.loop(lanes) as row:
            parts = {at: code.let(rows(row * depth + at, lanes)) for at in range(0, depth, lanes)}
            for at, own in zip(places, wide, strict=True):
                dots = reduce(tirx.Add, (x * load(own, n, lanes) for n, x in parts.items()))
                code.store(sums, ramp((at + row) * lanes, lanes), dots)
        left = spread(tirx.Cast("int32", least(keys - run * lanes, lanes)), lanes)
        is_key = (own_lanes := tirx.Ramp(splat(0, 1, "int32"), splat(1, 1, "int32"), lanes)) < left
        if hidden is not None:
            first = spread(tirx.Cast("int32", hidden - run * lanes), lanes)
            is_key = tirx.And(is_key, own_lanes >= first)
        for at in places:
            each = [code.let(load(sums, (at + row) * lanes, lanes)) for row in range(lanes)]
            dots = _sum_each(code, each) * spread(scale, lanes)
            score = code.let(tirx.Select(is_key, dots, splat(-math.inf, lanes)))
            code.store(scores, ramp(run * count * lanes + at, lanes), score)
            code.store(tops, ramp(at, lanes), tirx.Max(score, load(tops, at, lanes)))
    highest = [across_lanes(code, load(tops, at, lanes), tirx.Max) for at in places]
    sums = _exponentiate(code, scores, runs, highest, lanes)
    peaks, totals = (code.scratch(count, "float32") for _ in range(2))
    for number, at in enumerate(places):
        total = across_lanes(code, load(sums, at, lanes), tirx.Add)
        code.store(peaks, number, tirx.Shuffle([highest[number]], [0]))
        code.store(totals, number, tirx.Shuffle([total], [0]))
    return Weights(code, scores, keys, count, peaks, totals, lanes)


def _sum_each(code: Code, vectors: list[Expr]) -> Expr:
    """As many as they have lanes. Shuffles within four lanes are cheapest, so those go first."""
    lanes = len(vectors)
    within = [at + n for at in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]
    across = [at + n for at in range(0, 2 * lanes, 8) for n in range(4)]
    while len(vectors) > 1:
        order, gap = (within, 1) if 4 * len(vectors) > lanes else (across, 4)
        partner = [lane + gap for lane in order]
        pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        vectors = [code.let(tirx.Shuffle(p, order) + tirx.Shuffle(p, partner)) for p in pairs]
    return vectors[0]


def across_lanes(code: Code, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    lanes = lanes_of(vector)
    for level in range(lanes.bit_length() - 1):
        vector = code.let(vector)
        vector = combine(vector, tirx.Shuffle([vector], [n ^ 1 << level for n in range(lanes)]))
    return code.let(vector)


def _exponentiate(code: Code, scores: Expr, steps: Index, peaks: list[Expr], lanes: int) -> Expr:
    """Each step has a vector for each of `peaks`. Gives a buffer of those vectors' sums."""
    peaks, width = [code.let(peak) for peak in peaks], len(peaks) * lanes

    def sum_block(ranges: Ranges) -> Expr:
        [(first, count)], totals = ranges, code.scratch(width, "float32")
        for at in range(0, width, lanes):
            code.store(totals, ramp(at, lanes), splat(0, lanes))
        with code.loop(count) as step:
            for at, peak in zip(range(0, width, lanes), peaks, strict=True):
                place = code.let((first + step) * width + at)
                below = load(scores, place, lanes) - peak
                # A weight that would be subnormal counts for nothing in a sum that is 1 or more.
                weight = code.let(scalar.apply(code, "quick_exp", "float32", [below]))
                code.store(scores, ramp(place, lanes), weight)
                code.store(totals, ramp(at, lanes), load(totals, at, lanes) + weight)
        return totals

    return in_blocks(code, [steps], _BLOCK, (len(peaks), lanes, "float32"), sum_block)


@contextmanager
def mixed(
    weights: Weights, queries: Index, size: Size, values: Callable[[Index], list[Expr]]
) -> Iterator[tuple[Index, Index, Expr]]:
    """Loops over tiles of weighted sums. Gives each one's first query, count and buffer."""
    code, (height, vectors, lanes) = weights.code, size
    with code.loop(ceiling(queries, height)) as tile:
        first, sums = code.let(tile * height), code.scratch(math.prod(size), "float32")
        count = code.let(least(queries - first, height))
        # A block has weights in all its lanes, so a tile may take queries past the last.
        ends = sorted({0, weights.width % height, height})
        for low, high in pairwise(ends):

            def operands(key: list[Index], rows: int = high) -> tuple[list[Expr], list[Expr]]:
                return values(key[0]), weights.of_key(key[0], [first + n for n in range(rows)])

            with code.when(tirx.And(index(count) > low, index(count) <= high)):
                sum_tile(code, sums, (high, vectors, lanes), [weights.keys], operands, weights.dot)
        yield first, count, sums


def write(code: Code, stage: Stage) -> None:
    node = stage.anchors[0]
    assert isinstance(node, lowered.TiledAttention)
    width, queries = block_width(code), code.size(node.shape[-2])
    dot = pairs.dot_for(node, code.machine)
    sharing = greatest(least(ceiling(queries, 4 * width), _MOST_SHARING), 1) if dot else 1
    per_task = code.let(sharing * width)
    parts = code.let(ceiling(queries, per_task))
    with code.evenly(code.count(node.shape[:-2]) * parts) as task:
        matrix, part = code.split(task, parts)
        start = code.let(part * per_task)
        length = code.let(least(queries - start, per_task))
        with code.when(_has_needed(code, stage, matrix * queries + start, length)):
            head = _Head(code, stage, matrix, dot)
            if not dot:
                head.write_block(start, length)
                return
            with code.loop(ceiling(length, width)) as block:
                first = code.let(start + block * width)
                count = code.let(least(queries - first, width))
                with code.when(_has_needed(code, stage, matrix * queries + first, count)):
                    head.write_block(first, count)


def _has_needed(code: Code, stage: Stage, first: Index, count: Index) -> Expr:
    if (needed := stage.needed) is None:
        return True
    found = code.variable(0)
    with code.loop(count) as row:
        at = code.advance(code.start([needed]), range(needed.rank - 1), first + row)[needed]
        code.assign(found, found + code.read(needed.base, at).astype("int64"))
    return found > 0


class _Head:
    """One matrix of queries, with its keys and values. For a `dot`, those are rounded at once."""

    def __init__(self, code: Code, stage: Stage, matrix: Index, dot: Dot | None) -> None:
        node = stage.anchors[0]
        assert isinstance(node, lowered.TiledAttention)
        self.code, self.stage, self.node, self.matrix, self.dot = code, stage, node, matrix, dot
        (self.q, self.k, self.v, *self.others), batch = node.operands, range(node.batch_rank)
        self.starts = {x: code.advance(code.start([x]), batch, matrix)[x] for x in node.operands}
        self.first_key, self.keys = 0, code.size(self.k.shape[-2])
        if node.has_span:
            span = self.others.pop()
            self.first_key, end = (
                code.let(code.read(span.base, self.starts[span] + n * code.size(span.strides[-1])))
                for n in (0, 1)
            )
            self.keys = code.let(greatest(end - self.first_key, 0))
        self.depth = code.size(self.q.shape[-1]) // 2 if dot else code.size(self.q.shape[-1])
        self.key = self._rows_of(self.k, self.first_key, self.keys)
        column_bytes = 4 * dims.typical(self.k.shape[-2])
        self.height, self.columns = choose_tile(code.machine, node.shape[-1], column_bytes)
        self.panels = ceiling(code.size(node.shape[-1]), self.columns)
        if dot:
            self._panel_words = code.let(ceiling(self.keys, 2) * self.columns)
            self._words = code.scratch(self.panels * self._panel_words, "int32")
            with code.loop(self.panels) as panel:
                start = panel * self._panel_words
                pairs.across_rows(code, self._stored(panel), self.keys, self._words, start)

    def _rows_of(self, x: View, first: Index, count: Index) -> Callable[[Index], Row]:
        code, step = self.code, self.code.size(x.strides[-1])

        def row(number: Index) -> Row:
            start = code.let(self.starts[x] + (first + number) * code.size(x.strides[-2]))
            return lambda at, lanes=1: code.read(x.base, ramp(start + at * step, lanes, step))

        if not self.dot:
            return row
        words = pairs.within_rows(code, row, count, self.depth)
        return lambda number: lambda at, lanes=1: load(words, number * self.depth + at, lanes)

    def _stored(self, panel: Index) -> Callable[[Index], list[Expr]]:
        start, packing = self.starts[self.v] + self.first_key * PANEL, Packing(self.k.shape[-2])
        return Panels.of_tile(self.code, self.v, packing, start, panel, self.columns).row

    def _values(self, panel: Index) -> Callable[[Index], list[Expr]]:
        if not self.dot:
            return self._stored(panel)
        return pairs.vectors_in(self.code, self._words, panel * self._panel_words, self.columns)

    def write_block(self, first: Index, count: Index) -> None:
        code, node, lanes, dot = self.code, self.node, self.code.lanes, self.dot

        def adjust(score: Expr, key: Index, lane: int) -> Expr:
            values, key, all_keys = [score], self.first_key + key, code.size(self.k.shape[-2])
            for x, is_packed in zip(self.others, node.is_packed, strict=True):
                at = self.starts[x] + key * code.size(x.strides[-1])
                if is_packed:
                    panel, column = code.split(code.let(first + lane), PANEL)
                    panel = least(panel, code.size(x.shape[-2]) - 1)
                    at = ramp(self.starts[x] + (panel * all_keys + key) * PANEL + column, lanes)
                values.append(code.let(code.read(x.base, at)))
            return scalar.apply_steps(code, node.steps, values)

        query = self._rows_of(self.q, first, count)
        weights = weigh(code, query, count, self.depth, self.key, self.keys, adjust, -math.inf, dot)
        if node.zeroes_nan:
            weights.drop_nan()
        weights = weights.in_pairs(dot) if dot else weights
        results = TileResults(code, self.stage, self.matrix, self.columns)
        size = self.height, self.columns // lanes, lanes
        with (
            code.loop(self.panels) as panel,
            mixed(weights, count, size, self._values(panel)) as (row, rows, sums),
        ):

            def normalised(own: Index, at: Index, lanes: int) -> list[Expr]:
                return [load(sums, at, lanes) * spread(weights.share(row + own), lanes)]

            results.store_tile(first + row, rows, panel, normalised)
