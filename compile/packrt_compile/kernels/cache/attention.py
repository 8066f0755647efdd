"""What each kind of a cache's attention is given, and which keys its queries see."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...ir.program import PAGE, Cache
from .. import scalar
from ..code import Code, Expr, Index, greatest, index, least, load, splat
from ..softmax import Softmax, share
from . import rotation
from .declared import Array, Declared, Pages, extent

_NO_KEYS = -5e4  # TVM's log-sum for a query that sees nothing


@dataclass(frozen=True)
class Kind:
    is_paged: bool = True  # or else the keys and values come as tensors
    is_decode: bool = False  # with one token for each sequence
    has_gaps: bool = False  # which a sliding window leaves after its first tokens
    is_tree: bool = False

    @property
    def may_turn(self) -> bool:
        """With a sliding window, keys are stored before their rotation."""
        return self.has_gaps or not self.is_paged


KINDS = {
    "prefill": Kind(),
    "decode": Kind(is_decode=True),
    "prefill_sliding": Kind(has_gaps=True),
    "decode_sliding": Kind(is_decode=True, has_gaps=True),
    "prefill_tree": Kind(is_tree=True),
    "ragged": Kind(is_paged=False),
    "ragged_tree": Kind(is_paged=False, is_tree=True),
}


class Given:
    """A kernel's parameters. A *place* is a query's number among those of all tokens and heads."""

    def __init__(self, kind: Kind, code: Code, cache: Cache) -> None:
        self.kind, self.code, self.cache, self.declared = kind, code, cache, Declared(code, cache)
        self.group, declared = cache.query_heads // cache.key_heads, self.declared
        self.tokens, bounds, numbers = extent("tokens"), extent("bounds"), declared.numbers
        self.sequences = self.tokens if kind.is_decode else bounds - 1
        self.queries = declared.tensor([self.tokens, cache.query_heads, cache.width])
        if not kind.is_decode:
            self.token_bounds = numbers(bounds)
        if kind.is_paged:
            self.pages, self.key_bounds = Pages(declared, cache), numbers(extent("bounds"))
            self.entries = extent("entries")
            self.table, self.lengths = (
                numbers(self.entries),
                numbers(*[3] * kind.has_gaps, extent("rows")),
            )
            self.first_positions, self.positions = numbers(extent("rows")), numbers(self.tokens)
        else:
            shape = [extent("keys"), cache.key_heads, cache.width]
            self.parts = declared.tensor(shape), declared.tensor(shape)
            self.key_bounds, self.positions = numbers(bounds), numbers(self.tokens)
            if kind.is_tree:
                self._declare_tree()
            else:
                self.first_positions = numbers(extent("rows"))
        self.out = declared.tensor([self.tokens, cache.query_heads, cache.width])
        self.log_sums = declared.tensor([self.tokens, cache.query_heads], "float32")
        self.is_causal = not (kind.is_decode or kind.is_tree) and declared.scalar("int32") > 0
        self.rotates = declared.scalar("int32") > 0
        *_, self.scale = (declared.scalar("float32") for _ in range(3))
        self._last_scale = self.scale
        if cache.window:
            self.scale = tirx.Max(self.scale, splat(0, 1) - self.scale)
        if kind.is_paged and kind.is_tree:
            self._declare_tree()

    @property
    def has_window(self) -> Expr:
        return self._last_scale < splat(0, 1)

    def _declare_tree(self) -> None:
        """A node's first number is its place in a walk, and its second is past its descendants."""
        self.tree_bounds = self.declared.numbers(extent("bounds"))
        self.spans = self.declared.numbers(extent("nodes"), 2)

    def sequence_of(self, token: Index) -> "Sequence":
        if self.kind.is_decode:
            return Sequence(self, token)
        found = self.code.variable(0)
        with self.code.repeat(self.token_bounds.number_now(found + 1) <= token):
            self.code.assign(found, found + 1)
        return Sequence(self, self.code.let(found))

    def store_log_sum(self, place: Index, peak: Expr, total: Expr) -> None:
        log_sum = (peak + scalar.apply(self.code, "log", "float32", [total])) * (1 / math.log(2))
        self.log_sums.store(
            place, tirx.Select(tirx.EQ(total, splat(0, 1)), splat(_NO_KEYS, 1), log_sum)
        )


