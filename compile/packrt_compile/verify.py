"""Runs a new library beside the framework that its model came from."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .errors import CompileError
from .graph import dims, nodes
from .graph.builder import Graph
from .shapes import Axis, Port
from .sources import Arrays, Source
from .targets import runs_here

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]

# Differences that are allowed, as shares of the largest expected value.
_TOLERANCE = 2e-3
_COARSE_TOLERANCE = 0.1  # rounding to 8 or 16 bits turns a last digit's difference into a step
_COARSE = ("int8", "uint8", "float16")
_LARGEST_MADE_UP = 1 << 24  # elements
# Sizes for the first axis and for the others. The second pair fills no tile evenly.
_SIZES = ((1, 64), (2, 37), (2, 9), (1, 224), (1, 1024), (1, 16000), (1, 1))


class Unchecked(Exception):
    """Says why the library could not be compared with its source."""


def compare(
    library: Path,
    graph: Graph,
    weights: Arrays,
    source: Source,
    inputs: list[Port],
    examples: Arrays,
) -> float:
    """The largest difference. Raises `CompileError` if it is too large."""
    run, largest, compared, refusal = _runner(library, graph, weights), 0.0, 0, ""
    is_coarse = any(
        node.dtype in _COARSE and isinstance(node, nodes.Map) and node.op == "cast"
        for node in graph.nodes
    )
    for case in _cases(graph, inputs, source.examples, examples):
        try:
            expected = source.run(case)
        except Exception as error:  # the framework's own, on sizes that the model may not allow
            refusal = str(error).strip().splitlines()[0]
            continue
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in case.items())
        try:
            results = run([case[port.name] for port in inputs])
        except Exception as error:
            raise CompileError(
                f"the library fails where {source.framework} does not, on {shapes}: {error}"
            ) from error
        is_random = any(node.op_type.startswith("Random") for node in source.model.graph.node)
        if is_random and not all(map(np.array_equal, expected, source.run(case))):
            raise Unchecked("it runs, but its results are random")
        for name, got, want in zip(graph.outputs, results, expected, strict=True):
            what = f"wrong result: `{name}` differs from {source.framework}'s on {shapes}"
            largest = max(largest, difference(what, got, want, is_coarse))
        compared += 1
        if compared == 2:
            break
    if not compared:
        raise CompileError(
            f"{source.framework} refuses the inputs that were tried ({refusal}); "
            "give valid ones with --example, or pass --no-check"
        )
    return largest


def difference(what: str, got: np.ndarray, want: np.ndarray, is_coarse: bool) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise CompileError(
            f"{what}: expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}"
        )
    is_exact = want.dtype.kind in "biu" and not is_coarse
    got, want = got.astype("float64"), want.astype("float64")
    with np.errstate(invalid="ignore"):
        gaps = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, abs(got - want))
    # Masks hold the lowest float, which says nothing about the scale.
    scale = abs(want[abs(want) < 1e30]).max(initial=0)
    allowed = 0 if is_exact else (_COARSE_TOLERANCE if is_coarse else _TOLERANCE) * scale + 1e-6
    largest = float(gaps.max(initial=0))
    if not largest <= allowed:
        raise CompileError(f"{what} by {largest:.3g}, where {allowed:.3g} is allowed")
    return largest


def _runner(library: Path, graph: Graph, weights: Arrays) -> Runner:
    machine, is_single = graph.machine, len(graph.outputs) == 1
    if not runs_here(machine):
        raise Unchecked("this machine cannot run code for that processor")
    wrap: Callable[[np.ndarray], Any]
    if machine.is_gpu:
        # TVM's wheels can generate code for a GPU, but not run it.
        try:
            import packrt

            main = packrt.Model(
                packrt.load_module(library), machine.device, weights=weights or None
            )["main"]
        except Exception as error:
            raise Unchecked(f"that needs the packrt package and a device: {error}") from error
        wrap, extra = np.asarray, []
    else:
        main = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
        wrap = tvm.runtime.tensor
        extra = [[wrap(weight) for weight in weights.values()]] if weights else []

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        result = main(*map(wrap, arrays), *extra)
        return [tensor.numpy() for tensor in ([result] if is_single else result)]

    return run


def _cases(graph: Graph, inputs: list[Port], recorded: Arrays, given: Arrays) -> Iterator[Arrays]:
    """The user's examples, the framework's if they still fit, and then made-up ones."""
    if unknown := set(given) - {port.name for port in inputs}:
        raise CompileError(
            f"expected examples for {[port.name for port in inputs]}, got one for {unknown.pop()!r}"
        )
    fixed = _sizes(inputs, given)
    if fixed is None:
        raise CompileError(f"the examples do not fit the inputs {inputs}")
    if recorded and not given and _sizes(inputs, recorded) is not None:
        yield recorded
    random = np.random.default_rng(0)
    tried: list[dict[str, int]] = []
    for first, others in _SIZES:
        sizes = dict(fixed)
        for port in inputs:
            for number, axis in enumerate(port.axes):
                if isinstance(axis, Axis):
                    size = max(others if number else first, axis.low)
                    sizes.setdefault(axis.name, min(size, axis.high or size))
        shapes = {
            p.name: [sizes[a.name] if isinstance(a, Axis) else a for a in p.axes] for p in inputs
        }
        if not tried or (
            sizes not in tried
            and max(map(math.prod, shapes.values()), default=0) <= _LARGEST_MADE_UP
        ):
            tried.append(sizes)
            yield {
                p.name: given[p.name]
                if p.name in given
                else _made_up(graph, p, shapes[p.name], random)
                for p in inputs
            }


def _sizes(inputs: list[Port], arrays: Arrays) -> dict[str, int] | None:
    """The sizes that `arrays` give the named axes, or None if they do not fit."""
    sizes: dict[str, int] = {}
    for port in (port for port in inputs if port.name in arrays):
        array = arrays[port.name]
        if (array.ndim, array.dtype.name) != (len(port.axes), port.dtype):
            return None
        for axis, size in zip(port.axes, array.shape, strict=True):
            if isinstance(axis, Axis) and not axis.low <= size <= (axis.high or size):
                return None
            if size != (sizes.setdefault(axis.name, size) if isinstance(axis, Axis) else axis):
                return None
    return sizes


def _made_up(graph: Graph, port: Port, shape: list[int], random: np.random.Generator) -> np.ndarray:
    if "float" in port.dtype:
        return np.asarray(
            random.uniform(0, 1, shape) if len(shape) < 2 else random.normal(size=shape)
        ).astype(port.dtype)
    checks = [node for node in graph.nodes if isinstance(node, nodes.CheckValues)]
    highs = [
        c.high
        for c in checks
        if dims.is_static(c.high) and getattr(c.operands[0].base, "name", None) == port.name
    ]
    if highs or port.dtype == "uint8":
        return np.asarray(random.integers(min(highs, default=255) + 1, size=shape)).astype(
            port.dtype
        )
    # Most likely a mask or a length. The last row gets some padding.
    values = np.ones(shape, port.dtype)
    if values.ndim == 2 and len(values) > 1:
        values[-1, 1 + shape[1] // 2 :] = 0
    return values
