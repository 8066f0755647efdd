"""The ways in which a product's tiles multiply: in floats, or by instructions for narrow types.

Each may convert the left operand once for the whole kernel, and the panels once for a task.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ...ir import dims, lowered
from ...ir.packing import PANEL
from ...ir.view import merged_axes
from ...targets.hardware import Dot
from ...targets.machine import Machine
from .. import scalar
from ..code import (
    Code,
    Expr,
    Index,
    ceiling,
    constant,
    convert,
    least,
    load,
    ramp,
    splat,
    spread,
)
from ..elements import sweep
from . import amx, dots
from .needed import Rows
from .panels import LINE_BYTES, Panels
from .tiles import choose_tile, sum_in_registers, sum_tile

_PIECE = 2048  # elements of the left operand that a task converts


def dot_for(node: lowered.Product, machine: Machine) -> Dot | None:
    packing = node.packing
    if node.precision == "uint8":
        assert packing.encoding
        return machine.dot("int32", weight_bits=packing.encoding.bits, words=0)
    if node.precision is None and packing.group == 1:
        return None
    sums, per_word = ("float32", 2) if node.precision else ("int32", 4)
    return machine.dot(sums, words=packing.depth // per_word)


@dataclass
class Right:
    """A task's columns: where they are stored, and in any other form that suits its tiles."""

    panels: Panels
    unpacked: Expr = None
    more: Expr = None