class Sequence:
    """Its tokens and its keys are counted from its own first."""

    def __init__(self, given: Given, number: Index) -> None:
        self._given, self._number, kind, code = given, number, given.kind, given.code
        self.first, self.tokens = number, 1
        if not kind.is_decode:
            self.first = given.token_bounds.number(number)
            self.tokens = code.let(given.token_bounds.number(number + 1) - self.first)
        self._entry = given.key_bounds.number(number)
        keys = given.key_bounds.number(number + 1) - self._entry
        if kind.is_paged:
            keys = (keys - 1) * PAGE + given.lengths.number(number)
        if kind.has_gaps:
            end, self._gap = (given.lengths.number(n * given.sequences + number) for n in (1, 2))
            self._skipped = code.let(end - self._gap)
            keys -= self._skipped
        self.keys = code.let(greatest(keys, 0))

    def row(self, key: Index, which: int, head: Index) -> Array:
        """A key, or with a `which` of 1 its value."""
        given, cache = self._given, self._given.cache
        if not given.kind.is_paged:
            return given.parts[which].at(
                ((self._entry + key) * cache.key_heads + head) * cache.width
            )
        if given.kind.has_gaps:
            key = given.code.let(tirx.Select(key < self._gap, key, key + self._skipped))
        page = given.table.number(self._entry + (key >> (PAGE.bit_length() - 1)))
        return given.pages.at(page, key & (PAGE - 1), which, head)

    def locate(self, key_head: Index, query: Index) -> tuple[Index, Index]:
        """The token and the place of one of the queries that share a head of keys."""
        given = self._given
        token, member = given.code.split(query, given.group)
        place = (self.first + token) * given.cache.query_heads + key_head * given.group + member
        return token, given.code.let(place)

    def limit(self, token: Index) -> Index:
        """How many keys the token may see."""
        is_causal, keys = self._given.is_causal, self.keys
        if is_causal is False:
            return keys
        return self._given.code.let(tirx.Select(is_causal, keys - self.tokens + token + 1, keys))

    def start(self, token: Index) -> Index:
        """The first key that the token may see."""
        given, window = self._given, self._given.cache.window
        if not window:
            return 0
        is_bare = given.kind.is_tree and not given.kind.is_paged
        first = (
            given.positions.number(self.first)
            if is_bare
            else given.first_positions.number(self._number)
        )
        start = given.positions.number(self.first + token) - first - (window - 1)
        start = greatest(least(start, self.limit(token)), 0)
        return given.code.let(tirx.Select(given.has_window, start, index(0)))

    def hide(self, score: Expr, token: Index, key: Index) -> Expr:
        """In a tree, a token sees only its ancestors among the last keys."""
        given = self._given
        if not given.kind.is_tree:
            return score
        first, end = (given.tree_bounds.number(self._number + n) for n in (0, 1))
        node, other = end - self.tokens + token, given.code.let(end - self.keys + key)
        own = given.spans.number(2 * node)
        start, past = (given.spans.number(2 * greatest(other, first) + n) for n in (0, 1))
        is_seen = tirx.Or(other < first, tirx.And(own >= start, own < past))
        return tirx.Select(is_seen, score, splat(-math.inf, 1))

    def score(self, token: Index, head: Index, key: Index) -> Expr:
        """One element at a time, with any rotation. `head` is the query's."""
        given, code, cache = self._given, self._given.code, self._given.cache
        query = given.queries.at(((self.first + token) * cache.query_heads + head) * cache.width)
        row, total = self.row(key, 0, code.split(head, given.group)[0]), code.scratch(1, "float32")
        code.store(total, 0, splat(0, 1))
        if not (cache.rotary and given.kind.may_turn):
            with code.loop(cache.width) as at:
                code.store(total, 0, query.load(at) * row.load(at) + load(total))
            return self.hide(load(total) * given.scale, token, key)
        position = (
            given.positions.number(self.first + key)
            if given.kind.is_tree
            else given.first_positions.number(self._number) + key
        )
        both = given.positions.number(self.first + token), position
        positions, half = (
            [code.let(tirx.Select(given.rotates, n, index(0))) for n in both],
            cache.width // 2,
        )
        with code.loop(half) as pair:
            (a, b), (c, d) = (
                rotation.turned(
                    x.load(pair), x.load(pair + half), *rotation.turn(code, cache, n, pair)
                )
                for x, n in zip((query, row), positions, strict=True)
            )
            code.store(total, 0, a * c + (b * d + load(total)))
        return self.hide(load(total) * given.scale, token, key)


def write_plainly(kind: Kind, code: Code, cache: Cache) -> Any:
    """One task for each query."""
    given, width = Given(kind, code, cache), cache.width
    with code.parallel(given.tokens * cache.query_heads) as place:
        token, head = code.split(place, cache.query_heads)
        sequence, softmax, mixed = (
            given.sequence_of(token),
            Softmax(code),
            code.scratch(width, "float32"),
        )
        with code.loop(width) as at:
            code.store(mixed, at, splat(0, 1))
        start = sequence.start(token - sequence.first)
        with code.loop(sequence.limit(token - sequence.first) - start) as step:
            key = start + step
            score = code.let(sequence.score(token - sequence.first, head, key))
            fading, weight = softmax.raise_peak(score), softmax.weigh(score)
            value = sequence.row(key, 1, code.split(head, given.group)[0])
            with code.loop(width) as at:
                code.store(mixed, at, weight * value.load(at) + load(mixed, at) * fading)
        total = code.let(softmax.total)
        given.store_log_sum(place, softmax.peak, total)
        with code.loop(width) as at:
            given.out.store(place * width + at, load(mixed, at) * share(total))
    return given.declared.function()
