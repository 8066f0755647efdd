"""How a block's threads share out the fetching of a slice of an operand."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ..code import Expr, Index, convert, index
from . import lines
from .code import GpuCode
from .lines import WORDS, Line


@dataclass
class Operand:
    """`line` gives one of its `count` rows or columns."""

    count: int
    line: Callable[[Index], Line]
    is_along_memory: bool
    is_scattered: bool = False  # so that finding an element costs more than fetching it


@dataclass
class Task:
    """One thread's share of a slice: `span` elements of a line."""

    code: GpuCode
    line: Line
    row: Index
    first: Index
    span: int
    is_wanted: Expr

    def is_ready(self, dtype: str) -> bool:
        """Whether its vector can be copied as it is."""
        return self.line.is_in_vectors and self.line.dtype == dtype

    def fetch(self, start: Index, length: Index) -> Expr:
        """From the slice at `start`, in a line of that `length`."""
        if self.is_wanted is not True:
            length = tirx.Select(self.is_wanted, index(length), index(0))
        return lines.fetched(self.code, self.line, start + self.first, self.span, length)

    def words(self, raw: Expr, rounded: str, held: str) -> Expr:
        """What was fetched, rounded to one type and held as another."""
        if self.line.dtype == rounded == held and self.line.run == self.span:
            return raw
        each, values = lines.per_vector(held) // WORDS, lines.decoded(self.line, raw, self.span)
        values = [convert(convert(value, rounded), held) for value in values]
        words = self.code.scratch(self.span // each, "uint32")
        for word in range(self.span // each):
            self.code.store(words, word, lines.to_word(values[word * each : (word + 1) * each]))
        return words


class Share:
    """The lines from which one thread fetches. Along memory, `neighbours` threads share each."""

    def __init__(
        self, code: GpuCode, operand: Operand, thread: Index, threads: int, neighbours: int
    ) -> None:
        self._code, self._together = code, neighbours if operand.is_along_memory else 1
        team, self._member = code.split(thread, self._together)
        down = math.gcd(operand.count, threads // self._together)
        if operand.is_scattered:
            # A thread then takes the same few elements from several lines.
            down = math.gcd(down, 32)
        self._deep = threads // self._together // down
        self._level, row = code.split(team, down)
        self._rows = [code.let(row + offset) for offset in range(0, operand.count, down)]
        self._lines = [*map(operand.line, self._rows)]
        self.run = self._lines[0].run

    def tasks(self, slice_: int, per_vector: int, first_row: int = 0) -> list[Task]:
        span = max(self.run, per_vector)
        stride = self._deep * self._together * span
        start = self._code.let((self._level * self._together + self._member) * span)
        return [
            Task(
                self._code,
                line,
                first_row + row,
                start + offset,
                span,
                start + offset < slice_ if offset + stride > slice_ else True,
            )
            for offset in range(0, slice_, stride)
            for row, line in zip(self._rows, self._lines, strict=True)
        ]
