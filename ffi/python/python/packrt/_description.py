"""What a library from packrt-compile says of itself, beyond a function's signature."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._native import Model
from ._values import InputError

Operations = Mapping[str, Callable[..., Any]]

OPERATIONS: Operations = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: math.prod([base] * power),
    "Min": min,
    "Max": max,
    "FloorDiv": lambda top, bottom: top // bottom if bottom != 0 else 0,
    "IfNegative": lambda tested, negative, otherwise: negative if tested < 0 else otherwise,
}


def description(model: Model) -> dict[str, Any]:
    """It is empty for a library from another compiler."""
    return dict(json.loads(model["_metadata"]()).get("packrt", {})) if "_metadata" in model else {}


@dataclass(frozen=True)
class Ports:
    """The inputs and outputs of a function, for frameworks that plan a call before they make it."""

    function: str
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]

    @staticmethod
    def of(model: Model, function: str) -> "Ports":
        model.signature(function)
        if not (ports := description(model).get("functions", {}).get(function)):
            raise ValueError(
                f"wrap: expected a library from packrt-compile, which gives the shapes of "
                f"`{function}`, got {model}"
            )
        return Ports(function, ports["inputs"], ports["outputs"])

    def in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [port["name"] for port in self.inputs]
        if len(args) > len(names) or set(named) != set(names[len(args) :]):
            raise InputError(
                f"{self.function}: expected the inputs {names}, got {len(args)} and {[*named]}"
            )
        return [*args, *[named[name] for name in names[len(args) :]]]

    def output_shapes(
        self, shapes: Sequence[Sequence[Any]], operations: Operations = OPERATIONS
    ) -> list[list[Any]]:
        """A size that depends on the inputs' values is None."""
        sizes: dict[str, Any] = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(port["shape"]):
                raise InputError(
                    f"input `{port['name']}`: expected the axes {port['shape']}, got {[*shape]}"
                )
            sizes |= {a: n for a, n in zip(port["shape"], shape, strict=True) if isinstance(a, str)}

        def value(formula: Any) -> Any:
            if isinstance(formula, list):
                return operations[formula[0]](*map(value, formula[1:]))
            return sizes.get(formula) if isinstance(formula, str) else formula

        return [[*map(value, port.get("formulas", port["shape"]))] for port in self.outputs]
