"""A whole model: its functions, and the constants and sizes that they share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import xxhash

from . import dims, nodes
from .dims import Dim
from .encodings import Encoding
from .graph import Graph
from .nodes import Node
from .view import View

LARGEST_SMALL_CONSTANT = 4096  # bytes
PAGE = 16  # tokens of a KV cache


@dataclass(frozen=True)
class Cache:
    """The KV cache that a language model's layers use."""

    layers: int
    query_heads: int
    key_heads: int
    width: int  # of a head
    rotary: nodes.Rotary | None  # if the cache itself turns the queries and keys
    precision: str | None
    window: int | None  # of the layers that have one
    dtype: str  # of its pages, and of what it takes and gives


@dataclass(frozen=True)
class Scaled:
    """(integers - zero) * scale"""

    integers: View
    scale: float
    zero: int


@dataclass(frozen=True)
class Rounding:
    matrices: View  # (batch..., columns, depth...)
    depth: int
    encoding: Encoding


@dataclass(eq=False)
class Program:
    functions: dict[str, Graph] = field(default_factory=dict)  # those that a user may call
    meanings: dict[sympy.Symbol, str] = field(default_factory=dict)
    definitions: dict[sympy.Symbol, Dim] = field(default_factory=dict)  # of the named sizes
    # While importing: the sizes that a tensor's values give, which may be anything.
    untrusted: set[sympy.Symbol] = field(default_factory=set)
    scaled: dict[Node, Scaled] = field(default_factory=dict)  # floats that were made from bytes
    metadata: dict[str, str] = field(default_factory=dict)  # what the model's file says of itself
    may_round: bool = True  # unless the user has asked for float32 arithmetic by name
    cache: Cache | None = None
    precision: str | None = None  # to which the operands of float32 products are rounded
    rounds_activations: bool = False  # keys and values to 16 bits, and on a CPU others to 8
    # The model's weights that the library holds inexactly, by name.
    rounded: dict[str, Rounding] = field(default_factory=dict)
    # Those that other constants were made from, so that they must stay as they are.
    copied: set[str] = field(default_factory=set)
    # Why a pass did not do something: the model's node, and the reason.
    remarks: list[tuple[str, str]] = field(default_factory=list)
    # What the user must be told.
    notes: list[str] = field(default_factory=list)
    # The inputs and sizes that decide each node's values.
    causes: dict[Node, frozenset[str | sympy.Symbol]] = field(default_factory=dict)
    draws: Iterator[int] = field(default_factory=lambda: itertools.count(1))  # of random numbers
    _digests: dict[int, tuple[bytes, np.ndarray]] = field(default_factory=dict)  # by identity
    _constants: dict[Any, nodes.Constant] = field(default_factory=dict)

    def function(self, name: str) -> Graph:
        self.functions[name] = Graph(self, name)
        return self.functions[name]

    def graphs(self, *names: str) -> list[Graph]:
        """Every function and region once, or all that some run. Each precedes those it runs."""

        def below(graph: Graph) -> Iterator[Graph]:
            yield graph
            for node in (node for node in graph.nodes if isinstance(node, nodes.Control)):
                for inner in node.graphs:
                    yield from below(inner)

        found = (graph for name in names or self.functions for graph in below(self.functions[name]))
        return list(reversed(dict.fromkeys(reversed([*found]))))

    def symbol(self, meaning: str, **assumptions: bool) -> sympy.Symbol:
        symbol = sympy.Symbol(f"n{len(self.meanings)}", integer=True, **assumptions)
        self.meanings[symbol] = meaning
        return symbol

    def value_of(self, size: Dim, known: dict[Dim, Dim], longest: int = 60) -> Dim | None:
        """Without the names that sizes were given, unless that is too long. `known` gains them."""
        for symbol in dims.symbols_in(size) - known.keys():
            if symbol in self.definitions:
                known[symbol] = self.value_of(self.definitions[symbol], known, longest)
        if any(known.get(symbol, 0) is None for symbol in dims.symbols_in(size)):
            return None
        value = dims.substitute(size, known)
        return value if dims.length(value) <= longest else None

    def constant(self, array: np.ndarray, *names: str) -> View:
        is_small = array.nbytes <= LARGEST_SMALL_CONSTANT
        if not is_small and id(array) not in self._digests:
            # Equal weights are stored once, though several functions have brought them.
            content = np.ascontiguousarray(array).reshape(-1).view("uint8").data
            self._digests[id(array)] = xxhash.xxh3_128_digest(content), array
        key, dtype = array.tobytes() if is_small else self._digests[id(array)][0], array.dtype.name
        view = self.lazy(key, array.shape, dtype, lambda: array, dtype)
        assert isinstance(view.base, nodes.Constant)
        view.base.names += tuple(name for name in names if name not in view.base.names)
        return view

    def lazy(
        self, key: Any, shape: Any, dtype: str, read: Callable[[], np.ndarray], *settings: Any
    ) -> View:
        """A constant that is made only when it is needed. One with the same `key` is shared."""
        if (key := (key, tuple(shape), dtype)) not in self._constants:
            self._constants[key] = nodes.Constant(key[1], dtype, (), read, *settings or [dtype])
        return View.dense(self._constants[key])

    def remark(self, node: Node, reason: str) -> None:
        self.remarks.append((node.operation, reason))
