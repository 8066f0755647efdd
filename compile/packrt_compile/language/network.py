"""What a family's description is written in: layers that get their weights by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ..errors import CompileError
from ..ir import joining, layers, nodes
from ..ir.encodings import Encoding
from ..ir.graph import Graph
from ..ir.view import View
from .stored import Stored, spelling

_FLOATS = ("bfloat16", "float16", "float32", "float64")


@dataclass
class Network:
    """The tokens of all sequences are the rows of one matrix."""

    graph: Graph
    weights: Mapping[str, Stored]
    prefix: str  # of the body's names, which a body that was saved alone lacks
    encoding: Encoding | None  # that the user asks for
    cache: View | None = None
    is_long: bool = False
    has_one_rotation: bool = False  # which the cache can then apply
    _layers: int = 0
    _turns: dict[nodes.Rotary, list[View]] = field(default_factory=dict)

    def find(self, name: str) -> Stored | None:
        return self.weights.get(spelling(name, self.weights, self.prefix) or name)

    def weight(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        axis: int = 0,
        least_bits: int = 0,
        is_product: bool = False,
    ) -> View:
        """One tensor, or several that are joined along `axis`.

        A product's matrix gets zeros along its other axis, if its encoding needs a greater depth.
        """
        parts = {name: self._expect(name, shape) for name, shape in shapes.items()}
        first, *others = {part.dtype for part in parts.values()}
        stored = "float32" if others or first == "float64" else first

        shape, names = [*next(iter(shapes.values()))], tuple(shapes)
        shape[axis], added = sum(own[axis] for own in shapes.values()), [(0, 0)] * len(shape)
        if is_product and self.encoding:
            added[1 - axis] = 0, self.encoding.padding(shape[1 - axis])
            shape[1 - axis] += added[1 - axis][1]

        def joined(arrays: list[np.ndarray]) -> np.ndarray:
            whole = np.concatenate(arrays, axis) if arrays[1:] else arrays[0]
            return np.pad(whole, added) if np.any(added) else whole

        def read() -> np.ndarray:
            return joined(
                [_finite(n, x.read().astype(stored, copy=False)) for n, x in parts.items()]
            )

        view = self.graph.program.lazy(names, shape, "float32", read, stored, names, least_bits)
        given = [part.parts for part in parts.values() if part.parts]
        if is_product and not self.encoding and len(given) == len(parts):
            assert isinstance(view.base, nodes.Constant)
            view.base.parts = lambda: joined([make() for make in given])
        return view

    def _expect(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (found := self.find(name)) is None:
            raise CompileError(f"the model's files lack the weights `{name}`")
        if found.shape != shape or found.dtype not in _FLOATS:
            raise CompileError(
                f"expected `{name}` to be floats of the shape {list(shape)}, "
                f"as config.json implies, got {found.dtype}{list(found.shape)}"
            )
        return found

    def linear(
        self, x: View, columns: Mapping[str, int], has_bias: bool, is_transposed: bool = False
    ) -> list[View]:
        """One product for all the named layers. A transposed weight is (inputs, outputs)."""
        self.graph.operation = f"Linear `{'`, `'.join(columns)}`"
        step = -1 if is_transposed else 1
        shapes = {f"{name}.weight": (count, x.shape[1])[::step] for name, count in columns.items()}
        matrix = self.weight(shapes, axis=int(is_transposed), is_product=True)
        result = self.times(x, matrix.permute([1, 0]) if is_transposed else matrix)
        if has_bias:
            biases = self.weight({f"{name}.bias": (count,) for name, count in columns.items()})
            result = self.graph.map("add", result, biases)
        return split(result, [*columns.values()])

    def times(self, x: View, matrix: View) -> View:
        """`matrix` has a row for each column of the result."""
        if added := matrix.shape[1] - x.shape[1]:
            x = joining.pad(self.graph, x, (0, 0), (0, added), 0)
        return layers.multiply(self.graph, x, matrix.permute([1, 0]), 0, is_mostly_one_row=True)

    def norm(
        self, x: View, name: str, epsilon: float, is_centred: bool = False, offset: int = 0
    ) -> View:
        """Along the last axis. A centred one has a bias. `offset` is added to the weights."""
        graph, shape = self.graph, x.shape[-1:]
        graph.operation = f"{'LayerNorm' if is_centred else 'RMSNorm'} `{name}`"
        result = layers.norm(graph, x, [x.rank - 1], epsilon, is_centred)
        gains = self.weight({f"{name}.weight": shape})
        result = graph.map("mul", result, graph.map("add", gains, offset) if offset else gains)
        return (
            graph.map("add", result, self.weight({f"{name}.bias": shape})) if is_centred else result
        )

    def activate(self, x: View, name: str) -> View:
        if name not in layers.ACTIVATIONS:
            raise CompileError(
                f"expected one of the activations {', '.join(layers.ACTIVATIONS)}, got {name}"
            )
        return layers.ACTIVATIONS[name](self.graph, x)

    def add(self, a: View, b: View) -> View:
        return self.graph.map("add", a, b)

    def rows(self, table: View, positions: View, what: str) -> View:
        last = table.shape[0] - 1
        self.graph.check_values(positions, 0, last, (f"expected {what} from 0 to ", last))
        return layers.pick(self.graph, table, 0, positions)

    def positions(self, x: View) -> View:
        return self.graph.add(nodes.Positions, x.shape[:1], "int32", (self.cache,))

    def heads(self, x: View, width: int) -> View:
        if not width or x.shape[1] % width:
            raise CompileError(f"expected heads that divide a width of {x.shape[1]}, got {width}")
        return self.graph.reshape(x, (x.shape[0], x.shape[1] // width, width))

    def rope(self, x: View, rotary: nodes.Rotary) -> View:
        graph = self.graph
        if self.has_one_rotation and rotary.gain == 1:
            operands = x, self.positions(x).insert(1, 1, 1)
            return graph.add(nodes.Rope, x.shape, x.dtype, operands, False, rotary)
        if rotary not in self._turns:
            positions = graph.cast(self.positions(x).insert(1, 1, 1), x.dtype)
            angles = graph.map("mul", positions, np.array(rotary.frequencies, x.dtype))
            turns = (graph.map("mul", graph.map(op, angles), rotary.gain) for op in ("cos", "sin"))
            self._turns[rotary] = [*turns]
        return graph.add(nodes.Rope, x.shape, x.dtype, (x, *self._turns[rotary]), False, None)

    def attend(self, q: View, k: View, v: View, scale: float, window: int | None = None) -> View:
        """Each call takes the next layer of the cache. The result's heads are joined again."""
        graph, self._layers = self.graph, self._layers + 1
        graph.operation = f"Attention `{self._layers - 1}`"
        if q.shape[1] % k.shape[1]:
            raise CompileError(
                f"expected key heads that divide the {q.shape[1]} of queries, got {k.shape[1]}"
            )
        if not scale > 0 or (window is not None and window < 1):
            raise CompileError(
                f"expected a scale and a sliding_window above 0, got {scale} and {window}"
            )
        operands = q, k, v, self.cache
        mixed = graph.add(
            nodes.PagedAttention, q.shape, q.dtype, operands, self._layers - 1, float(scale), window
        )
        return graph.reshape(mixed, (q.shape[0], q.shape[1] * q.shape[2]))


def split(x: View, widths: Sequence[int]) -> list[View]:
    return [x.slice(1, at, n) for at, n in zip(accumulate(widths, initial=0), widths, strict=False)]


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    if not (is_finite := np.isfinite(array)).all():
        raise CompileError(f"expected finite weights in `{name}`, got {array[~is_finite][0]}")
    return array
