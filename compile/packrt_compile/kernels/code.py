"""A small builder of TVM's loop programs."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import sympy
import tvm
from tvm import ir, tirx

from ..device_code import DeviceKernel
from ..ir import dims, nodes
from ..ir.dims import Dim
from ..ir.nodes import Node
from ..ir.view import View, merged_axes
from ..targets.machine import Machine

Expr: TypeAlias = Any  # one of TVM's expressions
Index: TypeAlias = Any  # an int, or an int64 expression
Cursor: TypeAlias = dict[View, Index]  # where each view has got to

WORTH_THREADS = 8192  # elements
_STACK_ELEMENTS = 4096
_SLOTS = 64  # a multiple of the usual numbers of tasks
_ALONE = """define linkonce_odr hidden i64 @packrt_alone(i64 %given) alwaysinline {
  %same = call i64 asm "", "=r,0"(i64 %given) memory(none) nounwind
  ret i64 %same
}"""


def index(value: Index) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def quotient(a: Index, b: Index) -> Index:
    """For operands that are not negative."""
    return (
        a // b if isinstance(a, int) and isinstance(b, int) else tirx.truncdiv(index(a), index(b))
    )


def ceiling(a: Index, b: Index) -> Index:
    return quotient(a + b - 1, b)


def least(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Min(index(a), index(b))


def greatest(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Max(index(a), index(b))


def lanes_of(value: Expr) -> int:
    return int(tvm.DataType(value.ty.dtype).lanes)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).split("x")[0]


def convert(value: Expr, dtype: str) -> Expr:
    is_same = element_type(value) == dtype
    return value if is_same else tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def spread(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def ramp(start: Index, lanes: int, stride: Index = 1) -> Expr:
    if lanes == 1 or (isinstance(stride, int) and stride == 0):
        return index(start)
    return tirx.Ramp(index(start), index(stride), lanes)


def tensor_type(dtype: str) -> str:
    """TVM's generator crashes on a tensor of bfloat16. On a CPU, such a value stays as its bits."""
    return "uint16" if dtype == "bfloat16" else dtype


def stored_type(dtype: str) -> str:
    """It cannot load or store vectors of bool."""
    return "int8" if dtype == "bool" else tensor_type(dtype)


def translate(dim: Dim, atom: Callable[[Dim], Expr]) -> Index:
    """A polynomial, given a translation of the things that it is made of."""
    if isinstance(dim, int) or dim.is_Integer:
        return int(dim)
    if dim.is_Add or dim.is_Mul:
        parts = [translate(part, atom) for part in dim.args]
        return sum(parts) if dim.is_Add else math.prod(parts)
    if dim.is_Pow:
        return math.prod([translate(dim.base, atom)] * int(dim.exp))
    return atom(dim)


