"""A row or a column of a matrix, which a thread reads along the depth in runs of up to 16 bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tvm import tirx

from ...device_code.writer import VECTOR_BYTES
from ...ir import dims, nodes
from ...ir.nodes import Node
from ...ir.packing import PANEL, Packing
from ...ir.view import View, lies_in_groups, merged_axes
from ..code import Expr, Index, constant, convert, index, least, load
from ..words import top_part
from .code import GpuCode, from_storage

WORDS = VECTOR_BYTES // 4
_SHORTEST_RUN = 8


class Line(Protocol):
    """Fetching is apart from decoding, so that other work can go on while the bytes arrive."""

    @property
    def run(self) -> int:
        """The elements that are fetched together. It divides the line's length."""

    @property
    def dtype(self) -> str:
        """That of its elements, if a run holds them as they are."""

    @property
    def room(self) -> tuple[int, str]:
        """The scratch that one run needs."""

    @property
    def is_in_vectors(self) -> bool:
        """Whether each run is an aligned vector of `dtype`, which starts at its `element`."""

    @property
    def element(self) -> Callable[[Index], Expr]: ...

    def fetch(self, raw: Expr, slot: Index, at: Index) -> None: ...

    def decode(self, raw: Expr, slot: int) -> list[Expr]: ...


def per_vector(dtype: str) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def fetched(code: GpuCode, line: Line, first: Index, count: int, length: Index) -> Expr:
    """Scratch with `count` elements from `first` on. Those past the line's end are zero."""
    (size, dtype), runs = line.room, count // line.run
    raw = code.zeros(runs * size, dtype)
    if isinstance(line, Scalars):
        # With a branch around each load, the next would start only when it has ended.
        with code.when(first < length), code.unrolled(runs) as number:
            at = code.let(first + number)
            value = code.let(line.element(code.let(least(at, length - 1))))
            code.store(raw, number, tirx.Select(index(at) < length, value, load(raw, number)))
        return raw
    with code.unrolled(runs) as number:
        at = code.let(first + number * line.run)
        with code.when(at < length):
            line.fetch(raw, number * size, at)
    return raw