class Arithmetic:
    """In the type of the sums, one product at a time."""

    unpacks = False

    def __init__(self, code: Code, node: lowered.Product, dot: Dot | None) -> None:
        self.code, self.node, self.dot, self.left = code, node, dot, node.operands[0]
        self.packing, self.depth = node.packing, code.size(node.packing.depth)
        self.unpacks |= bool(self.packing.encoding) and dot is None
        self.height, self.width = self._tile()
        self.size = self.width // code.lanes, code.lanes
        self._converted: Expr = None
        self._runs = merged_axes([self.left], range(len(node.shape) - 1, self.left.rank)) or [
            (1, (0,))
        ]

    def _tile(self) -> tuple[int, int]:
        column_bytes = dims.typical(self.packing.depth) * (4 // self.dot.group if self.dot else 4)
        return choose_tile(self.code.machine, self.node.shape[-1], column_bytes)

    @property
    def left_bytes(self) -> int:
        return 4 // self.dot.group if self.dot else np.dtype(self.node.dtype).itemsize

    def prepare_left(self, rows: Rows) -> None:
        if self.left.dtype == "bfloat16":
            self._convert_left(rows, "float32", 1, scalar.from_bfloat16)

    def prepare_row(self, rows: Rows) -> None:
        """In place of that, for `times_row`."""

    def times_row(self, start: Index, panels: Panels) -> Expr:
        """A buffer of one row's sums. No weight is kept."""
        code, left = self.code, self.node.operands[0]
        depth_axes = range(len(self.node.shape) - 1, left.rank)

        def factor(at: Index) -> Expr:
            value = code.read(left.base, code.advance({left: start}, depth_axes, at)[left])
            return scalar.as_number(code, left.dtype, value)

        return panels.times_row(factor)

    def _pieces(self, rows: Rows, body: Callable[[Index, Index], None]) -> None:
        """Gives `body` the start and the length of each piece of the left operand's tensor."""
        code, size = self.code, self.code.size(self.left.base.size)
        if rows.is_listed and self.left.is_whole:
            code.each_row(
                rows.count, self.depth, lambda n: body(rows.at(n) * self.depth, self.depth)
            )
            return

        def piece(number: Index) -> None:
            body(code.let(number * _PIECE), code.let(least(size - number * _PIECE, _PIECE)))

        code.each_row(ceiling(size, _PIECE), _PIECE, piece)

    def _convert_left(
        self, rows: Rows, dtype: str, unit: int, change: Callable[[Expr], Expr]
    ) -> None:
        """`change` gets whole units."""
        code = self.code
        self._converted = code.scratch(code.size(self.left.base.size), dtype)

        def body(start: Index, length: Index) -> None:
            def one(at: Index, units: int) -> None:
                places = ramp(start + at * unit, units * unit)
                code.store(
                    self._converted, places, change(code.let(code.read(self.left.base, places)))
                )

            sweep(code, code.split(length, unit)[0], 4 * code.lanes // unit, one)

        self._pieces(rows, body)

    def _left_at(self, at: Index, count: int = 1) -> Expr:
        if self._converted is None:
            return self.code.read(self.left.base, ramp(at, count))
        return load(self._converted, at, count)

    @contextmanager
    def task(self) -> Iterator[None]:
        yield

    def prepare_right(self, panels: Panels) -> Right:
        if not self.unpacks:
            return Right(panels)
        code, floats = self.code, self.code.scratch(self.depth * self.width, "float32")

        def take(row: Index, vectors: list[Expr]) -> None:
            for at, vector in zip(panels.offsets, vectors, strict=True):
                code.store(floats, ramp(row * self.width + at, code.lanes), vector)

        panels.decode(take)
        return Right(panels, floats)

    def _loops(self, unit: int) -> tuple[list[Index], Callable[[list[Index]], tuple[Index, Index]]]:
        """Over the depth in units: the extents, and from counters to a left offset and a step."""
        code = self.code
        extents = [code.size(extent) for extent, _ in self._runs]
        strides = [code.size(stride) for _, (stride,) in self._runs]
        if unit > 1:
            extents[-1], strides[-1] = extents[-1] // unit, unit

        def locate(counters: list[Index]) -> tuple[Index, Index]:
            step: Index = 0
            for counter, extent in zip(counters, extents, strict=True):
                step = step * extent + counter
            along = sum(n * stride for n, stride in zip(counters, strides, strict=True))
            return code.let(along), code.let(step)

        return extents, locate

    def _columns(self, right: Right, step: Index) -> list[Expr]:
        if right.unpacked is not None:
            lanes = self.code.lanes
            return [
                load(right.unpacked, step * self.width + at, lanes) for at in right.panels.offsets
            ]
        return right.panels.row(step)

    def sum(self, sums: Expr, rows: Sequence[Index], right: Right, number: Index) -> None:
        """`rows` are offsets in the left operand. Tiles share, by `number`, the next fetch."""
        code, group = self.code, self.dot.group if self.dot else 1
        extents, locate = self._loops(group)
        fetch = right.panels.fetching_next(number, self.depth // group)

        def operands(counters: list[Index]) -> tuple[list[Expr], list[Expr]]:
            along, step = locate(counters)
            fetch(step)
            return self._columns(right, step), [self._left_at(row + along, group) for row in rows]

        sum_tile(code, sums, (len(rows), *self.size), extents, operands, self.dot)


class Halves(Arithmetic):
    """bfloat16."""

    def prepare_left(self, rows: Rows) -> None:
        if self.left.dtype != "bfloat16":
            self._convert_left(rows, "uint16", 1, scalar.to_bfloat16)


class Bytes(Arithmetic):
    """Unsigned bytes times signed ones, exactly. An instruction may want others."""

    weight_bits = 8

    def __init__(self, code: Code, node: lowered.Product, dot: Dot) -> None:
        self.unpacks, self.instruction = dot.bits != self.weight_bits, dot
        super().__init__(code, node, dot)

    def _in_order(self, values: Expr, lanes: int) -> Expr:
        """The left operand's elements, as they meet the weights that `_spread` gives."""
        each, per_word = self.instruction.bits // self.weight_bits, 32 // self.weight_bits
        order = sorted(range(lanes), key=lambda k: (k // per_word, k % each, k))
        return tirx.Shuffle([values], order) if each > 1 else values

    def _spread(self, words: Expr) -> list[Expr]:
        """A word of each column's weights, as words of the instruction's elements."""
        bits = self.instruction.bits
        places = range(bits // self.weight_bits)
        return [
            dots.as_type(dots.part(words, "int8", n, bits, self.weight_bits), "int32")
            for n in places
        ]

    def prepare_left(self, rows: Rows) -> None:
        def widened(values: Expr) -> Expr:
            return convert(self._in_order(values, values.ty.dtype.lanes), "int16")

        def signed(values: Expr) -> Expr:
            return values ^ splat(128, values.ty.dtype.lanes, "uint8")

        if self.instruction.left == "int16":
            self._convert_left(rows, "int16", 4, widened)
        elif self.instruction.left == "int8":
            self._convert_left(rows, "uint8", 4, signed)

    def prepare_right(self, panels: Panels) -> Right:
        code, right, dot = self.code, Right(panels), self.instruction
        if self.unpacks:
            right.unpacked = code.scratch(self.depth // dot.group * self.width, "int32")
            with code.loop(self.depth // 4) as step:
                panels.prefetch(step * 4 * PANEL, 4 * PANEL)
                for at, words in zip(panels.offsets, panels.row(step), strict=True):
                    for n, own in enumerate(self._spread(code.let(words))):
                        code.store(
                            right.unpacked, ramp((2 * step + n) * self.width + at, code.lanes), own
                        )
        elif dot.left == "int8":  # what making the left operand signed takes from each sum
            right.more = code.scratch(self.width, "int32")
            lowest = splat(-128, 4, "int8")
            sum_tile(
                code,
                right.more,
                (1, *self.size),
                [self.depth // 4],
                lambda n: (panels.row(n[0]), [lowest]),
                dot,
            )
        return right

    def sum(self, sums: Expr, rows: Sequence[Index], right: Right, number: Index) -> None:
        super().sum(sums, rows, right, number)
        if right.more is not None:
            with self.code.loop(len(rows)) as row:
                places = ramp(row * self.width, self.width)
                self.code.store(
                    sums, places, tirx.BufferLoad(sums, [places]) - load(right.more, 0, self.width)
                )


class Rounded(Bytes):
    """Scaled weights, times activations that are rounded to 256 steps between each block's ends."""

    def __init__(self, code: Code, node: lowered.Product, dot: Dot) -> None:
        assert node.packing.encoding
        self.weight_bits, self.block = node.packing.encoding.bits, node.packing.block
        super().__init__(code, node, dot)
        self.unpacks = True

    def prepare_left(self, rows: Rows) -> None:
        """An element is then its block's step times its digit, plus the block's origin."""
        code, block, dtype = self.code, self.block, self.instruction.left
        size, lowest = code.size(self.left.base.size), -128 if dtype == "int8" else 0
        self._converted, self._steps = (
            code.scratch(size, dtype),
            code.scratch(2 * size // block, "float32"),
        )

        def body(start: Index, length: Index) -> None:
            with code.loop(code.split(length, block)[0]) as number:
                first = code.let(start + number * block)
                x = code.let(code.read(self.left.base, ramp(first, block)))
                low = _folded(code, x, tirx.Min)
                # A NaN must not be lost, so it makes the step infinite.
                high = _folded(
                    code, tirx.Select(tirx.isnan(x), splat(math.inf, block), x), tirx.Max
                )
                step = code.let(tirx.Max(high - low, splat(1e-30, 1)) * (1 / 255))
                digits = (x - spread(low, block)) * spread(1 / step, block) + splat(
                    2**23 + 256 + lowest, block
                )
                digits = convert(tirx.reinterpret(f"uint32x{block}", code.let(digits)), "uint8")
                digits = convert(self._in_order(digits, block), dtype)
                code.store(self._converted, ramp(first, block), digits)
                at = 2 * code.split(first, block)[0]
                code.store(self._steps, at, step)
                code.store(self._steps, at + 1, low - lowest * step)

        self._pieces(rows, body)

    def _read_block(
        self, panels: Panels, number: Index
    ) -> Iterator[tuple[int, list[Expr], Expr, Expr]]:
        """For each vector: its offset, its integers, their scale, and the sum of its weights."""
        code, dot, lanes = self.code, self.instruction, self.code.lanes
        ones = splat(sum(1 << bit for bit in range(0, 32, dot.bits)), lanes, "int32")
        first = panels.start_block(number)
        for at, (scale, _) in zip(panels.offsets, panels.scales(first), strict=True):
            rows = [code.let(x) for words in panels.words(first, at) for x in self._spread(words)]
            scale = code.let(scale * splat(2.0 ** (32 - self.weight_bits), lanes))
            yield at, rows, scale, scale * self._dot([ones] * len(rows), rows)

    def _dot(self, lefts: list[Expr], rows: list[Expr]) -> Expr:
        total = splat(0, self.code.lanes, "int32")
        for left, row in zip(lefts, rows, strict=True):
            total = self.code.let(dots.add_dots(self.code, self.instruction, total, left, row))
        return self._float(total)

    def _step_and_origin(self, at: Index) -> Iterator[Expr]:
        return (self.code.let(spread(load(self._steps, at + k), self.code.lanes)) for k in (0, 1))

    def prepare_right(self, panels: Panels) -> Right:
        """`more` gets each block's scales, and its sums of weights."""
        code, lanes, width = self.code, self.code.lanes, self.width
        unpacked = code.scratch(self.depth // self.instruction.group * width, "int32")
        more = code.scratch(2 * panels.blocks * width, "float32")
        with code.loop(panels.blocks) as number:
            for at, rows, scale, total in self._read_block(panels, number):
                for n, own in enumerate(rows):
                    code.store(unpacked, ramp((number * len(rows) + n) * width + at, lanes), own)
                code.store(more, ramp(2 * number * width + at, lanes), scale)
                code.store(more, ramp((2 * number + 1) * width + at, lanes), total)
        return Right(panels, unpacked, more)

    def prepare_row(self, rows: Rows) -> None:
        self.prepare_left(rows)

    def times_row(self, start: Index, panels: Panels) -> Expr:
        """Converting each weight to a float would take nearly as long as fetching it."""
        code, lanes, group = self.code, self.code.lanes, self.instruction.group
        (extents, locate), sums = (
            self._loops(self.block),
            code.scratch(panels.offsets.stop, "float32"),
        )
        for at in panels.offsets:
            code.store(sums, ramp(at, lanes), constant(0, "float32"))
        with code.nest(extents) as counters:
            along, number = locate(counters)
            first = code.let(start + along)
            words = (self._left_at(first + at, group) for at in range(0, self.block, group))
            lefts = [code.let(spread(dots.as_type(word, "int32"), lanes)) for word in words]
            step, origin = self._step_and_origin(code.let(2 * code.split(first, self.block)[0]))
            for at, rows, scale, total in self._read_block(panels, number):
                so_far = origin * total + load(sums, at, lanes)
                code.store(sums, ramp(at, lanes), self._dot(lefts, rows) * scale * step + so_far)
        return sums

    def _float(self, total: Expr) -> Expr:
        if self.instruction.sums == "int16":
            pairs, lanes = self.code.machine.dot("int32", words=0), self.code.lanes
            assert pairs and pairs.bits == 16
            total = dots.add_dots(
                self.code, pairs, splat(0, lanes, "int32"), total, splat(0x10001, lanes, "int32")
            )
        return convert(total, "float32")

    def sum(self, sums: Expr, rows: Sequence[Index], right: Right, number: Index) -> None:
        code, dot, lanes, width = self.code, self.instruction, self.code.lanes, self.width
        (extents, locate), steps = self._loops(self.block), self.block // dot.group
        rows = [code.let(row) for row in rows]
        firsts = [code.let(2 * code.split(row, self.block)[0]) for row in rows]
        fetch = right.panels.fetching_next(number, self.depth // dot.group)
        with code.apart():
            with code.loop(len(rows)) as row:
                code.store(sums, ramp(row * width, width), constant(0, "float32"))
            with code.nest(extents) as counters:
                along, block = locate(counters)

                def operands(step: list[Index]) -> tuple[list[Expr], list[Expr]]:
                    fetch(block * steps + step[0])
                    lefts = [
                        self._left_at(row + along + step[0] * dot.group, dot.group) for row in rows
                    ]
                    return self._columns(right, block * steps + step[0]), lefts

                whole = sum_in_registers(code, (len(rows), *self.size), [(0, steps)], operands, dot)
                along = code.let(2 * code.split(along, self.block)[0])
                for n, first in enumerate(firsts):
                    step, origin = self._step_and_origin(first + along)
                    for at in right.panels.offsets:
                        scale, total = (
                            load(right.more, (2 * block + k) * width + at, lanes) for k in (0, 1)
                        )
                        so_far = origin * total + load(sums, n * width + at, lanes)
                        own = self._float(load(whole, n * width + at, lanes)) * scale
                        code.store(sums, ramp(n * width + at, lanes), own * step + so_far)


def _folded(code: Code, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while (lanes := (vector := code.let(vector)).ty.dtype.lanes) > 1:
        halves = (range(first, first + lanes // 2) for first in (0, lanes // 2))
        vector = combine(*(tirx.Shuffle([vector], [*half]) for half in halves))
    return vector


class Matrices(Arithmetic):
    """In AMX. A tile's rows are first copied together, since they may be windows."""

    def _tile(self) -> tuple[int, int]:
        return amx.ROWS, PANEL * (2 if dims.typical(self.node.shape[-1]) <= 2 * PANEL else 4)

    def prepare_left(self, rows: Rows) -> None:
        if self.left.dtype == "float32":
            self._convert_left(rows, "uint16", 1, scalar.to_bfloat16)

    @contextmanager
    def task(self) -> Iterator[None]:
        assert self.dot
        self._tiles = amx.Tiles(self.code, self.dot)
        self._copies = self.code.scratch(amx.ROWS * self.depth, f"uint{self.dot.bits}")
        with self._tiles.configured():
            yield

    def copy_row(self, row: Index, start: Index) -> None:
        code, (extents, locate) = self.code, self._loops(1)
        with code.nest(extents[:-1]) as counters:
            along, step = locate([*counters, 0])

            def copy(at: Index, lanes: int) -> None:
                places = ramp(row * self.depth + step + at, lanes)
                code.store(self._copies, places, self._left_at(start + along + at, lanes))

            sweep(code, extents[-1], LINE_BYTES // self.left_bytes, copy)

    def sum_copied(self, sums: Expr, right: Right) -> None:
        steps, panels = self.depth * self.left_bytes // LINE_BYTES, right.panels
        self._tiles.sum_tile(
            sums, self._copies, steps, self.code.buffer(panels.node), panels.starts
        )


def choose(code: Code, node: lowered.Product) -> Arithmetic:
    if (dot := dot_for(node, code.machine)) is None:
        return Arithmetic(code, node, None)
    if dot.is_by_tiles:
        return Matrices(code, node, dot)
    return {"uint8": Rounded, "bfloat16": Halves, None: Bytes}[node.precision](code, node, dot)