class Code:
    """One kernel for the host. Its parameters are the nodes and sizes that it turns out to use."""

    uses_llvm = True  # and with it the C library, whose functions take one number at a time

    def __init__(self, machine: Machine, sized: Container[Node] = (), name: str = "") -> None:
        """The kernel checks the length of each node in `sized`, and trusts the others'."""
        self.machine, self._sized, self.name = machine, sized, name
        self.lanes = machine.vectors.lanes
        self.own_functions: dict[str, Callable[..., Expr]] = {}  # of float32, for the device's
        self.launched: list[DeviceKernel] = []
        self._scope, self._is_host_side = "global", not machine.device.shares_memory
        self.parameters: dict[Node, Expr] = {}
        self.sizes: dict[sympy.Expr, Expr] = {}
        self._buffers: dict[Node, Expr] = {}
        self._imported: set[str] = set()
        self._blocks: list[list[Any]] = [[]]

    def finish(self, result: Node | None, tensors: Sequence[Node], sizes: Sequence[Dim]) -> Any:
        """The function, which takes at least what it uses, and then the result."""
        for node in (*tensors, *filter(None, [result])):
            self.buffer(node)
        last = [self.parameters[result]] if result else []
        return self.function([*map(self.parameters.get, tensors), *map(self.size, sizes), *last])

    def function(self, parameters: list[Expr]) -> Any:
        attributes = {"tirx.noalias": True, "tirx.is_scheduled": True}
        if self._is_host_side:
            attributes["tirx.is_host_func"] = True
        return tirx.PrimFunc(parameters, sequence(self._blocks[0])).with_attr(attributes)

    def size(self, dim: Dim) -> Index:
        return translate(dim, lambda atom: self.sizes.setdefault(atom, tirx.Var("size", "int64")))

    def buffer(self, node: Node) -> Expr:
        if node not in self._buffers:
            length = index(node.size) if node in self._sized else tirx.Var("length", "int64")
            buffer = self.parameters[node] = tirx.decl_buffer(
                (length,), tensor_type(node.dtype), "tensor"
            )
            if node.dtype == "bool":
                buffer = tirx.decl_buffer((length,), stored_type("bool"), "bytes")
                self._blocks[0].insert(0, tirx.DeclBuffer(buffer, data=self.parameters[node].data))
            self._buffers[node] = buffer
        return self._buffers[node]

    def read(self, node: Node, at: Index) -> Expr:
        """`at` may be a vector of offsets."""
        if isinstance(node, nodes.Counter):
            return index(at)
        if isinstance(node, nodes.Constant) and node.size == 1:
            if node.dtype == "bfloat16" and self.uses_llvm:
                return constant(node.array.view("uint16").item(), "uint16")
            return constant(node.array.item(), node.dtype)
        stored = tirx.BufferLoad(self.buffer(node), [index(at)])
        return stored if node.dtype == "bfloat16" else convert(stored, node.dtype)

    def read_unchecked(self, node: Node, at: Index) -> Expr:
        """At an offset from a tensor's values. A GPU learns of a bad one only at the call's end."""
        return self.read(node, at)

    def if_inside(self, at: Index, size: Index) -> Any:
        """Guards a write at such an offset."""
        return nullcontext()

    def widen(self) -> None:
        """Says that the kernel's integers may need all their 64 bits."""

    def quick_quotient(self, a: Expr, b: Expr) -> Expr:
        """Of floats, to within two steps. The divisor is from 1 to 2^126."""
        return tirx.Div(a, b)

    def side_by_side(self) -> Any:
        """Says that no parallel loop in it depends on another."""
        return nullcontext()

    def write(self, node: Node, at: Index, value: Expr) -> None:
        self.store(self.buffer(node), at, convert(value, stored_type(node.dtype)))

    def store(self, buffer: Expr, at: Index, value: Expr) -> None:
        self.add(tirx.BufferStore(buffer, spread(value, lanes_of(index(at))), [index(at)]))

    def import_llvm(self, assembly: str) -> None:
        """Functions for the kernel to call."""
        if assembly not in self._imported:
            self._imported.add(assembly)
            text = ir.StringImm(assembly)
            self._blocks[0].insert(
                0, tirx.AttrStmt(0, "pragma_import_llvm", text, tirx.Evaluate(0))
            )

    def prefetch(self, buffer: Expr, at: Index) -> None:
        address = tirx.address_of(tirx.BufferLoad(buffer, [index(at)]))
        for_reading, second_level, data = 0, 2, 1
        call = tirx.call_intrin("void", "tirx.prefetch", address, for_reading, second_level, data)
        self.add(tirx.Evaluate(call))

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Index, is_link: bool = False) -> Index:
        """A link is one of a chain of any length, in which each may use those before it twice."""
        if isinstance(value, int | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        variable, dtype, lanes = tirx.Var("v", value.ty), element_type(value), lanes_of(value)
        if (is_link or "float" not in dtype) and self.uses_llvm:
            # TVM writes out each value that it can see through, and reasons about it: for hours on
            # a chain, and wrongly on vectors of bool. LLVM removes this detour through memory.
            cell = self.scratch(lanes, stored_type(dtype))
            self.store(cell, ramp(0, lanes), convert(value, stored_type(dtype)))
            value = convert(tirx.BufferLoad(cell, [ramp(0, lanes)]), dtype)
        self.add(tirx.Bind(variable, value))
        return variable

    def split(self, position: Index, inner: Index) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        if isinstance(inner, int) and inner == 1:
            return position, 0
        outer = self.let(quotient(position, greatest(inner, 1)))
        return outer, self.let(position - outer * inner)

    def scratch(self, length: Index, dtype: str, stays_in_memory: bool = False) -> Expr:
        """Small ones are on the stack, and in registers if all their indices are constants."""
        is_small = isinstance(length, int) and length <= _STACK_ELEMENTS
        shape = (index(greatest(length, 1)),)
        buffer = tirx.decl_buffer(shape, dtype, "scratch", scope=self._scope)
        flags = ["disable_lower_builtin"] * is_small
        flags += ["tirx.volatile"] * stays_in_memory
        self.add(tirx.AllocBuffer(buffer, dict.fromkeys(flags, constant(True, "bool"))))
        return buffer

    def unforeseen(self, value: Index) -> Index:
        """The same number, of which a CPU's compiler then knows nothing."""
        cell = self.scratch(1, "int64", stays_in_memory=True)
        self.store(cell, 0, index(value))
        return self.let(tirx.BufferLoad(cell, [index(0)]))

    def alone(self, value: Index) -> Index:
        """The same number. LLVM then leaves the loads at it alone, and makes no slow gather."""
        if not self.uses_llvm:
            return self.let(value)
        self.import_llvm(_ALONE)
        return self.let(tirx.call_pure_extern("int64", "packrt_alone", index(value)))

    @contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = sequence(self._blocks.pop())
        self.add(wrap(body))

    @contextmanager
    def loop(self, extent: Index, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Index]:
        counter = tirx.Var("i", "int64")
        with self._nested(lambda body: tirx.For(counter, index(0), index(extent), kind, body)):
            yield counter

    def short_loop(self, extent: Index, unrolled_up_to: int) -> Any:
        is_short = isinstance(extent, int) and extent <= unrolled_up_to
        return self.loop(extent, tirx.ForKind.UNROLLED if is_short else tirx.ForKind.SERIAL)

    @contextmanager
    def nest(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.loop(extent)) for extent in extents]

    def repeat(self, condition: Expr) -> Any:
        """A loop that goes on while `condition` holds."""
        return self._nested(lambda body: tirx.While(condition, body))

    def variable(self, first: Index) -> Expr:
        """An integer that `assign` changes. Reading it takes the value of that moment."""
        cell = self.scratch(1, "int64")
        self.store(cell, 0, index(first))
        return tirx.BufferLoad(cell, [index(0)])

    def assign(self, variable: Expr, value: Index) -> None:
        self.store(variable.source, 0, index(value))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A function of its own, so that nothing around it competes for its registers."""
        name = ir.StringImm("apart")
        with self._nested(lambda body: tirx.AttrStmt(0, "compute_scope", name, body)):
            yield
        # Until its next statement, TVM goes on marking instructions as that function's.
        self.variable(0)

    def when(self, condition: Expr) -> Any:
        condition = constant(condition, "bool") if isinstance(condition, bool) else condition
        return self._nested(lambda body: tirx.IfThenElse(condition, body, None))

    @contextmanager
    def parallel(self, extent: Index, is_worth_it: bool = True) -> Iterator[Index]:
        """A loop whose steps are independent."""
        is_shared = is_worth_it and not (isinstance(extent, int) and extent < 2)
        with self.loop(extent, tirx.ForKind.PARALLEL if is_shared else tirx.ForKind.SERIAL) as i:
            yield i

    @contextmanager
    def evenly(self, count: Index) -> Iterator[Index]:
        """A parallel loop of which each thread gets an equal run.

        TVM rounds each task's share up, which leaves the last tasks of a short loop with nothing.
        So the steps are spread over a longer loop.
        """
        if isinstance(count, int) and count < 2:
            with self.loop(count) as step:
                yield step
            return
        slots = self.let(ceiling(count, _SLOTS) * _SLOTS)
        with self.parallel(slots) as slot:
            step = self.let(quotient(slot * count, slots))
            with self.when(quotient((slot + 1) * count, slots) > step):
                yield step

    def each_step(self, steps: Index, work: Dim, body: Callable[[Index], None]) -> None:
        """For light work on that many elements, of which a few are not worth waking threads."""
        is_much = not self.uses_llvm or dims.is_nonnegative(work - WORTH_THREADS)
        self._each(steps, WORTH_THREADS if is_much else self.size(work), body)

    def _each(self, steps: Index, work: Index, body: Callable[[Index], None]) -> None:
        is_much = work >= WORTH_THREADS
        if isinstance(is_much, bool):
            with self.parallel(steps, is_much) as step:
                body(step)
            return
        for is_shared in (False, True):
            with self.when(is_much if is_shared else work < WORTH_THREADS):
                with self.parallel(steps, is_shared) as step:
                    body(step)

    def each_row(self, rows: Index, length: Index, body: Callable[[Index], None]) -> None:
        self._each(rows, rows * length, body)

    def start(self, views: Sequence[View]) -> Cursor:
        return {view: self.size(view.offset) for view in views}

    def advance(self, cursor: Cursor, axes: Sequence[int], position: Index) -> Cursor:
        """Moves each view to element number `position` of `axes`."""
        views, moved = list(cursor), dict(cursor)
        runs = merged_axes(views, axes)
        while runs:
            extent, strides = runs.pop()
            step = position
            if runs:
                position = self.let(quotient(position, greatest(self.size(extent), 1)))
                step = self.let(step - position * self.size(extent))
            for view, stride in zip(views, strides, strict=True):
                if stride != 0:
                    moved[view] = moved[view] + step * self.size(stride)
        return {view: self.let(offset) for view, offset in moved.items()}

    def count(self, shape: Sequence[Dim]) -> Index:
        return self.size(dims.product(shape))


def constant(value: float, dtype: str) -> Expr:
    if "float" in dtype:
        return tirx.FloatImm(dtype, float(value))
    return tirx.const(bool(value) if dtype == "bool" else int(value), dtype)


def splat(number: float, lanes: int, dtype: str = "float32") -> Expr:
    return spread(constant(number, dtype), lanes)


def load(buffer: Expr, at: Index = 0, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [ramp(at, lanes)])


def sequence(statements: list[Any]) -> Any:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(0)
    return tirx.SeqStmt(statements)
