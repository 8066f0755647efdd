"""The inputs on which a library is checked."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import CompileError
from ..importer.indexing import source_input
from ..ir import dims, nodes
from ..ir.program import Program
from ..shapes import Axis, Port
from ..sources import Arrays, Source

_LARGEST_MADE_UP = 1 << 24  # elements
# Sizes for the first axis and for the others. The second pair fills no tile evenly.
_SIZES = ((1, 64), (2, 37), (2, 9), (1, 224), (1, 1024), (1, 16000), (1, 1))
_ROUND_SIZES = 32, 64, 256, 512
# An integer may be a number, an index, a divisor, a length or a flag, so narrower sets follow.
_INTEGERS = (range(-99, 100), range(-99, 100, 2), range(100), range(1, 9), range(2))

Shapes = dict[str, tuple[int, ...]]
Fill = Callable[[Port, tuple[int, ...]], np.ndarray]


@dataclass
class Case:
    inputs: Arrays
    is_usual: bool  # if not, the library may refuse it
    was_taken: bool = False


class Cases:
    def __init__(
        self, program: Program, function: str, ports: list[Port], source: Source, given: Arrays
    ) -> None:
        given = {port.name: given[port.name] for port in ports if port.name in given}
        self._ports, self._source, self._given = ports, source, given
        fixed = self._sizes_of(given)
        if fixed is None:
            wanted = ", ".join(str(port) for port in ports if port.name in given)
            got = ", ".join(f"{x.dtype.name}{[*x.shape]}" for x in given.values())
            raise CompileError(f"the examples do not fit the inputs: expected {wanted}, got {got}")
        self._fixed, self._random = fixed, np.random.default_rng(0)
        self.taken: list[Case] = []
        self._highest: dict[str, int] = {}  # of the inputs that are indices into a table
        found = [node for graph in program.graphs(function) for node in graph.nodes]
        self._program, self._axes = program, program.functions[function].axes
        self._margins = {node.margin for node in found if isinstance(node, nodes.Require)}
        for node in (node for node in found if isinstance(node, nodes.CheckValues)):
            origin, high = source_input(node.operands[0].base), node.high
            if origin and dims.is_static(high):
                self._highest[origin.name] = min(
                    int(high), self._highest.get(origin.name, int(high))
                )

    def usual(self) -> Iterator[Case]:
        """The user's examples, the framework's, and made-up ones, until two are taken."""
        for inputs in self._usual_inputs():
            yield (case := Case(inputs, is_usual=True))
            self.taken += [case] * case.was_taken
            if len(self.taken) == 2:
                return

    def unusual(self, needs_positive: bool) -> Iterator[Iterator[Case]]:
        """Groups of cases. One that is taken is enough for its group."""
        shapes = {name: array.shape for name, array in self.taken[-1].inputs.items()}
        free = [port for port in self._ports if port.name not in self._given]

        def group(shapes: Shapes, *fills: Fill) -> Iterator[Case]:
            return (Case(self._made_up(shapes, fill), is_usual=False) for fill in fills)

        if needs_positive and free:
            yield group(shapes, self._positive)
        if any(self._is_narrow(port) for port in free):
            yield group(shapes, *map(self._wide, _INTEGERS))
        if any(port.dtype == "bool" and not _is_mask(port) for port in free):
            yield group(shapes, self._false)
        if (least := self._shapes(0, 0)) and all(map(self._differ_from(least), self.taken)):
            yield group(least, self._plain)

    @staticmethod
    def _differ_from(shapes: Shapes) -> Callable[[Case], bool]:
        return lambda case: any(case.inputs[name].shape != shape for name, shape in shapes.items())

    def _usual_inputs(self) -> Iterator[Arrays]:
        recorded = self._source.examples
        if recorded and not self._given and self._sizes_of(recorded) is not None:
            yield {port.name: recorded[port.name] for port in self._ports}
        tried: list[Shapes] = []
        for shapes in self._usual_shapes():
            largest = max(map(math.prod, shapes.values()), default=0)
            if not tried or (shapes not in tried and largest <= _LARGEST_MADE_UP):
                tried.append(shapes)
                yield self._made_up(shapes, self._plain)
        fills: list[Fill] = [lambda _, shape: np.ones(shape), *map(self._wide, _INTEGERS[3:])]
        for fill in fills:
            if tried and not self.taken:
                yield self._made_up(tried[0], fill)

    def _usual_shapes(self) -> Iterator[Shapes]:
        if not self._ports:
            yield {}
        for pair in _SIZES:
            taken = len(self.taken)
            yield from filter(None, [self._shapes(*pair)])
            if len(self.taken) == taken:
                yield from filter(None, [self._shapes(*pair, is_fitted=True)])

    def _shortfalls(self, sizes: dict[str, int]) -> list[int]:
        known = {axis: sizes[name] for name, axis in self._axes.items()}
        values = (self._program.value_of(margin, known) for margin in self._margins)
        return [value for value in values if dims.is_static(value) and value < 0]  # type: ignore[operator, misc]

    def _fitted(self, sizes: dict[str, int]) -> dict[str, int]:
        """Changes one axis at a time, so that fewer of the library's own checks fail."""
        for name in [name for name in reversed(self._axes) if name not in self._fixed] * 2:
            if not (short := self._shortfalls(sizes)):
                break
            own, near = (
                sizes[name],
                (sizes[name] + n * sign for n in {min(short), max(short)} for sign in (1, -1)),
            )
            options = dict.fromkeys([own, *sizes.values(), *near, *_ROUND_SIZES])
            sizes = min(
                (sizes | {name: n} for n in options if n > 0),
                key=lambda x: len(self._shortfalls(x)),
            )
        return sizes

    def _shapes(self, first: int, others: int, is_fitted: bool = False) -> Shapes | None:
        """None if the export does not hold for them."""
        sizes = dict(self._fixed)
        for port in self._ports:
            for number, axis in enumerate(port.axes):
                if isinstance(axis, Axis):
                    size = max(others if number else first, axis.low, 1)
                    sizes.setdefault(axis.name, min(size, axis.high or size))
        sizes = self._fitted(sizes) if is_fitted else sizes
        shapes = {
            port.name: tuple(sizes[a.name] if isinstance(a, Axis) else a for a in port.axes)
            for port in self._ports
        }
        return shapes if all(c.margin(shapes) >= 0 for c in self._source.conditions) else None

    def _sizes_of(self, arrays: Arrays) -> dict[str, int] | None:
        """The sizes that `arrays` give the named axes, or None if they do not fit."""
        sizes: dict[str, int] = {}
        for port in (port for port in self._ports if port.name in arrays):
            array = arrays[port.name]
            if (array.ndim, array.dtype.name) != (len(port.axes), port.dtype):
                return None
            for axis, size in zip(port.axes, array.shape, strict=True):
                if isinstance(axis, Axis) and not axis.low <= size <= (axis.high or size):
                    return None
                if size != (sizes.setdefault(axis.name, size) if isinstance(axis, Axis) else axis):
                    return None
        return sizes

    def _made_up(self, shapes: Shapes, fill: Fill) -> Arrays:
        return {
            port.name: self._given[port.name]
            if port.name in self._given
            else np.asarray(fill(port, shapes[port.name])).astype(port.dtype)
            for port in self._ports
        }

    def _is_narrow(self, port: Port) -> bool:
        """Whether `_plain` leaves out values that the input may well have."""
        return port.name not in self._highest and port.dtype != "uint8"

    def _plain(self, port: Port, shape: tuple[int, ...]) -> np.ndarray:
        """Values that suit whatever the input means."""
        if port.name in self._highest or port.dtype == "uint8":
            highest = min(self._highest.get(port.name, 255), np.iinfo(port.dtype).max)
            return self._random.integers(highest + 1, size=shape)
        if "float" in port.dtype and not _is_mask(port):
            return (
                self._random.normal(size=shape) if len(shape) > 1 else self._positive(port, shape)
            )
        # Most likely a mask or a length. The last row gets some padding.
        values = np.ones(shape)
        if values.ndim == 2 and len(values) > 1:
            values[-1, 1 + shape[1] // 2 :] = 0
        return values

    def _false(self, port: Port, shape: tuple[int, ...]) -> np.ndarray:
        """Flags that the plain values set, so that each branch on one runs."""
        is_flag = port.dtype == "bool" and not _is_mask(port)
        return np.zeros(shape) if is_flag else self._plain(port, shape)

    def _positive(self, port: Port, shape: tuple[int, ...]) -> np.ndarray:
        is_number = "float" in port.dtype and not _is_mask(port)
        least = (
            0.05 if math.prod(shape) > 1 else 0.8
        )  # one number may be a speed, which sets a size
        return self._random.uniform(least, 1, shape) if is_number else self._plain(port, shape)

    def _wide(self, integers: range) -> Fill:
        def fill(port: Port, shape: tuple[int, ...]) -> np.ndarray:
            if not self._is_narrow(port):
                return self._plain(port, shape)
            if _is_mask(port):  # every row gets some padding
                length = shape[-1] if shape else 1
                return np.broadcast_to(np.arange(length) <= length // 2, shape or (1,)).reshape(
                    shape
                )
            if "float" in port.dtype:
                is_wide = integers[0] < 0
                return self._random.normal(0, 4, shape) if is_wide else self._plain(port, shape)
            if port.dtype == "bool":
                return self._random.integers(2, size=shape)
            lowest = np.iinfo(port.dtype).min
            return self._random.choice([n for n in integers if n >= lowest], shape)

        return fill


def _is_mask(port: Port) -> bool:
    return bool(re.search("mask(?!ed)", port.name.lower()))
