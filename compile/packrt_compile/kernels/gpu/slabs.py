"""Slices of 16-bit operands in shared memory, for tensor cores, and their way there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from ...device_code.writer import VECTOR_BYTES
from ..code import Expr, Index, constant, index, load
from .code import GpuCode
from .fetching import Task
from .lines import WORDS

PER_VECTOR = 8
ROW = 8  # vectors that span the banks of shared memory once

Landing: TypeAlias = Callable[[Index], None]  # puts a slice at that vector of shared memory


@dataclass
class Slab:
    """`count` lines of `depth` elements, from some vector of `words` on.

    What neighbours fetch together stays together. So an operand that lies along memory has rows of
    128 bytes, whose vectors are swizzled. Another has the first vector of every line, and so on.
    """

    code: GpuCode
    dtype: str
    count: int
    depth: int
    is_swizzled: bool

    @property
    def vectors(self) -> int:
        return self.count * self.depth // PER_VECTOR

    def place(self, line: Index, vector: Index) -> Index:
        if not self.is_swizzled:
            return vector * self.count + line
        high, low = self.code.split(vector, ROW)
        return (high * self.count + line) * ROW + (index(low) ^ (index(line) & (ROW - 1)))

    @property
    def layout(self) -> Expr:
        """For Hopper's descriptor: the vectors to the next 8 x 8 along the depth, and across it."""
        along, across = (1, ROW * ROW) if self.is_swizzled else (self.count, ROW)
        return constant(along << 16 | across << 32 | self.is_swizzled << 62, "uint64")

    def fetch(self, words: Expr, tasks: Sequence[Task], start: Index, length: Index) -> Landing:
        """What needs converting is fetched now, into registers. The rest goes straight there."""
        code = self.code
        raws = [None if task.is_ready(self.dtype) else task.fetch(start, length) for task in tasks]

        def inside(at: Index) -> Expr:
            is_whole = isinstance(length, int) and length % self.depth == 0
            return constant(True, "bool") if is_whole else index(at) < length

        def land(first: Index) -> None:
            for task, raw in zip(tasks, raws, strict=True):
                vector = code.split(task.first, PER_VECTOR)[0]
                places = [
                    load(words, (first + self.place(task.row, vector + n)) * WORDS)
                    for n in range(task.span // PER_VECTOR)
                ]
                with code.when(task.is_wanted):
                    if raw is None:
                        at = code.let(start + task.first)
                        code.act("copy", places[0], task.line.element(at), inside(at))
                        continue
                    ready = task.words(raw, self.dtype, self.dtype)
                    for n, place in enumerate(places):
                        code.move(place, load(ready, n * WORDS))

        return land

    def square(self, words: Expr, first: Index, line: Index, element: Index, lane: Index) -> Expr:
        """A warp's 16 lines by 16 elements, as `device_code/matrices.cuh` lays them out."""
        right, down = self.code.split(lane, 16)
        return self._load("load", words, first, line + down, element, right)

    def turned(self, words: Expr, first: Index, line: Index, element: Index, lane: Index) -> Expr:
        """The transpose of that."""
        square, down = self.code.split(lane, 8)
        lower, right = self.code.split(square, 2)
        return self._load("load_turned", words, first, line + lower * 8 + down, element, right)

    def _load(
        self, action: str, words: Expr, first: Index, line: Index, element: Index, right: Index
    ) -> Expr:
        code = self.code
        vector, held = code.split(element, PER_VECTOR)[0] + right, code.scratch(4, "uint32")
        code.act(action, load(held), load(words, (first + self.place(line, vector)) * WORDS))
        return held


class Ring:
    """Up to `most` slots for slices that are on their way at once, after `fixed` vectors."""

    def __init__(
        self, code: GpuCode, slot: int, steps: Index, most: int, fixed: int = 0, least: int = 0
    ) -> None:
        """It has at least `least` vectors, for other uses afterwards."""
        self._code, self._slot, self._steps, self._fixed = code, slot, steps, fixed
        most = min(most, max(steps, 1)) if isinstance(steps, int) else most
        self._slots = code.let(code.ask("stages", slot * VECTOR_BYTES, fixed * VECTOR_BYTES, most))
        self.words = code.shared_by_launch(max(fixed + most * slot, least) * WORDS)

    def run(
        self,
        fetch: Callable[[Index], Landing],
        use: Callable[[Index, Index], None],
        lag: Index = 0,
    ) -> None:
        """`use` gets each step and its slot. With a `lag` of 1, it reads on until its next call."""
        code, steps, slots = self._code, index(self._steps), self._slots
        ahead = code.let(slots - lag)
        if isinstance(self._steps, int):
            ahead = code.let(tirx.Select(steps > slots, ahead, slots))

        def slot(step: Index) -> Index:
            return code.let(self._fixed + code.split(step, slots)[1] * self._slot)

        with code.loop(ahead) as step:
            with code.when(step < steps):
                fetch(step)(slot(step))
            code.act("close_copies")
        with code.loop(steps) as step:
            land = fetch(later := code.let(step + ahead))
            code.act("await_copies", ahead - 1)
            if not isinstance(lag, int):
                code.act("show_groups")
            code.barrier()
            use(step, slot(step))
            with code.when(later < steps):
                code.barrier()
                land(slot(later))
            code.act("close_copies")
