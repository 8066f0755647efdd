"""A thread computes a few neighbouring elements of a stage, and moves them as one vector.

Fetching is apart from the rest, so that several runs can be on their way at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from ...ir import dims, nodes
from ...ir.graph import is_inlined
from ...ir.nodes import Node
from ...ir.stages import Stage
from ...ir.view import View, lies_in_groups
from ..code import Code, Cursor, Expr, Index, convert, index, least, load
from ..elements import Run
from ..results import Results
from . import lines
from .code import GpuCode

WIDTH = 4
_TYPES = "float32", "float16", "bfloat16"


def is_wide(code: Code, view: View, axis: int) -> bool:
    """Whether its runs along that axis are aligned vectors."""
    is_stored = view.dtype in _TYPES and not is_inlined(view.base)
    return code.machine.device.has_vectors and is_stored and lies_in_groups(view, [axis], WIDTH)


def _wide_views(code: Code, stage: Stage) -> list[View]:
    tables = {
        operands[0]
        for node, operands in stage.members.items()
        if isinstance(node, nodes.Map) and node.op == "take"
    }
    return [
        view
        for view in stage.views()
        if (view == stage.destination or view.base not in stage.computed())
        and view not in tables
        and is_wide(code, view, view.rank - 1)
    ]


def width_for(code: Code, stage: Stage) -> int:
    return WIDTH if _wide_views(code, stage) else 1


def _words(view: View) -> int:
    return WIDTH * np.dtype(view.dtype).itemsize // 4


def _decoded(code: GpuCode, view: View, raw: Expr, slot: Index) -> Expr:
    values = code.scratch(WIDTH, view.dtype)
    words = (load(raw, slot * _words(view) + n) for n in range(_words(view)))
    for n, x in enumerate(x for word in words for x in lines.from_word(word, view.dtype)):
        code.store(values, n, x)
    return values


def read(code: GpuCode, view: View, at: Index) -> Expr:
    """A buffer with the run at that offset, for a view that is wide."""
    raw = code.scratch(_words(view), "uint32")
    code.move(load(raw), load(code.buffer(view.base), at), _words(view))
    return _decoded(code, view, raw, 0)


class Runs:
    """Room for `count` runs of `width` elements. Each starts at a multiple of that."""

    def __init__(self, code: GpuCode, stage: Stage, count: int, width: int) -> None:
        self._code, self._stage, self._width = code, stage, width
        wide = _wide_views(code, stage) if width == WIDTH else []
        self._stores_vectors = stage.destination in wide
        self._fetched = {
            view: code.scratch(count * _words(view), "uint32")
            for view in wide
            if view != stage.destination
        }

    def _first(self, view: View, row: Cursor, column: Index) -> Expr:
        return load(self._code.buffer(view.base), row[view] + column)

    def fetch(self, slot: Index, row: Cursor, column: Index) -> None:
        for view, raw in self._fetched.items():
            words = _words(view)
            self._code.move(load(raw, slot * words), self._first(view, row, column), words)

    @contextmanager
    def each(self, slot: Index, row: Cursor, column: Index) -> Iterator[tuple[Index, Run]]:
        """A loop over the elements of a run that has been fetched."""
        code = self._code
        decoded = {view: _decoded(code, view, raw, slot) for view, raw in self._fetched.items()}
        with code.unrolled(self._width) as n:
            fetched = {view: load(values, n) for view, values in decoded.items()}
            yield n, Run(code, self._stage, row, code.let(column + n), 1, fetched=fetched)

    def store(
        self, slot: Index, row: Cursor, column: Index, known: Callable[[Index], dict[Node, Expr]]
    ) -> None:
        """`known` gives what has been computed for an element, by its place in the run."""
        code, stage, view = self._code, self._stage, self._stage.destination
        length = stage.shape[-1]
        is_whole = dims.exact_quotient(length, self._width) is not None
        bits = code.scratch(WIDTH, "uint32") if self._stores_vectors else None
        with self.each(slot, row, column) as (n, run):
            run.known |= known(n)
            with code.when(is_whole or index(run.column) < code.size(length)):
                if bits is None:
                    run.store()
                else:
                    value = convert(run.value(stage.source), view.dtype)
                    code.store(bits, n, lines.to_bits(value))
        if bits is not None:
            words, each = code.scratch(_words(view), "uint32"), WIDTH // _words(view)
            for at in range(_words(view)):
                code.store(
                    words, at, lines.joined([load(bits, at * each + n) for n in range(each)])
                )
            code.move(self._first(view, row, column), load(words), _words(view))


class TileResults(Results):
    """Where the sums of a block go. Rows and columns count from its corner, and may be too many."""

    code: GpuCode

    def __init__(
        self, code: GpuCode, stage: Stage, matrix: Index, row: Index, column: Index
    ) -> None:
        super().__init__(code, stage, matrix)
        self.first_row, self.first_column = row, column
        self.rows = code.count(self.node.shape[self.node.batch_rank : -1])
        self.columns = code.size(self.node.shape[-1])

    @property
    def fetched_words(self) -> int:
        """For each run."""
        views = _wide_views(self.code, self.stage)
        return sum(_words(view) for view in views if view != self.stage.destination)

    def runs(self, count: int, width: int) -> Runs:
        return Runs(self.code, self.stage, count, width)

    def nearest_row(self, row: Index) -> Index:
        """In the whole matrix. Those past the last repeat it."""
        return self.code.let(least(self.first_row + row, self.rows - 1))

    def nearest_column(self, column: Index, width: int = 1) -> Index:
        return self.code.let(least(self.first_column + column, self.columns - width))

    def _cursor(self, row: Index) -> Cursor:
        return self.code.advance(self._starts, self.row_axes, self.nearest_row(row))

    def fetch(self, runs: Runs, slot: Index, row: Index, column: Index) -> None:
        column = self.nearest_column(column, WIDTH)
        runs.fetch(slot, self._cursor(row), column)

    def store_run(
        self, runs: Runs, slot: Index, row: Index, column: Index, sums: Sequence[Expr]
    ) -> None:
        """`sums` has a buffer with the run for each of the stage's anchors."""
        code, cursor = self.code, self._cursor(row)
        row, column = code.let(self.first_row + row), code.let(self.first_column + column)
        pairs = [*zip(self.stage.anchors, sums, strict=True)]
        with code.when(tirx.And(index(row) < self.rows, index(column) < self.columns)):
            runs.store(slot, cursor, column, lambda n: {x: code.let(load(y, n)) for x, y in pairs})

    def put(self, row: Index, column: Index, sums: Sequence[Expr]) -> None:
        """Fetches and stores one run."""
        runs = self.runs(1, int(sums[0].shape[0]))
        self.fetch(runs, 0, row, column)
        self.store_run(runs, 0, row, column, sums)
