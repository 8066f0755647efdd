"""A model's inputs and outputs, and what `--shape` and `--constant` say about them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from .errors import CompileError

Bounds: TypeAlias = int | tuple[int, int | None]
# An axis's name with its size or bounds, or an input's name with all its axes.
Shapes: TypeAlias = Mapping[str, Bounds | list[int | str]]


@dataclass(frozen=True)
class Axis:
    """An axis whose size may differ from call to call."""

    name: str
    low: int = 1
    high: int | None = None

    def __str__(self) -> str:
        is_free = (self.low, self.high) == (1, None)
        return self.name if is_free else f"{self.name}={self.low}:{self.high or ''}"


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    axes: tuple[int | Axis, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.axes))}]"


def parse(text: str) -> tuple[str, Bounds | list[int | str]]:
    """Reads `batch=1`, `length=1:512`, `length=:512` or `image=batch,3,224,224`."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    value = value.strip("[]() ")
    if name and value.isdecimal():
        return name, int(value)
    if name and (bounds := re.fullmatch(r"(\d*)\s*(?::|\.\.|-)\s*(\d*)", value)):
        return name, (int(bounds[1] or 1), int(bounds[2]) if bounds[2] else None)
    parts = [
        part.strip() for part in re.split(r",|(?<=\d)\s*[xX]|[xX](?=\s*\d)", value.rstrip(","))
    ]
    if name and all(part.isdecimal() or part.isidentifier() for part in parts):
        return name, [int(part) if part.isdecimal() else part for part in parts]
    raise CompileError(f"expected AXIS=SIZE, AXIS=LOW:HIGH or INPUT=SIZE,SIZE,..., got {text!r}")


def constant_for(port: Port, value: Any) -> np.ndarray:
    """One number fills a fixed shape."""
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        array = given.astype(port.dtype) if given.dtype.kind in "biuf" else None
    if array is None or not np.allclose(
        array, given, 1e-2 * ("float" in port.dtype), 0, equal_nan=True
    ):
        raise CompileError(f"expected a constant of {port.dtype} for `{port.name}`, got {value!r}")
    sizes = [axis if isinstance(axis, int) else None for axis in port.axes]
    if array.size == 1 and array.ndim != len(sizes):
        return np.full([1 if size is None else size for size in sizes], array.item(), port.dtype)
    if array.ndim != len(sizes) or any(
        a not in (None, b) for a, b in zip(sizes, array.shape, strict=True)
    ):
        raise CompileError(
            f"expected a constant of the shape {sizes} for `{port.name}`, got {[*array.shape]}"
        )
    return array


def constrain_all(functions: Mapping[str, list[Port]], shapes: Shapes) -> dict[str, list[Port]]:
    """A name counts for each function that has it."""
    rest = iter(constrain([port for ports in functions.values() for port in ports], shapes))
    return {name: [next(rest) for _ in ports] for name, ports in functions.items()}


def constrain(ports: list[Port], shapes: Shapes) -> list[Port]:
    inputs = {port.name for port in ports}
    ports = [_reshaped(port, shapes[port.name]) if port.name in shapes else port for port in ports]
    axes = {axis.name for port in ports for axis in port.axes if isinstance(axis, Axis)}
    if unknown := sorted(set(shapes) - inputs - axes):
        raise CompileError(
            f"expected a shape for one of the axes {sorted(axes)} or the inputs {sorted(inputs)}, "
            f"got one for {unknown[0]!r}"
        )

    def bounded(axis: int | Axis) -> int | Axis:
        if isinstance(axis, int) or axis.name not in shapes or axis.name in inputs:
            return axis
        given = shapes[axis.name]
        if isinstance(given, int) and given >= 0:
            return given
        if (
            not isinstance(given, tuple)
            or given[0] < 0
            or (given[1] is not None and given[1] < given[0])
        ):
            raise CompileError(f"expected a size or rising bounds for `{axis.name}`, got {given}")
        return given[0] if given[0] == given[1] else Axis(axis.name, *given)

    return [replace(port, axes=tuple(map(bounded, port.axes))) for port in ports]


def _reshaped(port: Port, given: Bounds | list[int | str]) -> Port:
    sizes = [given] if isinstance(given, int) else list(given)
    if len(sizes) != len(port.axes):
        raise CompileError(f"expected {len(port.axes)} axes for `{port.name}`, got {sizes}")
    axes = tuple(size if isinstance(size, int) else Axis(str(size)) for size in sizes)
    for number, (old, new) in enumerate(zip(port.axes, axes, strict=True)):
        if isinstance(old, int) and old != new:
            raise CompileError(
                f"the model fixes axis {number} of `{port.name}` at {old}, got {sizes[number]}"
            )
    return replace(port, axes=axes)
