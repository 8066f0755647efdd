"""Reads a kernel's loops, and tells a writer what they do in the few types that all GPUs have."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from . import halves
from .writer import Memory, Place, Value, Writer, held_as

# By the names of TVM's nodes.
_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Mod": "rem"}
_ARITHMETIC |= {"LShift": "shift_left", "RShift": "shift_right"}
_CHOICES = {"Min": "min", "Max": "max", "And": "and", "Or": "or"}
_CHOICES |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
_COMPARISONS = {"EQ": "equal", "NE": "differs", "LT": "less", "LE": "less_equal"}
_MIRRORED = {"GT": "less", "GE": "less_equal"}
_HALVES = ("float16", "bfloat16")


def _type(expression: Any) -> str:
    return str(expression.ty.dtype)


class Walk:
    """GPUs are slow at 64-bit integers. So unless a kernel `is_wide`, an int64 has only 32 bits if
    it is made of sizes, counters and small constants alone.
    """

    def __init__(
        self, writer: Writer, axes: dict[str, Any], is_wide: bool, has_vectors: bool
    ) -> None:
        self.tensors: list[Any] = []
        self.numbers: list[tuple[Any, str]] = []
        self.shared_bytes = 0  # that the launch must ask for
        self._writer, self._index = writer, "int64" if is_wide else "int32"
        self._has_vectors = has_vectors
        self._memories: dict[Any, Memory] = {}
        self._bits: dict[Any, Value] = {}  # of variables that were rounded to 16 bits
        self._values = {
            variable: writer.keep(self._convert(writer.position(tag), self._index))
            for tag, variable in axes.items()
        }

    def statement(self, node: Any) -> None:
        writer = self._writer
        match type(node).__name__:
            case "SeqStmt":
                for part in node.seq:
                    self.statement(part)
            case "Bind" if _type(node.value) in _HALVES and isinstance(node.value, tirx.Cast):
                bits = self._bits[node.var] = writer.keep(self._bits_of_half(node.value))
                self._values[node.var] = writer.keep(self._widened(bits, _type(node.value)))
            case "Bind":
                self._values[node.var] = writer.keep(self._value(node.value))
            case "AllocBuffer":
                buffer = node.buffer
                memory = Memory(buffer.scope(), held_as(_type(buffer)), int(buffer.shape[0]))
                self.shared_bytes += 4 * memory.length * (memory.space == "shared.dyn")
                writer.declare(self._memories.setdefault(buffer, memory))
            case "BufferStore":
                self._store(self._place(node.buffer, node.indices[0], is_written=True), node.value)
            case "IfThenElse":
                with writer.when(self._value(node.condition)):
                    self.statement(node.then_case)
            case "For":
                extent = writer.keep(self._value(node.extent))
                with writer.loop(extent, node.kind == tirx.ForKind.UNROLLED) as counter:
                    self._values[node.loop_var] = counter
                    self.statement(node.body)
            case "While":
                with writer.repeat(lambda: self._value(node.condition)):
                    self.statement(node.body)
            case "Evaluate" if not isinstance(node.value, tirx.IntImm):
                self._act(*node.value.args)
            case kind:
                assert kind == "Evaluate", kind

    def _act(self, name: Any, *given: Any) -> None:
        if name.value == "barrier":
            self._writer.barrier()
        elif name.value == "move":
            to, source, words = given
            places = self._place_of(to, is_written=True), self._place_of(source)
            move = self._writer.move if self._has_vectors else self._move_in_parts
            move(*places, int(words))
        else:
            arguments = [
                self._place_of(x) if type(x).__name__ == "TensorLoad" else self._value(x)
                for x in given
            ]
            self._writer.act(name.value, arguments)

    def _place_of(self, load: Any, is_written: bool = False) -> Place:
        return self._place(load.source, load.indices[0], is_written)

    def _move_in_parts(self, to: Place, source: Place, words: int) -> None:
        writer, each = self._writer, 4 // np.dtype(source[0].dtype).itemsize
        starts = [(memory, writer.keep(at)) for memory, at in (to, source)]

        def after(which: int, count: int) -> Place:
            memory, at = starts[which]
            return memory, writer.operate("add", at.dtype, at, writer.constant(at.dtype, count))

        def part(number: int) -> Any:
            value = self._bound(self._reinterpret(writer.load(after(1, number)), "uint32"))
            mask, shift = 2 ** (32 // each) - 1, number % each * 32 // each
            return (value & tirx.const(mask, "uint32")) << tirx.const(shift, "uint32")

        for word in range(words):
            parts = [part(word * each + number) for number in range(each)]
            joined = self._value(sum(parts[1:], parts[0]))
            writer.store(after(0, word), self._reinterpret(joined, to[0].dtype))

    def _place(self, buffer: Any, at: Any, is_written: bool = False) -> Place:
        if buffer not in self._memories:
            stored = "uint16" if _type(buffer) in _HALVES else _type(buffer)
            self._writer.declare(self._memories.setdefault(buffer, Memory("global", stored)))
            self.tensors.append(buffer)
        self._memories[buffer].is_written |= is_written
        return self._memories[buffer], self._value(at)

    def _store(self, place: Place, node: Any) -> None:
        if _type(node) in _HALVES and place[0].space == "global":
            self._writer.store(place, self._bits_of_half(node))
        else:
            self._writer.store(place, self._convert(self._value(node), held_as(place[0].dtype)))

    def _value(self, node: Any) -> Value:
        writer, kind, dtype = self._writer, type(node).__name__, _type(node)
        if kind == "Var":
            if node not in self._values:
                self.numbers.append((node, self._index if dtype == "int64" else dtype))
                self._values[node] = writer.parameter(self.numbers[-1][1])
            return self._values[node]
        if kind in ("IntImm", "FloatImm"):
            return self._constant(dtype, node.value)
        if kind == "TensorLoad":
            place = self._place_of(node)
            is_bits = dtype in _HALVES and place[0].space == "global"
            return self._widened(writer.load(place), dtype) if is_bits else writer.load(place)
        if kind == "Cast":
            return self._settled(self._convert(self._value(node.value), held_as(dtype)), dtype)
        if kind == "Select":
            a, b = self._alike(node.true_value, node.false_value)
            return writer.operate("where", a.dtype, self._value(node.condition), a, b)
        if kind in ("Not", "BitwiseNot"):
            return self._settled(self._operate("not", node.a), dtype)
        if kind == "Call":
            return self._call(node, dtype)
        if kind in _COMPARISONS:
            return writer.operate(_COMPARISONS[kind], "bool", *self._alike(node.a, node.b))
        if kind in _MIRRORED:
            return writer.operate(_MIRRORED[kind], "bool", *self._alike(node.b, node.a))
        if kind in _CHOICES:
            return self._operate(_CHOICES[kind], node.a, node.b)
        if kind == "Add" and "float" in dtype and isinstance(node.a, tirx.Mul):
            return self._settled(self._operate("mul_add", node.a.a, node.a.b, node.b), dtype)
        return self._settled(self._operate(_ARITHMETIC[kind], node.a, node.b), dtype)

    def _constant(self, dtype: str, number: Any) -> Value:
        if dtype in _HALVES:
            number = float(getattr(ml_dtypes, dtype, np.float16)(number))
        if dtype == "int64" and abs(number) < 2**31:
            dtype = self._index
        if "float" in dtype and not math.isfinite(number):
            bits = np.array(number, held_as(dtype))
            bits = bits.view(f"uint{8 * bits.itemsize}")
            whole = self._writer.constant(bits.dtype.name, int(bits))
            return self._reinterpret(whole, held_as(dtype))
        return self._writer.constant(held_as(dtype), number)

    def _call(self, node: Any, dtype: str) -> Value:
        name, operands = node.op.name.rpartition(".")[2], [*node.args]
        if name in ("call_extern", "call_pure_extern"):
            name = operands.pop(0).value
        if name == "large_uint_imm":
            return self._writer.constant(dtype, operands[0].value + (operands[1].value << 32))
        if name == "isnan":
            return self._writer.operate("is_nan", "bool", self._value(operands[0]))
        if name == "shuffle":
            value, distance = map(self._value, operands)
            return self._writer.operate(name, value.dtype, value, distance)
        if name != "reinterpret":
            return self._settled(self._operate(name, *operands), dtype)
        [source] = operands
        if _type(source) in _HALVES:
            return self._bits_of_half(source)
        value = self._convert(self._value(source), held_as(_type(source)))
        return self._widened(value, dtype) if dtype in _HALVES else self._reinterpret(value, dtype)

    def _operate(self, op: str, *operands: Any) -> Value:
        values = self._alike(*operands)
        return self._writer.operate(op, values[0].dtype, *values)

    def _alike(self, *operands: Any) -> list[Value]:
        values = [*map(self._value, operands)]
        widest = max(value.dtype for value in values)
        return [self._convert(value, widest) for value in values]

    def _convert(self, value: Value, dtype: str) -> Value:
        writer = self._writer
        if value.dtype == dtype:
            return value
        if dtype == "bool":
            return writer.operate("differs", dtype, value, writer.constant(value.dtype, 0))
        if value.dtype == "bool":
            return writer.operate(
                "where", dtype, value, *(writer.constant(dtype, n) for n in (1, 0))
            )
        return writer.operate("convert", dtype, value)

    def _reinterpret(self, value: Value, dtype: str) -> Value:
        if "float" in value.dtype + dtype and value.dtype != dtype:
            return self._writer.operate("reinterpret", dtype, value)
        return self._convert(value, dtype)

    def _settled(self, value: Value, dtype: str) -> Value:
        """What is left of a result in a narrow type."""
        if dtype in _HALVES:
            return self._widened(self._narrowed(value, dtype), dtype)
        if held_as(dtype) == dtype:
            return value
        spare = self._writer.constant(value.dtype, 32 - np.iinfo(dtype).bits)
        unsigned = self._convert(value, "uint32")
        top = self._writer.operate("shift_left", "uint32", unsigned, spare)
        return self._writer.operate(
            "shift_right", value.dtype, self._convert(top, value.dtype), spare
        )

    def _bits_of_half(self, node: Any) -> Value:
        if node in self._bits:
            return self._bits[node]
        unrounded = node.value if isinstance(node, tirx.Cast) else node
        return self._narrowed(self._convert(self._value(unrounded), "float32"), _type(node))

    def _narrowed(self, value: Value, dtype: str) -> Value:
        if dtype == "float16" and self._writer.rounds_to_half:
            return self._writer.operate("to_half", "uint32", value)
        return self._by(halves.ROUNDINGS[dtype], value)

    def _widened(self, bits: Value, dtype: str) -> Value:
        if dtype == "float16":
            return self._writer.operate("from_half", "float32", bits)
        return self._by(halves.from_bfloat16, bits)

    def _by(self, formula: Callable[[Any], Any], value: Value) -> Value:
        return self._value(formula(self._bound(value)))

    def _bound(self, value: Value) -> Any:
        variable = tirx.Var("value", value.dtype)
        self._values[variable] = self._writer.keep(value)
        return variable