def decoded(line: Line, raw: Expr, count: int) -> list[Expr]:
    slots = range(0, count // line.run * line.room[0], line.room[0])
    return [value for slot in slots for value in line.decode(raw, slot)]


def read(code: GpuCode, line: Line, first: Index, count: int, length: Index) -> list[Expr]:
    return decoded(line, fetched(code, line, first, count, length), count)


def one(line: Line, at: Index) -> Expr:
    """An element that is not encoded, as float32."""
    return convert(from_storage(line.element(at), line.dtype), "float32")


def from_word(word: Expr, dtype: str) -> list[Expr]:
    bits = 8 * np.dtype(dtype).itemsize
    parts = (convert(word >> constant(n, "uint32"), f"uint{bits}") for n in range(0, 32, bits))
    return [tirx.reinterpret(dtype, x) if "float" in dtype else convert(x, dtype) for x in parts]


def to_bits(value: Expr) -> Expr:
    bits = 8 * np.dtype(str(value.ty.dtype)).itemsize
    return convert(tirx.reinterpret(f"uint{bits}", value), "uint32")


def joined(parts: Sequence[Expr]) -> Expr:
    first, *rest = (x << constant(n * 32 // len(parts), "uint32") for n, x in enumerate(parts))
    return sum(rest, first)


def to_word(values: Sequence[Expr]) -> Expr:
    return joined([*map(to_bits, values)])


@dataclass
class Scalars:
    code: GpuCode
    dtype: str
    element: Callable[[Index], Expr]
    run: int = 1
    is_in_vectors = False

    @property
    def room(self) -> tuple[int, str]:
        return 1, self.dtype

    def fetch(self, raw: Expr, slot: Index, at: Index) -> None:
        self.code.store(raw, slot, self.element(at))

    def decode(self, raw: Expr, slot: int) -> list[Expr]:
        return [load(raw, slot)]


@dataclass
class Vectors:
    """Each run lies together, and is aligned."""

    code: GpuCode
    dtype: str
    element: Callable[[Index], Expr]
    room: tuple[int, str] = WORDS, "uint32"
    is_in_vectors = True

    @property
    def run(self) -> int:
        return per_vector(self.dtype)

    def fetch(self, raw: Expr, slot: Index, at: Index) -> None:
        self.code.move(load(raw, slot), self.element(at))

    def decode(self, raw: Expr, slot: int) -> list[Expr]:
        return [x for n in range(WORDS) for x in from_word(load(raw, slot + n), self.dtype)]


def of_elements(code: GpuCode, dtype: str, element: Callable[[Index], Expr], together: int) -> Line:
    """The elements lie in aligned groups of `together`."""
    return (Scalars if together % per_vector(dtype) else Vectors)(code, dtype, element)


def of_view(code: GpuCode, view: View, start: Index, axes: Sequence[int]) -> Line:
    """Along the `axes`, from an offset that the view's other axes have led to."""
    run = per_vector(view.dtype)
    is_aligned = lies_in_groups(view, axes, run) and not isinstance(view.base, nodes.Counter)

    def element(at: Index) -> Expr:
        place = code.advance({view: start}, axes, at)[view]
        return load(code.buffer(view.base), place) if is_aligned else code.read(view.base, place)

    return of_elements(code, view.dtype, element, run if is_aligned else 1)


def is_along_memory(view: View, axes: Sequence[int]) -> bool:
    """Windows of a few elements do not count, since the next window is as near."""
    *others, (extent, strides) = merged_axes([view], axes) or [(1, (0,))]
    return strides == (1,) and not (others and dims.is_static(extent) and extent < _SHORTEST_RUN)


def group(packing: Packing, dtype: str) -> int:
    """How many of a constant column's elements or words should lie together."""
    if packing.per_word == 1:
        return math.gcd(packing.depth, per_vector(dtype))
    return math.gcd(packing.block // packing.per_word, WORDS)


def of_panels(code: GpuCode, node: Node, packing: Packing, start: Index, column: Index) -> Line:
    panel, lane = code.split(column, PANEL)
    start = code.let(start + panel * code.size(packing.panel_size))
    if packing.per_word > 1:
        return _Encoded(code, node, packing, start, lane)

    def element(at: Index) -> Expr:
        number, rest = code.split(at, packing.group)
        return code.read(node, start + (number * PANEL + lane) * packing.group + rest)

    return of_elements(code, node.dtype, element, packing.group)


@dataclass
class _Encoded:
    """A run is a group of words. Any scale and zero follow it in the scratch."""

    code: GpuCode
    node: Node
    packing: Packing
    start: Index
    lane: Index

    @property
    def run(self) -> int:
        return self.packing.group * self.packing.per_word

    @property
    def room(self) -> tuple[int, str]:
        return self.packing.group + -(-self.packing.scale_words // PANEL), "uint32"

    @property
    def dtype(self) -> str:
        assert self.packing.encoding
        return self.packing.encoding.exact_for

    @property
    def is_in_vectors(self) -> bool:
        return not self.packing.scale_words and self.packing.group == WORDS

    def element(self, at: Index) -> Expr:
        return self.code.read(self.node, self._places(at)[1])

    def _places(self, at: Index) -> tuple[Index, Index]:
        """Those of a run's block, and of its own words."""
        code, packing = self.code, self.packing
        number, rest = code.split(at, packing.block)
        block = code.let(self.start + number * packing.block_size)
        place = code.split(rest, self.run)[0] * PANEL + self.lane
        return block, code.let(block + packing.scale_words + place * packing.group)

    def fetch(self, raw: Expr, slot: Index, at: Index) -> None:
        code, packing, (block, first) = self.code, self.packing, self._places(at)
        if packing.group == WORDS:
            code.move(load(raw, slot), code.read(self.node, first))
        for word in range(packing.group % WORDS):
            code.store(raw, slot + word, code.read(self.node, first + word))
        for row in range(self.room[0] - packing.group):
            own = code.split(self.lane, min(packing.scale_words, PANEL))[1]
            code.store(
                raw, slot + packing.group + row, code.read(self.node, block + row * PANEL + own)
            )

    def decode(self, raw: Expr, slot: int) -> list[Expr]:
        packing = self.packing
        assert packing.encoding
        dtype = "int32" if packing.scale_words else "float32"
        values = [
            convert(
                top_part(load(raw, slot + word), place, packing.encoding.bits, dtype), "float32"
            )
            for word in range(packing.group)
            for place in range(packing.per_word)
        ]
        if not packing.scale_words:
            return values
        scale, *zeros = (load(raw, slot + at) for at in range(packing.group, self.room[0]))
        if packing.encoding.scale_bits == 16:
            halves = (top_part(scale, at, 16, "float32") for at in (0, 1))
            scale = self.code.let(tirx.Select(self.lane < packing.scale_words, *halves))
        else:
            scale = tirx.reinterpret("float32", scale)
        for zero in zeros:
            values = [value - tirx.reinterpret("float32", zero) for value in values]
        return [value * scale for value in values]
