"""The busiest of a KV cache's kernels, in vectors."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import tirx

from ...ir.program import PAGE, Cache
from .. import scalar
from ..cache import CacheWriter, rotation
from ..cache.attention import KINDS, Given, Sequence
from ..cache.copies import declare_split
from ..cache.declared import Array, Declared
from ..code import (
    Code,
    Expr,
    Index,
    ceiling,
    constant,
    greatest,
    index,
    least,
    quotient,
    splat,
    spread,
)
from ..elements import sweep
from . import attention
from .attention import Row, Weights
from .panels import LINE_BYTES

_LOWEST = -1e38  # the peak of a query that sees nothing, which leaves its weights at zero
_FEWEST_QUERIES = 4  # for which a block is quicker than one query after another
_FEWEST_LANES = 8
_TOGETHER = 4  # queries of a token, at most, for which a key is read once
_PARTS = 4  # of a sequence's keys, so that a few heads still give every thread work
_AHEAD = 2 * PAGE  # keys; the processor cannot foresee the next page


def writers(cache: Cache) -> dict[str, CacheWriter]:
    quick: dict[str, CacheWriter] = {"prefill": _prefill, "decode": _decode, "split": _split}
    return {} if cache.width % _FEWEST_LANES else quick


def _split(code: Code, cache: Cache) -> Any:
    declared, frequencies = Declared(code, cache), cache.rotary.frequencies if cache.rotary else ()
    count, fused, positions, parts, rotates = declare_split(declared, cache)
    counts, half = (cache.query_heads, cache.key_heads, cache.key_heads), cache.width // 2
    lanes = math.gcd(half, _FEWEST_LANES)

    def write(row: Index) -> None:
        cosines, sines = (Array(code, code.scratch(half, "float32")) for _ in range(2))
        position = code.let(
            tirx.Cast("float32", tirx.Select(rotates, positions.number(row), index(0)))
        )
        for pair, frequency in enumerate(frequencies):
            sines.store(pair, position * constant(frequency, "float32"))
        with code.loop(half if frequencies else 0) as pair:
            angle = code.let(sines.load(pair))
            cosines.store(pair, tirx.cos(angle))
            sines.store(pair, tirx.sin(angle))
        for which, (part, number) in enumerate(zip(parts, counts, strict=True)):
            with code.loop(number) as head, code.loop(half // lanes) as step:
                at = step * lanes
                source = (row * sum(counts) + sum(counts[:which]) + head) * cache.width + at
                a, b = (code.let(fused.load(source + offset, lanes)) for offset in (0, half))
                if frequencies and which < 2:
                    a, b = rotation.turned(a, b, cosines.load(at, lanes), sines.load(at, lanes))
                part.store((row * number + head) * cache.width + at, a)
                part.store((row * number + head) * cache.width + at + half, b)

    code.each_row(count, sum(counts) * cache.width, write)
    return declared.function()


def _rows(sequence: Sequence, head: Index, which: int, first: Index) -> Callable[[Index], Row]:
    return lambda key: sequence.row(first + key, which, head).load


def _page_of(code: Code, key: Index) -> Index:
    """The first key of its page."""
    return 0 if isinstance(key, int) else code.let(key - (key & (PAGE - 1)))


class _Paged(Given):
    def attend_few(
        self,
        sequence: Sequence,
        places: list[Index],
        keys: tuple[Index, Index],
        start: Index,
        to: Callable[[Index], Index],
    ) -> None:
        """For queries that share a head of keys, over a count of `keys` from a page's start.

        Any before `start` are hidden.
        """
        code, width, (first, count) = self.code, self.cache.width, keys
        head = code.let(quotient(code.split(places[0], self.cache.query_heads)[1], self.group))

        def rows(which: int, key: Index) -> Row:
            own = sequence.row(code.let(first + key), which, head)
            later = sequence.row(code.let(first + least(key + _AHEAD, count - 1)), which, head)
            line = LINE_BYTES // np.dtype(own.dtype).itemsize

            def read(at: Index, lanes: int = 1) -> Expr:
                if next(reads) * lanes % line == 0:
                    code.prefetch(later.buffer, later.first + at)
                return own.load(at, lanes)

            reads = itertools.count()
            return read

        queries = [self.queries.at(place * width).load for place in places]
        weights = attention.weigh_few(
            code,
            queries,
            width,
            partial(rows, 0),
            count,
            self.scale,
            _LOWEST,
            start - first if self.cache.window else None,
        )
        self._finish(weights, len(places), partial(rows, 1), to)

    def attend_block(
        self,
        sequence: Sequence,
        head: Index,
        count: Index,
        locate: Callable[[Index], tuple[Index, Index, Index]],
    ) -> None:
        """`locate` gives a query's place, and the keys that it sees from and to. Both rise."""
        code, width = self.code, attention.block_width(self.code)
        starts, limits = (Array(code, code.scratch(width, "int32")) for _ in range(2))
        first = locate(0)[1]
        with code.loop(width) as lane:
            _, start, limit = locate(least(lane, count - 1))
            limits.store(lane, tirx.Cast("int32", limit - first))
            if self.cache.window:
                starts.store(lane, tirx.Cast("int32", start - first))

        def hide(score: Expr, key: Index, lane: int) -> Expr:
            keys = spread(tirx.Cast("int32", key), code.lanes)
            is_seen = keys < limits.load(lane, code.lanes)
            if self.cache.window:
                is_seen = tirx.And(is_seen, keys >= starts.load(lane, code.lanes))
            return tirx.Select(
                is_seen, score * spread(self.scale, code.lanes), splat(-math.inf, code.lanes)
            )

        def query(row: Index) -> Row:
            return self.queries.at(locate(row)[0] * self.cache.width).load

        keys = code.let(greatest(locate(count - 1)[2] - first, 0))
        widened = self._widened(sequence, head, first)

        def rows(key: Index) -> Row:
            # Beside a reply, a prompt's chunk is too short to find its keys in the cache.
            for which in (0, 1):
                later = sequence.row(code.let(first + least(key + _AHEAD, keys - 1)), which, head)
                for at in range(0, self.cache.width, LINE_BYTES // np.dtype(later.dtype).itemsize):
                    code.prefetch(later.buffer, later.first + at)
            return widened(key)

        weights = attention.weigh(code, query, count, self.cache.width, rows, keys, hide, _LOWEST)
        self._finish(weights, count, _rows(sequence, head, 1, first), lambda row: locate(row)[0])

    def _widened(self, sequence: Sequence, head: Index, first: Index) -> Callable[[Index], Row]:
        """Keys whose elements are then read one at a time."""
        code, width = self.code, self.cache.width

        def row(key: Index) -> Row:
            stored, wide = (
                sequence.row(first + key, 0, head),
                Array(code, code.scratch(width, "float32")),
            )
            sweep(code, width, code.lanes, lambda at, lanes: wide.store(at, stored.load(at, lanes)))
            return wide.load

        return _rows(sequence, head, 0, first) if self.cache.dtype == "float32" else row

    def _finish(
        self,
        weights: Weights,
        count: Index,
        values: Callable[[Index], Row],
        place: Callable[[Index], Index],
    ) -> None:
        code, width = self.code, self.cache.width
        with code.loop(count) as row:
            self.store_log_sum(place(row), weights.peak(row), weights.total(row))
        lanes = math.gcd(width, code.lanes)
        most = min(8, (code.machine.vectors.registers - 1) // (weights.width + 1))
        tiles = [(weights.width, n) for n in range(most, 0, -1) if weights.run > 1]
        tiles += [(tile.rows, tile.vectors) for tile in code.machine.vectors.tiles]
        height, vectors = next(tile for tile in tiles if width // lanes % tile[1] == 0)
        with code.loop(width // (vectors * lanes)) as part:
            column = code.let(part * (vectors * lanes))

            def columns(key: Index) -> list[Expr]:
                row = values(key)
                return [row(column + vector * lanes, lanes) for vector in range(vectors)]

            with attention.mixed(weights, count, (height, vectors, lanes), columns) as (
                first,
                rows,
                sums,
            ):
                with code.loop(rows) as row:
                    to = self.out.at(place(first + row) * width + column)
                    share = spread(weights.share(first + row), lanes)
                    for at in range(0, vectors * lanes, lanes):
                        to.store(
                            at, Array(code, sums).load(row * vectors * lanes + at, lanes) * share
                        )


def _decode(code: Code, cache: Cache) -> Any:
    paged = _Paged(KINDS["decode"], code, cache)
    together = max(n for n in range(1, _TOGETHER + 1) if paged.group % n == 0)
    places, whole = paged.sequences * cache.query_heads, (paged.out, paged.log_sums)
    parts = [Array(code, code.scratch(places * _PARTS * n, "float32")) for n in (cache.width, 1)]
    paged.out, paged.log_sums = parts
    with code.evenly(quotient(places, together) * _PARTS) as task:
        # Queries that share their keys but are too many to go together are neighbours.
        rest, member = code.split(task, paged.group // together)
        key_head, part = code.split(rest, _PARTS)
        place = code.let(key_head * paged.group + member * together)
        sequence = Sequence(paged, code.split(place, cache.query_heads)[0])
        first = _page_of(code, start := sequence.start(0))
        each = code.let(ceiling(sequence.keys - first, _PARTS * PAGE) * PAGE)
        count = code.let(greatest(least(sequence.keys - first - part * each, each), 0))
        paged.attend_few(
            sequence,
            [place + n for n in range(together)],
            (code.let(first + part * each), count),
            start,
            lambda row: (place + row) * _PARTS + part,
        )
    code.each_row(places, cache.width, partial(_join, code, cache.width, parts, whole))
    return paged.declared.function()


def _join(
    code: Code, width: int, parts: list[Array], whole: tuple[Array, Array], place: Index
) -> None:
    """Each has values, and the logarithms of their sums to the base 2."""
    logs = code.let(parts[1].load(place * _PARTS, _PARTS))
    peak = attention.across_lanes(code, logs, tirx.Max)
    weights = code.let(scalar.apply(code, "exp", "float32", [(logs - peak) * math.log(2)]))
    total = attention.across_lanes(code, weights, tirx.Add)
    log_sum = scalar.apply(code, "log", "float32", [tirx.Shuffle([total], [0])]) / math.log(2)
    whole[1].store(place, tirx.Shuffle([peak], [0]) + log_sum)
    shares = [code.let(tirx.Shuffle([weights / total], [part])) for part in range(_PARTS)]

    def write(at: Index, lanes: int) -> None:
        terms = (
            parts[0].load((place * _PARTS + part) * width + at, lanes) * spread(share, lanes)
            for part, share in enumerate(shares)
        )
        whole[0].store(place * width + at, reduce(tirx.Add, terms))

    sweep(code, width, code.lanes, write)


def _prefill(code: Code, cache: Cache) -> Any:
    """A block has the queries of one key head: those of a token together, and then the next's."""
    paged, width = _Paged(KINDS["prefill"], code, cache), attention.block_width(code)
    with code.loop(paged.sequences) as number:
        sequence = Sequence(paged, number)
        queries = code.let(sequence.tokens * paged.group)

        def locate(head: Index, query: Index) -> tuple[Index, Index, Index]:
            token, place = sequence.locate(head, query)
            return place, sequence.start(token), sequence.limit(token)

        with code.when(queries < _FEWEST_QUERIES), code.evenly(cache.key_heads * queries) as task:
            place, start, limit = locate(*code.split(task, queries))
            first = _page_of(code, start)
            keys = first, code.let(greatest(limit - first, 0))
            paged.attend_few(sequence, [place], keys, start, lambda _: place)
        blocks = code.let(ceiling(queries, width))
        with code.when(queries >= _FEWEST_QUERIES), code.evenly(cache.key_heads * blocks) as task:
            head, block = code.split(task, blocks)
            count = code.let(least(queries - block * width, width))
            paged.attend_block(sequence, head, count, lambda row: locate(head, block * width + row))
    return paged.declared.function()
