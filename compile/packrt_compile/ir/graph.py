"""A function or a region, and how to build one. A node that exists already is used again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import sympy

from ..errors import CompileError, SizeError
from . import dims, nodes
from .dims import Dim, Shape
from .nodes import Message, Node
from .view import View, merged_axes

if TYPE_CHECKING:
    from .program import Program
    from .stages import Stage

Operand: TypeAlias = Any  # a View, an array, a number or a Dim

_GIVE_BOOL = {"equal", "less", "less_equal", "is_nan"}
_MOST_ELEMENTS = 1 << 56
_LONGEST_SIZE = 20  # terms and operations
_LARGEST_EAGER = 1024  # elements of a constant that is made from another at once


class Graph:
    """A region may also read the nodes and sizes of the graphs around it."""

    def __init__(
        self, program: Program, name: str, outer: Graph | None = None, repeats: bool = False
    ) -> None:
        self.program, self.name, self.outer, self.repeats = program, name, outer, repeats
        self.nodes: list[Node] = []
        self.inputs: list[nodes.Input] = []
        self.outputs: dict[str, View] = {}
        self.axes: dict[str, sympy.Symbol] = {}
        self.bounds: dict[str, tuple[int, int | None]] = {}
        self.sizes: Shape = ()  # which it reports to the node that runs it
        # The nodes that reach memory, in order, each with the stages that write it.
        self.plan: dict[Node, list[Stage]] = {}
        self.needed: dict[Node, View] = {}  # bools in a node's shape, if some of it may be skipped
        self.operation: str = outer.operation if outer else ""  # what is being added
        self.claimed: set[Node] = set()  # the buffers that it has taken
        self.declared: dict[str | Node, str] = {}  # the types of outputs and inputs that are bits
        self._existing: dict[Any, Node] = {}
        self._given: set[Node] = set()

    def restart(self) -> list[Node]:
        """Gives up its nodes, so that a pass can add them or others again."""
        old, self.nodes, self._existing = self.nodes, [], {}
        return old

    def adopt(self, node: Node) -> Node:
        found = self._existing.setdefault(node.key(), node)
        if isinstance(node, nodes.Binding) and node.settings() != found.settings():
            found = node  # its symbols need their values too
        if found is node:
            self.nodes.append(node)
            causes = self.program.causes
            causes.setdefault(node, frozenset().union(*map(self._causes, node.operands)))
        return found

    def has(self, node: Node) -> bool:
        return self._existing.get(node.key()) is node

    def add(self, kind: type[Node], shape: Sequence[Dim], dtype: str, *fields: Any) -> View:
        node = kind(tuple(map(dims.tidy, shape)), dtype, *fields, operation=self.operation)
        for extents in (node.shape, *(view.shape for view in node.operands)):
            self.expect_countable(extents)
        return View.dense(self.adopt(node))

    def expect_countable(self, shape: Sequence[Dim]) -> None:
        """A product of sizes that wrapped round would pass every other check."""
        if self.program.untrusted.isdisjoint(dims.symbols_in(*shape)):
            return
        room: Dim = _MOST_ELEMENTS // max(dims.product(filter(dims.is_static, shape)), 1)
        *others, last = sorted((n for n in shape if not dims.is_static(n)), key=str)
        for extent in others:
            room = dims.FloorDiv(room, dims.maximum(extent, 1))
        extents = [part for extent in shape for part in (" x ", extent)][1:]
        self.require(room - last, ("expected a tensor that memory could hold, got ", *extents))

    def input(self, name: str, shape: Sequence[Dim], dtype: str) -> View:
        view = self.add(nodes.Input, shape, dtype, (), name)
        assert isinstance(view.base, nodes.Input)
        self.inputs.append(view.base)
        self.program.causes[view.base] = frozenset([f"input `{name}`"])
        return view

    def axis(self, name: str, meaning: str, low: int = 1, high: int | None = None) -> sympy.Symbol:
        """A size of the inputs, whose bounds are checked. All else takes the lower for granted."""
        if name not in self.axes:
            # Functions that share an axis can share kernels.
            others = (
                g for g in self.program.functions.values() if g.bounds.get(name) == (low, high)
            )
            size = next(
                (g.axes[name] for g in others if self.program.meanings[g.axes[name]] == meaning),
                None,
            )
            size = size or self.program.symbol(
                meaning, **{"positive" if low else "nonnegative": True}
            )
            self.axes[name], self.bounds[name] = size, (low, high)
            for margin, words, bound in (
                (size - low, "least", low),
                ((high or 0) - size, "most", high),
            ):
                message = f"{meaning}: expected at {words} {bound}, got ", size
                if bound:
                    self.add(nodes.Require, (), "bool", (), margin, message)
        return self.axes[name]

    def substitute(self, old: Node, new: Node) -> None:
        """Before any pass. `new` has no operands, and becomes the first node."""
        self.nodes = [new, *(node for node in self.nodes if node not in (old, new))]
        for node in (node for graph in self.program.graphs() for node in graph.nodes):
            node.operands = tuple(
                replace(v, base=new) if v.base is old else v for v in node.operands
            )

    def output(self, name: str, view: View) -> None:
        """The caller gets a tensor of its own."""
        view = view if view.dtype == nodes.OPAQUE else self.owned(view)
        while view.base in self._given and view.size != 0 and view.dtype != nodes.OPAQUE:
            view = self.copy(view)
        self.outputs[name] = view
        self._given.add(view.base)

    def constant(self, array: np.ndarray) -> View:
        return self.program.constant(array)

    def count(self, extent: Dim, start: Dim = 0, step: Dim = 1) -> View:
        return View(self.add(nodes.Counter, (), "int64", ()).base, (extent,), (step,), start)

    def lift(self, operand: Operand, dtype: str) -> View:
        """A view of anything. Only plain numbers and sizes take on `dtype`."""
        if isinstance(operand, View):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if isinstance(operand, sympy.Expr):
            return self.cast(self.count(1, operand).permute([]), dtype)
        assert "float" in dtype or operand % 1 == 0, f"{dtype} cannot hold {operand}"
        with np.errstate(over="ignore"):
            return self.constant(np.array(operand, dtype))

    def positions(self, shape: Sequence[Dim], axis: int) -> View:
        """Each element's index along one axis."""
        return self.count(shape[axis]).insert(1, *[1] * (len(shape) - axis - 1)).broadcast(shape)

    def require(self, margin: Dim, message: Message) -> None:
        """Makes sure, now or in each call, that `margin` is zero or more."""
        known, margin = dims.is_nonnegative(margin), dims.tidy(margin)
        if known is False:
            raise SizeError("".join(map(self._in_words, message)))
        if known is None:
            message = (f"{self._meaning(margin)}: ", *message, f" (in {self.operation})")
            self.add(nodes.Require, (), "bool", (), margin, message)

    def short(self, size: Dim, least: int | None = None) -> Dim:
        """The same size, under a name if it is long, or does not show that it is `least` or more.

        Each layer's sizes are made of those before it, and would soon be too long to work with.
        """
        size = dims.tidy(size)
        named = self._existing.get((nodes.NameSize, size))
        if isinstance(named, nodes.NameSize):
            return self.short(named.symbols[0], least)
        is_plain = least is None or dims.is_nonnegative(size - least)
        if dims.is_static(size) or (is_plain and dims.length(size) <= _LONGEST_SIZE):
            return size
        sign = {
            name: True
            for name, low in (("positive", 1), ("nonnegative", 0))
            if (least is not None and least >= low) or dims.is_nonnegative(size - low)
        }
        symbol = self.program.symbol(self._meaning(size), **sign)
        if not self.program.untrusted.isdisjoint(dims.symbols_in(size)):
            self.program.untrusted.add(symbol)
        self.add(nodes.NameSize, (), "bool", (), (symbol,), size)
        self.program.definitions[symbol] = size
        return symbol

    def _in_words(self, part: str | Dim) -> str:
        if not isinstance(part, sympy.Expr):
            return str(part)
        names = {
            size: name for g in self.program.functions.values() for name, size in g.axes.items()
        }
        return str(
            part.xreplace({n: sympy.Symbol(names.get(n, "size")) for n in part.free_symbols})
        )

    def _meaning(self, size: Dim) -> str:
        meanings = (self.program.meanings[symbol] for symbol in dims.symbols_in(size))
        return " and ".join(sorted({part for text in meanings for part in text.split(" and ")}))

    def equate(self, a: Dim, b: Dim) -> Dim:
        """Makes sure that two sizes are equal, and gives the simpler."""
        if a == b:
            return a
        a, b = sorted((a, b), key=lambda dim: (not dims.is_static(dim), len(str(dim)), str(dim)))
        if isinstance(b, sympy.Min) and len(b.args) == 2 and a in b.args:
            [limit] = (dims.tidy(part) for part in b.args if part != a)
            self.require(limit - a, ("expected at most ", limit, ", got ", a))
        else:
            for margin in (a - b, b - a):
                self.require(margin, ("expected equal sizes, got ", a, " and ", b))
        return a

    def common_shape(self, *shapes: Sequence[Dim]) -> Shape:
        """NumPy's broadcasting, in which a size that varies is not taken for 1."""
        common: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, extent in enumerate(shape, len(common) - len(shape)):
                if extent != 1:
                    so_far = common[axis]
                    common[axis] = extent if so_far == 1 else self.equate(so_far, extent)
        return tuple(common)

    def map(self, op: str, *operands: Operand, dtype: str | None = None) -> View:
        typed = operands[1:] if op == "where" else operands
        like = next((str(x.dtype) for x in typed if isinstance(x, View | np.ndarray)), dtype)
        assert like is not None
        views = [self.lift(operand, like) for operand in operands]
        shape = self.common_shape(*(view.shape for view in views))
        views = [view.broadcast(shape) for view in views]
        # The result is stored like its main operand, so channels that are last stay last.
        order = [axis for axis in max(views, key=_weight).stored_order() if shape[axis] != 1]
        stored = tuple(view.permute(order) for view in views)
        dtype = dtype or ("bool" if op in _GIVE_BOOL else like)
        return restore(self.add(nodes.Map, stored[0].shape, dtype, stored, op), order, shape)

    def cast(self, view: View, dtype: str) -> View:
        if view.dtype == dtype:
            return view
        # Narrow integers stay narrow in the library. Floats do if a pass finds an encoding.
        base = view.base
        if not isinstance(base, nodes.Constant) or not (base.size == 1 or "float" in base.dtype):
            return self.map("cast", view, dtype=dtype)
        if base.size <= _LARGEST_EAGER and not base.names:
            return replace(view, base=self.constant(base.array.astype(dtype)).base)
        if np.can_cast(base.dtype, dtype):
            cast = self.program.lazy(base, base.shape, dtype, base.read, base.stored, base.names)
        else:
            self.program.copied.update(base.names)
            cast = self.program.lazy(base, base.shape, dtype, lambda: base.array.astype(dtype))
        return replace(view, base=cast.base)

    def cast_stored(self, view: View, dtype: str) -> View:
        """Converts the view's base, since a view of windows has each element several times."""
        if view.dtype == dtype:
            return view
        return replace(view, base=self.cast(View.dense(view.base, (view.base.size,)), dtype).base)

    def clamp(self, view: View, low: Operand, high: Operand) -> View:
        return self.map("min", self.map("max", view, low), high)

    def reduce(self, op: str, axes: Sequence[int], *factors: View, dtype: str = "") -> View:
        """Combines the product of `factors` over `axes`, which are kept with an extent of 1."""
        dtype, shape = (
            dtype or factors[0].dtype,
            self.common_shape(*(view.shape for view in factors)),
        )
        views = [view.broadcast(shape) for view in factors]
        order, axes = views[0].stored_order(), [axis % len(shape) for axis in axes]
        kept = [axis for axis in order if axis not in axes and shape[axis] != 1]
        runs = merged_axes(views, [axis for axis in order if axis in axes])
        extents = [extent for extent, _ in runs]
        stored = tuple(
            view.permute(kept).splice(len(kept), extents, [strides[i] for _, strides in runs], 0)
            for i, view in enumerate(views)
        )
        result = self.add(nodes.Reduce, [shape[axis] for axis in kept], dtype, stored, op)
        return restore(result, kept, [n if a in kept else 1 for a, n in enumerate(shape)])

    def assemble(
        self, shape: Sequence[Dim], order: Sequence[int], pieces: Sequence[tuple[View, Any]]
    ) -> View:
        """A tensor stored in `order`, from pieces and functions that find each one's place."""
        dtype = pieces[0][0].dtype
        stored = Node(tuple(shape[axis] for axis in order), dtype, ())
        whole, sources, places = restore(View.dense(stored), order, shape), [], []
        for source, locate in pieces:
            place = locate(whole)
            if place.size == 0:
                continue
            source = source.broadcast(place.shape)
            # Walking in the source's order lets the kernel that makes it write here directly.
            walk = (source if any(source.strides) else place).stored_order()
            walk = [axis for axis in walk if place.shape[axis] != 1]
            sources.append(source.permute(walk))
            places.append((place.permute(walk).strides, place.offset))
        node = self.add(nodes.Assemble, stored.shape, dtype, tuple(sources), tuple(places)).base
        return replace(whole, base=node)

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        order = range(view.rank) if order is None else order
        stored, base = view.permute(order), view.base
        if not (is_known(stored) and isinstance(base, nodes.Constant) and view.size <= base.size):
            return self.assemble(view.shape, order, [(view, lambda whole: whole)])
        self.program.copied.update(base.names)
        if view.size <= _LARGEST_EAGER:
            copy = self.constant(as_array(stored).astype(view.dtype, order="C"))
        else:
            copy = self.program.lazy(
                stored, stored.shape, view.dtype, lambda: as_array(stored).copy(), base.stored
            )
        return restore(copy, order, view.shape)

    def whole(self, view: View) -> View:
        """The same elements, as all of a node that is in memory."""
        is_stored = view.is_whole and not isinstance(view.base, nodes.Counter)
        return view if is_stored else self.copy(view)

    def owned(self, view: View) -> View:
        """The same again, as all of a node that this graph computes."""
        view = self.whole(view)
        if self.has(view.base) and not isinstance(view.base, nodes.Input):
            return view
        return self.assemble(view.shape, range(view.rank), [(view, lambda whole: whole)])

    def reshape(self, view: View, shape: Sequence[Dim]) -> View:
        shape = tuple(map(dims.tidy, shape))
        for extents in (view.shape, shape):
            self.expect_countable(extents)
        self.equate(view.size, dims.product(shape))
        return view.reshape(shape) or View.dense(self.copy(view).base, shape)

    def read_sizes(self, view: View) -> list[Dim]:
        """The elements of an integer tensor of a fixed size, as symbols."""
        if not dims.is_static(view.size):
            raise CompileError("the number of axes depends on the inputs")
        if not view.size:
            return []
        operands = (self.whole(self.cast(view, "int64")),)
        if (key := (nodes.ReadSizes, operands)) not in self._existing:
            meaning = f"a size that comes from {self.origin(view)}"
            symbols = tuple(self.program.symbol(meaning) for _ in range(view.size))
            self.program.untrusted.update(symbols)
            self.add(nodes.ReadSizes, (), "bool", operands, symbols)
        node = self._existing[key]
        assert isinstance(node, nodes.ReadSizes)
        return list(node.symbols)

    def check_values(self, view: View, low: Dim, high: Dim, expected: Message) -> None:
        if isinstance(view.base, nodes.Constant) and dims.is_static(low) and dims.is_static(high):
            array = view.base.array
            if not array.size or (low <= array.min() and array.max() <= high):
                return
        distinct = view.permute([axis for axis in range(view.rank) if view.strides[axis] != 0])
        if view.size != 0:
            message = (f"{self.origin(view)}: ", *expected, f" in {self.operation}, got ")
            self.add(nodes.CheckValues, (), "bool", (distinct,), low, high, message)

    def origin(self, view: View) -> str:
        """The inputs that decide a tensor's values, in words."""
        causes = self._causes(view)
        names = [cause for cause in causes if isinstance(cause, str)]
        words = names or [self.program.meanings[size] for size in causes]
        return " and ".join(sorted(words)) or "the model"

    def _causes(self, view: View) -> frozenset[str | sympy.Symbol]:
        sizes = dims.symbols_in(*view.shape, view.offset)
        return self.program.causes.get(view.base, frozenset()) | sizes

    def captured(self) -> list[Node]:
        """The nodes of outer graphs that it reads."""
        read = [*(base for node in self.nodes for base in reads(node))]
        read += (view.base for view in self.outputs.values())
        own = set(self.nodes)
        outer = (node for node in dict.fromkeys(read) if node not in own)
        return [node for node in outer if not isinstance(node, nodes.Constant | nodes.Counter)]


