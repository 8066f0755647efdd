"""Attention over a KV cache, by whole blocks of threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from ...ir.program import PAGE, Cache
from ..cache import CacheWriter
from ..cache.attention import KINDS, Given, Kind, Sequence
from ..cache.declared import Array
from ..code import Code, Expr, Index, ceiling, convert, greatest, least, load, quotient, splat
from ..softmax import Softmax, share
from . import lines
from .attending import Inputs, attender
from .code import GpuCode
from .fetching import Operand
from .lines import Line

_THREADS = 256  # for one query, each of which scores a key at a time
_MOST_SHARES = 32


def writers(cache: Cache) -> dict[str, CacheWriter]:
    kinds = KINDS if cache.width <= _THREADS else {}
    return {name: partial(_one_query, kind) for name, kind in kinds.items()} | {"prefill": _prefill}


def _line(code: GpuCode, cache: Cache, row: Array) -> Line:
    return lines.of_elements(code, row.dtype, row.stored, cache.width)


def _one_query(kind: Kind, code: Code, cache: Cache) -> Any:
    """If a few queries have many keys, several blocks share each. Another launch joins them."""
    assert isinstance(code, GpuCode)
    given, width = Given(kind, code, cache), cache.width
    places, shares = given.tokens * cache.query_heads, 1
    if kind == KINDS["decode"]:
        rounds = quotient(given.entries * PAGE, greatest(given.tokens, 1) * _THREADS)
        room = quotient(2 * code.machine.device.multiprocessors, greatest(places, 1))
        shares = code.let(least(least(rounds, room), _MOST_SHARES))
        with code.when(shares > 1):
            partials = Array(code, code.workspace(places * shares * (width + 2), "float32"))

            def keep(task: Index, column: Index, mixed: Expr, peak: Expr, total: Expr) -> None:
                own = partials.at(task * (width + 2))
                own.store(column, mixed)
                with code.when(column < 1):
                    own.store(width, peak)
                    own.store(width + 1, total)

            _attend(given, shares, keep)
            _join(given, shares, partials)
    with code.when(shares < 2):
        _attend(given, 1, partial(_give, given))
    return given.declared.function()


def _give(given: Given, place: Index, column: Index, mixed: Expr, peak: Expr, total: Expr) -> None:
    given.out.store(place * given.cache.width + column, mixed * share(total))
    with given.code.when(column < 1):
        given.store_log_sum(place, peak, total)


def _join(given: Given, shares: Index, partials: Array) -> None:
    code, width = given.code, given.cache.width
    assert isinstance(code, GpuCode)
    with code.parallel(given.tokens * given.cache.query_heads * width) as task:
        (place, column), softmax = code.split(task, width), Softmax(code)
        mixed, total = code.zeros(1, "float32"), code.zeros(1, "float32")
        with code.loop(shares) as number:
            own = partials.at((place * shares + number) * (width + 2))
            part, peak, weights = (code.let(own.load(at)) for at in (column, width, width + 1))
            fading, weight = softmax.raise_peak(peak), softmax.weigh(peak)
            code.store(mixed, 0, part * weight + load(mixed) * fading)
            code.store(total, 0, weights * weight + load(total) * fading)
        _give(given, place, column, load(mixed), softmax.peak, load(total))


def _attend(given: Given, shares: Index, take: Callable[..., None]) -> None:
    """To mix the values, each thread takes a few columns and a part of the keys."""
    kind, code, cache, width = given.kind, given.code, given.cache, given.cache.width
    assert isinstance(code, GpuCode)
    run = 1 if width % (run := lines.per_vector(cache.dtype)) else run
    across = 1 << (width // run - 1).bit_length()
    parts = _THREADS // across
    with code.launch(given.tokens * cache.query_heads * shares, _THREADS) as (task, thread):
        place, own = code.split(task, shares)
        token, head = code.split(place, cache.query_heads)
        sequence, key_head = given.sequence_of(token), code.split(head, given.group)[0]
        token, (part, lane) = code.let(token - sequence.first), code.split(thread, across)
        start, softmax = sequence.start(token), Softmax(code)
        keys = sequence.limit(token) - start
        weights, starts = code.shared(_THREADS, "float32"), code.shared(_THREADS, "int64")
        mixed = code.zeros(run, "float32")
        with code.loop(ceiling(ceiling(greatest(keys, 0), _THREADS) - own, shares)) as turn:
            number = code.let(turn * shares + own)
            key = code.let(start + least(number * _THREADS + thread, keys - 1))
            if cache.rotary and kind.may_turn:
                score = sequence.score(token, head, key)
            else:
                rows = given.queries.at(place * width), sequence.row(key, 0, key_head)
                score = sequence.hide(_dot(code, cache, *rows) * given.scale, token, key)
            score = code.let(
                tirx.Select(number * _THREADS + thread < keys, score, splat(-math.inf, 1))
            )
            fading = softmax.raise_peak(code.across(score, _THREADS, _THREADS, tirx.Max))
            value = sequence.row(key, 1, key_head)
            code.store(weights, thread, softmax.weigh(score))
            code.store(starts, thread, value.first)
            code.barrier()
            for n in range(run):
                code.store(mixed, n, load(mixed, n) * fading)
            with code.short_loop(across, 16) as step:
                slot = code.let(step * parts + part)
                line = _line(code, cache, Array(code, value.buffer, load(starts, slot)))
                for n, x in enumerate(lines.read(code, line, lane * run, run, width)):
                    code.store(
                        mixed, n, load(weights, slot) * convert(x, "float32") + load(mixed, n)
                    )
            code.barrier()
        common = code.shared(_THREADS * run, "float32")
        for n in range(run):
            code.store(common, thread * run + n, load(mixed, n))
        total = code.across(softmax.total, _THREADS, _THREADS, tirx.Add)
        with code.when(thread < width):
            result = code.zeros(1, "float32")
            with code.short_loop(parts, 16) as step:
                code.store(result, 0, load(result) + load(common, step * across * run + thread))
            take(task, thread, load(result), softmax.peak, total)


def _dot(code: GpuCode, cache: Cache, *rows: Array) -> Expr:
    (a, b), total = (_line(code, cache, row) for row in rows), code.zeros(1, "float32")
    with code.short_loop(cache.width // a.run, 32) as step:
        pair = (lines.read(code, line, step * a.run, a.run, cache.width) for line in (a, b))
        for x, y in zip(*pair, strict=True):
            code.store(total, 0, convert(x, "float32") * convert(y, "float32") + load(total))
    return load(total)


def _prefill(code: Code, cache: Cache) -> Any:
    """A block has queries of one key head: those of a token together, and then the next's."""
    assert isinstance(code, GpuCode)
    given, width = Given(KINDS["prefill"], code, cache), cache.width
    block = attender(code, cache.precision, width, width)
    # Each sequence may end in a block that is partly empty. The blocks left over get no keys.
    down = ceiling(given.tokens * given.group, block.rows) + given.sequences
    across = ceiling(width, block.columns)
    with code.launch(down * cache.key_heads * across, block.threads) as (task, thread):
        rest, first_column = code.split(task, across)
        number, head = code.split(rest, cache.key_heads)
        sequence, first = _find(given, number, block.rows)
        queries, first_column = (
            code.let(sequence.tokens * given.group),
            first_column * block.columns,
        )

        def locate(row: Index) -> tuple[Index, Index]:
            return sequence.locate(head, code.let(least(first + row, queries - 1)))

        def adjust(score: Expr, row: Index, key: Index) -> Expr:
            is_seen = start + key < sequence.limit(token := locate(row)[0])
            if cache.window:
                is_seen = tirx.And(is_seen, start + key >= sequence.start(token))
            return tirx.Select(is_seen, score * given.scale, splat(-math.inf, 1))

        def take(row: Index, column: Index, mixed: Expr, peak: Expr, total: Expr) -> None:
            with code.unrolled(int(mixed.shape[0])) as n:
                own = code.let(first_column + column + n)
                with code.when(tirx.And(first + row < queries, own < width)):
                    _give(given, locate(row)[1], own, load(mixed, n), peak, total)

        start = sequence.start(greatest(locate(0)[0], 0)) if cache.window else 0
        keys = greatest(sequence.limit(locate(block.rows - 1)[0]) - start, 0)
        inputs = Inputs(
            code.let(tirx.Select(first < queries, keys, keys * 0)),
            Operand(
                block.rows,
                lambda n: _line(code, cache, given.queries.at(locate(n)[1] * width)),
                True,
            ),
            lambda key: _line(code, cache, sequence.row(start + key, 0, head)),
            True,
            lambda key: _line(code, cache, sequence.row(start + key, 1, head)),
            True,
            first_column,
            adjust,
        )
        block.attend(thread, inputs, take)
    return given.declared.function()


def _find(given: Given, block: Index, rows: int) -> tuple[Sequence, Index]:
    """The sequence that a block belongs to, and the first of its queries."""
    code = given.code
    number, rest = code.variable(0), code.variable(block)
    bounds = [given.token_bounds.number_now(number + n) for n in (0, 1)]
    blocks = ceiling((bounds[1] - bounds[0]) * given.group, rows)
    with code.repeat(tirx.And(number + 1 < given.sequences, rest >= blocks)):
        code.assign(rest, rest - blocks)
        code.assign(number, number + 1)
    return Sequence(given, code.let(number)), code.let(rest * rows)
