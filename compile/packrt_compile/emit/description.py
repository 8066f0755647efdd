"""What a library says about itself, as the JSON that its `_metadata` function returns."""

import json
from collections.abc import Mapping
from typing import Any

from ..ir import dims, nodes
from ..ir.graph import Graph
from ..ir.program import Program
from ..targets.machine import Machine

VERSION = 1
_LONGEST_FORMULA = 1000  # terms


def describe(
    program: Program,
    machine: Machine,
    weights: Mapping[str, nodes.Constant],
    replayed: list[str],
    more: dict[str, Any],
) -> str:
    """`more` is for other tools than packrt."""
    on_tensors = [
        function
        for function in program.functions.values()
        if all(port.dtype != nodes.OPAQUE for port in function.inputs)
    ]
    bounds = {name: pair for function in on_tensors for name, pair in function.bounds.items()}
    description = {
        "version": VERSION,
        "target": json.loads(str(machine.target)),
        "device": machine.device.name,
        "architecture": machine.architecture,
        "cpu_features": () if machine.is_emulated else machine.features,
        "axes": {name: {"min": low, "max": high} for name, (low, high) in bounds.items()},
        "functions": {function.name: _signature(function) for function in on_tensors},
        "replayed": replayed,
        "metadata": program.metadata,
    }
    # This is where TVM's tools look for weights. MLC's want the last two fields.
    params = [
        {"name": name, "shape": [w.size], "dtype": w.dtype, "preprocs": [], "pipeline_stages": [0]}
        for name, w in weights.items()
    ]
    # The runtime knows the text by its first key.
    return json.dumps({"packrt": description, **more, "params": params})


def _signature(function: Graph) -> dict[str, object]:
    names = {symbol: name for name, symbol in function.axes.items()}

    def tree(extent: dims.Dim) -> object:
        if dims.is_static(extent) or extent.is_Integer:
            return int(extent)
        return names.get(extent) or [type(extent).__name__, *map(tree, extent.args)]

    def formula(extent: dims.Dim) -> object:
        value = function.program.value_of(extent, {}, _LONGEST_FORMULA)
        return tree(value) if value is not None and dims.symbols_in(value) <= {*names} else None

    def port(name: str, tensor: Any, key: Any) -> dict[str, object]:
        shape = [extent if dims.is_static(extent) else names.get(extent) for extent in tensor.shape]
        found = {"name": name, "dtype": function.declared.get(key, tensor.dtype), "shape": shape}
        if None in shape:
            found["formulas"] = [*map(formula, tensor.shape)]
        return found

    return {
        "inputs": [port(node.name, node, node) for node in function.inputs],
        "outputs": [port(name, view, name) for name, view in function.outputs.items()],
    }
