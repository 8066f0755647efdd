"""The builder of a kernel that a device's threads run."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm import tirx

from ... import device_code
from ...errors import CompileError
from ...ir import nodes
from ...ir.nodes import Node
from ...targets.machine import Machine
from ..code import Code, Expr, Index, ceiling, constant, index, least, load, sequence
from . import elementary

Combine = Callable[[Expr, Expr], Expr]

_THREADS = 128  # in a block whose threads have nothing to do with each other
_SIDE_BY_SIDE = 8  # tensors, after which another launch begins
_FOLDED = 16  # values that one thread combines


def from_storage(stored: Expr, dtype: str) -> Expr:
    """A tensor of bfloat16 is stored as its bits."""
    is_bits = dtype == "bfloat16" and str(stored.ty.dtype) == "uint16"
    return tirx.reinterpret(dtype, stored) if is_bits else stored


class GpuCode(Code):
    """Each parallel loop is a launch. What stands outside one runs on the host."""

    uses_llvm = False

    def __init__(self, machine: Machine, sized: Container[Node] = (), name: str = "") -> None:
        super().__init__(machine, sized, name)
        self.lanes, self._scope, self._is_host_side = 1, "local", False
        self.own_functions = {} if machine.device.has_math else elementary.FUNCTIONS
        self._block, self._thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
        self._step, self._is_wide = tirx.Var("step", "int64"), False
        # The parallel loops that wait to share a launch, their steps, and the tensors before them.
        self._waiting: list[Any] | None = None
        self._steps: Index = 0
        self._earlier = 0
        self._carried: tuple[Any, Index] | None = None

    def read(self, node: Node, at: Index) -> Expr:
        if isinstance(node, nodes.Counter):
            self.widen()
        return from_storage(super().read(node, at), node.dtype)

    def write(self, node: Node, at: Index, value: Expr) -> None:
        super().write(
            node, at, tirx.reinterpret("uint16", value) if node.dtype == "bfloat16" else value
        )

    def widen(self) -> None:
        self._is_wide = True

    def read_unchecked(self, node: Node, at: Index) -> Expr:
        if isinstance(node, nodes.Counter):
            return self.read(node, at)
        value, at = self.zeros(1, node.dtype), self.let(at)
        with self.if_inside(at, self.size(node.size)):
            self.store(value, 0, self.read(node, at))
        return load(value)

    def if_inside(self, at: Index, size: Index) -> Any:
        return self.when(tirx.And(index(at) >= 0, index(at) < size))

    def scratch(self, length: Index, dtype: str, stays_in_memory: bool = False) -> Expr:
        return super().scratch(length, dtype)

    def zeros(self, length: int, dtype: str) -> Expr:
        buffer = self.scratch(length, dtype)
        with self.unrolled(length) as at:
            self.store(buffer, at, constant(0, dtype))
        return buffer

    def holding(self, value: Expr) -> Expr:
        """A buffer of that one element."""
        buffer = self.scratch(1, str(value.ty.dtype))
        self.store(buffer, 0, value)
        return buffer

    def quick_quotient(self, a: Expr, b: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "quick_div", a, b)

    def when(self, condition: Expr) -> Any:
        return nullcontext() if condition is True else super().when(condition)

    @contextmanager
    def unrolled(self, count: int) -> Iterator[Index]:
        """What it indexes can stay in registers."""
        if count == 1:
            yield 0
        else:
            with self.short_loop(count, count) as step:
                yield step

    def unforeseen(self, value: Index) -> Index:
        return self.let(value)

    @contextmanager
    def apart(self) -> Iterator[None]:
        yield

    def _allocate(self, length: Index, dtype: str, name: str, scope: str) -> Expr:
        buffer = tirx.decl_buffer((index(length),), dtype, name, scope=scope)
        self.add(tirx.AllocBuffer(buffer, {}))
        return buffer

    def shared(self, length: int, dtype: str) -> Expr:
        """A buffer for all the threads of a block."""
        return self._allocate(length, dtype, "common", "shared")

    def shared_by_launch(self, words: int) -> Expr:
        """CUDA's kind that may pass 48 KiB. A kernel that has one has no other."""
        return self._allocate(words, "uint32", "common", "shared.dyn")

    def workspace(self, length: Index, dtype: str) -> Expr:
        """The device's memory, for the launches of one call."""
        return self._allocate(length, dtype, "workspace", "global")

    def act(self, action: str, *arguments: Expr) -> None:
        """Calls a function of `device_code/*.cuh`. An element stands for its address."""
        self.add(tirx.Evaluate(tirx.call_extern("int32", action, *arguments)))

    def ask(self, question: str, *numbers: Index) -> Index:
        """A number from a function of those headers."""
        return tirx.call_pure_extern("int64", f"packrt_{question}", *map(index, numbers))

    def barrier(self) -> None:
        """Every thread of the block must reach it."""
        self.act("barrier")

    def move(self, to: Expr, source: Expr, words: int = 4) -> None:
        """Copies an aligned vector, given its first elements. One side is a scratch of uint32."""
        self.act("move", to, source, index(words))

    def shuffled(self, value: Expr, distance: int) -> Expr:
        """That of the neighbour whose number differs in the bits of `distance`."""
        dtype = str(value.ty.dtype)
        return self.let(tirx.call_pure_extern(dtype, "shuffle", value, constant(distance, "int32")))

    def across(self, value: Expr, threads: int, group: int, combine: Combine) -> Expr:
        """Combines the values of each `group` of neighbours among a block's `threads`, for all.

        Every thread must reach it, and in a loop must pass a barrier before it comes again.
        """
        value, dtype = self.let(value), str(value.ty.dtype)
        done = min(group, self.machine.device.shuffled)
        for shift in range(done.bit_length() - 1):
            value = self.let(combine(value, self.shuffled(value, 1 << shift)))
        while done < group:
            count, common = min(group // done, _FOLDED), self.shared(threads // done, dtype)
            slot, rest = self.split(self._thread, done)
            with self.when(rest < 1):
                self.store(common, slot, value)
            self.barrier()
            first = self.let(self.split(slot, count)[0] * count)
            values = [self.let(load(common, first + at)) for at in range(count)]
            while len(values) > 1:
                values = [
                    self.let(combine(*values[at : at + 2])) for at in range(0, len(values), 2)
                ]
            value, done = values[0], done * count
        return value

    @contextmanager
    def launch(
        self, blocks: Index, threads: int, resident: int = 1
    ) -> Iterator[tuple[Index, Index]]:
        """Gives the block and the thread in it."""
        self._blocks.append([])
        # The masks change nothing, but let a compiler divide by shifting.
        most = (1 << (threads - 1).bit_length()) - 1
        yield self.let(self._block & index(2**31 - 1)), self.let(self._thread & index(most))
        if self._carried:
            (loops, steps), stride = self._carried, self.let(blocks * threads)
            with self.loop(ceiling(steps, stride)) as turn:
                self.add(
                    tirx.Bind(self._step, turn * stride + self._block * threads + self._thread)
                )
                self.add(loops)
        self._launch(sequence(self._blocks.pop()), blocks, threads, resident)

    @contextmanager
    def carrying(self) -> Iterator[None]:
        """Exactly one launch in it runs. It also fills any borders that wait for a launch."""
        if self._waiting and len(self.parameters) == 1:
            self._carried, self._steps = (sequence([*self._waiting]), self._steps), 0
            self._waiting.clear()
        yield
        self._carried = None

    def _launch(self, body: Any, blocks: Index, threads: int, resident: int = 1) -> None:
        device, blocks = self.machine.device, self.let(blocks)
        assert threads <= device.threads
        axes, most = {"blockIdx.x": (self._block, blocks)}, device.most_blocks
        if most and not (isinstance(blocks, int) and blocks <= most):
            x, y = tirx.Var("x", "int64"), tirx.Var("y", "int64")
            axes = {
                "blockIdx.x": (x, least(blocks, most)),
                "blockIdx.y": (y, ceiling(blocks, most)),
            }
            guarded = tirx.IfThenElse(self._block < blocks, body, None)
            body = sequence([tirx.Bind(self._block, y * most + x), guarded])
        axes["threadIdx.x"] = self._thread, threads
        name, variables = f"{self.name}_{len(self.launched)}", {k: v for k, (v, _) in axes.items()}
        try:
            kernel = device_code.translate(
                device, name, body, variables, (threads, resident), self._is_wide
            )
        except device_code.Unsupported as lack:
            raise CompileError(f"{device.name} has no {lack}") from None
        self.launched.append(kernel)
        numbers = (number.astype(dtype) for number, dtype in kernel.numbers)
        extents = [index(extent) for _, extent in axes.values()]
        extents += [index(kernel.shared_bytes)] * (kernel.shared_bytes > 0)
        with self.when(blocks > 0):
            tensors = (tensor.data for tensor in kernel.tensors)
            self.add(tirx.Evaluate(tirx.call_packed(name, *tensors, *numbers, *extents)))

    @contextmanager
    def parallel(self, extent: Index, is_worth_it: bool = True) -> Iterator[Index]:
        self._blocks.append([])
        position = self.let(self._step - self._steps)
        with self.if_inside(position, extent):
            yield position
        loops = [] if self._waiting is None else self._waiting
        loops.append(sequence(self._blocks.pop()))
        self._steps = self.let(self._steps + extent)
        if self._waiting is None or len(self.parameters) - self._earlier > _SIDE_BY_SIDE:
            self._launch_all(loops)

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        self._waiting = loops = list[Any]()
        yield
        self._waiting = None
        self._launch_all(loops)

    def _launch_all(self, loops: list[Any]) -> None:
        if loops:
            step = tirx.Bind(self._step, self._block * _THREADS + self._thread)
            self._launch(sequence([step, *loops]), ceiling(self._steps, _THREADS), _THREADS)
        self._steps, self._earlier = 0, len(self.parameters)
        loops.clear()