def reads(node: Node) -> Iterator[Node]:
    yield from (view.base for view in node.operands)
    for graph in node.graphs if isinstance(node, nodes.Control) else ():
        yield from graph.captured() if graph.outer else ()


def is_inlined(node: Node) -> bool:
    """Whether a kernel has its elements without a tensor."""
    return isinstance(node, nodes.Counter) or (isinstance(node, nodes.Constant) and node.size == 1)


def is_known(view: View) -> bool:
    """Whether the elements are known while compiling."""
    sizes = dims.symbols_in(*view.shape, *view.strides, view.offset)
    return isinstance(view.base, nodes.Constant) and not sizes


def as_array(view: View, elements: np.ndarray | None = None) -> np.ndarray:
    """Those of a view that is known, as they are stored; or the same places in other `elements`."""
    assert isinstance(view.base, nodes.Constant)
    flat = np.ascontiguousarray(view.base.read() if elements is None else elements).reshape(-1)
    # NumPy's strides know only its own types.
    bits, strides = (
        flat.view(f"{'V' if flat.dtype.names else 'u'}{flat.itemsize}"),
        [n * flat.itemsize for n in view.strides],
    )
    return np.lib.stride_tricks.as_strided(bits[view.offset :], view.shape, strides).view(
        flat.dtype
    )


def _weight(view: View) -> tuple[int, bool]:
    return sum(stride != 0 for stride in view.strides), not isinstance(view.base, nodes.Constant)


def restore(stored: View, order: Sequence[int], shape: Sequence[Dim]) -> View:
    """Undoes `permute(order)`."""
    strides = dict(zip(order, stored.strides, strict=True))
    return View(stored.base, tuple(shape), tuple(strides.get(a, 0) for a in range(len(shape))))
