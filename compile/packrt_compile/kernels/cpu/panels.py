"""Reads the panels that `ir.packing` describes, and writes those of a matrix that varies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ...ir import dims, lowered
from ...ir.nodes import Constant, Node
from ...ir.packing import PANEL, Packing
from ...ir.view import View
from ..code import (
    Code,
    Expr,
    Index,
    constant,
    convert,
    greatest,
    least,
    load,
    ramp,
    spread,
    vector_type,
)
from ..elements import sweep
from ..sums import Ranges, in_blocks
from ..words import top_part

LINE_BYTES = 64
_AHEAD_BYTES = 2048  # the processor's own prefetching stops at the end of each page
_BLOCK_DEPTH = 1024  # products that are summed at a time, in two chains


@dataclass
class Panels:
    """Some columns of neighbouring panels: a vector at each of the `offsets`."""

    code: Code
    node: Node
    packing: Packing
    starts: list[Index]
    lanes: int
    offsets: range

    @staticmethod
    def of_tile(
        code: Code, view: View, packing: Packing, start: Index, number: Index, width: int
    ) -> "Panels":
        """For one of the tiles across. If the last has too few panels, it repeats one."""
        count, all_panels = -(-width // PANEL), view.shape[-2]
        panels = [number * count + n for n in range(count)]
        if dims.exact_quotient(all_panels, count) is None:
            panels[1:] = (least(panel, code.size(all_panels) - 1) for panel in panels[1:])
        starts = [code.let(start + panel * code.size(packing.panel_size)) for panel in panels]
        return Panels(code, view.base, packing, starts, code.lanes, range(0, width, code.lanes))

    def _read(self, offset: int, at: Index, lanes: int) -> Expr:
        return self.code.read(self.node, ramp(self.starts[offset // PANEL] + at, lanes))

    def row(self, step: Index) -> list[Expr]:
        """For a panel without scales: the elements, or the words, that each column has there."""
        group, lanes = self.packing.group, self.lanes
        return [
            self._read(at, (step * PANEL + at % PANEL) * group, lanes * group)
            for at in self.offsets
        ]

    def prefetch(self, first: Index, length: int) -> None:
        """Asks for what comes well after these elements of each panel."""
        item = np.dtype(self.node.dtype).itemsize
        for start in self.starts:
            for ahead in range(_AHEAD_BYTES, _AHEAD_BYTES + length * item, LINE_BYTES):
                self.code.prefetch(self.code.buffer(self.node), start + first + ahead // item)

    def fetching_next(self, tile: Index, steps: Index) -> Callable[[Index], None]:
        """Asks for a line of the next task's weights at each step. Each tile has its own part."""
        if not isinstance(self.node, Constant):
            return lambda _: None
        line = LINE_BYTES // np.dtype(self.node.dtype).itemsize
        size, part = len(self.starts) * self.packing.panel_size, steps * line
        first = self.code.let(self.starts[0] + size + least(tile * part, greatest(size - part, 0)))
        return lambda step: self.code.prefetch(self.code.buffer(self.node), first + step * line)

    def start_block(self, number: Index) -> Index:
        self.prefetch(
            first := self.code.let(number * self.packing.block_size), self.packing.block_size
        )
        return first

    def scales(self, first: Index) -> list[tuple[Expr, Expr]]:
        """If the block has any: each vector's scales, and its zeros or None."""
        encoding, half = self.packing.encoding, PANEL // 2

        def floats(at: int, row: int) -> Expr:
            words = self._read(at, first + row * PANEL + at % PANEL, self.lanes)
            return self.code.let(tirx.reinterpret(vector_type("float32", self.lanes), words))

        def narrow(at: int) -> Expr:
            words = self.code.let(self._read(at, first + at % half, min(self.lanes, half)))
            halves = [top_part(words, place, 16, "float32") for place in (0, 1)]
            return self.code.let(
                tirx.Shuffle(halves, [*range(PANEL)])
                if self.lanes > half
                else halves[at % PANEL // half]
            )

        if not (encoding and encoding.kind == "scaled"):
            return []
        if encoding.scale_bits == 16:
            return [(narrow(at), None) for at in self.offsets]
        return [
            (floats(at, 0), floats(at, 1) if encoding.has_zeros else None) for at in self.offsets
        ]

    def words(self, first: Index, at: int) -> Iterator[Expr]:
        """Those of one vector of a block."""
        for number in range(self.packing.block // self.packing.per_word):
            place = first + self.packing.scale_words + number * PANEL + at % PANEL
            yield self.code.let(self._read(at, place, self.lanes))

    def _rows(self, first: Index, scales: list[tuple[Expr, Expr]]) -> Iterator[list[Expr]]:
        """The vectors of each row of a block, before they are scaled."""
        encoding, zeros = self.packing.encoding, [zero for _, zero in scales if zero is not None]
        for words in zip(*(self.words(first, at) for at in self.offsets), strict=True):
            if encoding is None or encoding.kind == "float":
                yield [convert(word, "float32") for word in words]
                continue
            dtype = "int32" if encoding.kind == "scaled" else "float32"
            for place in range(self.packing.per_word):
                row = [convert(top_part(w, place, encoding.bits, dtype), "float32") for w in words]
                yield [digits - zero for digits, zero in zip(row, zeros, strict=False)] or row

    @property
    def blocks(self) -> int:
        return self.packing.depth // self.packing.block

    def decode(self, take: Callable[[Index, list[Expr]], None]) -> None:
        """Gives `take` each row's number and its weights."""
        with self.code.loop(self.blocks) as number:
            scales = self.scales(first := self.start_block(number))
            for row, vectors in enumerate(self._rows(first, scales)):
                scaled = [
                    vector * scale for vector, (scale, _) in zip(vectors, scales, strict=False)
                ]
                take(number * self.packing.block + row, scaled or vectors)

    def times_row(self, factor: Callable[[Index], Expr]) -> Expr:
        """A buffer of one row's sums. No weight is kept."""
        code, lanes, count = self.code, self.lanes, len(self.offsets)

        def zeros(vectors: int) -> Expr:
            sums = code.scratch(vectors * lanes, "float32")
            for vector in range(vectors):
                code.store(sums, ramp(vector * lanes, lanes), constant(0, "float32"))
            return sums

        def add(sums: Expr, vector: int, term: Expr) -> None:
            code.store(sums, ramp(vector * lanes, lanes), term + load(sums, vector * lanes, lanes))

        def sum_blocks(ranges: Ranges) -> Expr:
            # Two chains for each vector, so that an addition need not wait for the one before it.
            [(first, blocks)], totals = ranges, zeros(2 * count)
            with code.loop(blocks) as step:
                number = code.let(first + step)
                scales = self.scales(start := self.start_block(number))
                sums = zeros(2 * count) if scales else totals
                for row, vectors in enumerate(self._rows(start, scales)):
                    left = code.let(spread(factor(number * self.packing.block + row), lanes))
                    for at, weights in enumerate(vectors, row % 2 * count):
                        add(sums, at, left * weights)
                for at, (scale, _) in enumerate(scales):
                    chains = [load(sums, (at + chain) * lanes, lanes) for chain in (0, count)]
                    add(totals, at, (chains[0] + chains[1]) * scale)
            for at in range(count):
                add(totals, at, load(totals, (count + at) * lanes, lanes))
            return totals

        most = _BLOCK_DEPTH // self.packing.block
        return in_blocks(code, [self.blocks], most, (count, lanes, "float32"), sum_blocks)


def write_look_up(code: Code, node: lowered.PackedRows) -> None:
    (table, positions), packing = node.operands, node.packing

    def write(row: Index) -> None:
        panel, column = code.split(code.let(code.read(positions.base, row)), PANEL)
        half, lane = code.split(column, PANEL // 2)

        def take(at: Index, pair: list[Expr]) -> None:
            code.write(node, row * packing.depth + at, tirx.Select(half < 1, *pair))

        # A column in the first half of a panel, and the one that shares its word of scales.
        start = code.let(panel * packing.panel_size + lane)
        Panels(code, table.base, packing, [start], 1, range(0, PANEL, PANEL // 2)).decode(take)

    code.each_row(code.size(positions.size), packing.depth, write)


def write_packing(code: Code, node: lowered.Panels) -> None:
    [source], (*batch, panels, depth, width) = node.operands, node.shape
    rows, columns = code.size(depth), code.size(source.shape[-1])
    down, across = (code.size(stride) for stride in source.strides[-2:])
    with code.parallel(code.count([*batch, panels])) as step:
        matrix, panel = code.split(step, code.size(panels))
        start = code.advance(code.start([source]), range(len(batch)), matrix)[source]
        used = code.let(least(columns - panel * width, width))
        with code.loop(rows) as row:
            to = code.let((step * rows + row) * width)
            at = code.let(start + row * down + panel * width * across)
            with code.when(used < width), code.short_loop(width // code.lanes, 4) as vector:
                code.write(
                    node, ramp(to + vector * code.lanes, code.lanes), constant(0, node.dtype)
                )

            def copy(column: Index, lanes: int) -> None:
                value = code.read(source.base, ramp(at + column * across, lanes, across))
                code.write(node, ramp(to + column, lanes), value)

            sweep(code, used, code.lanes, copy)
