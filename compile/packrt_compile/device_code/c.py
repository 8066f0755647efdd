"""A kernel as CUDA, HIP, OpenCL or Metal source."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .dialects import Dialect
from .writer import VECTOR_BYTES, Memory, Place, Unsupported, Value, held_as

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quick_div": "/", "rem": "%", "xor": "^"}
_SIGNS |= {"and": "&", "or": "|", "shift_left": "<<", "shift_right": ">>"}
_SIGNS |= {"equal": "==", "differs": "!=", "less": "<", "less_equal": "<="}
_OPERATIONS = {op: f"({{0}} {sign} {{1}})" for op, sign in _SIGNS.items()} | {
    "mul_add": "({0} * {1} + {2})",
    "where": "({0} ? {1} : {2})",
    "convert": "({type}){0}",
    "not": "~{0}",
    "is_nan": "isnan({0})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
}
_ON_BOOLS = {"and": "({0} && {1})", "or": "({0} || {1})", "not": "!{0}"}
_ON_FLOATS = {"rem": "fmod", "min": "fmin", "max": "fmax", "nearbyint": "rint"}


class C:
    rounds_to_half = True

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._serials, self._depth = dialect, itertools.count(), 1
        self._lines: list[str] = []
        self._outermost = 0  # the line at which the outermost open block starts
        self._shared: list[str] = []  # OpenCL allows these only in the outermost block
        self._tensors: list[Memory] = []
        self._numbers: list[str] = []

    def _type(self, dtype: str) -> str:
        if dtype not in self._dialect.types:
            raise Unsupported(dtype)
        return self._dialect.types[dtype]

    def _pointer(self, memory: Memory, element: str) -> str:
        is_constant = memory.space == "global" and not memory.is_written
        return f"{self._dialect.pointers.get(memory.space, '')}{'const ' * is_constant}{element}*"

    def _say(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def declare(self, memory: Memory) -> None:
        name = memory.handle = f"{memory.space}{next(self._serials)}"
        element = self._type(memory.dtype)
        if memory.space == "global":
            self._tensors.append(memory)
        elif memory.space == "local":
            self._say(f"{element} {name}[{memory.length}];")
        else:
            vectors = -(-memory.length * np.dtype(memory.dtype).itemsize // VECTOR_BYTES)
            pointer = self._pointer(memory, element)
            self._shared += [
                f"  {self._dialect.shared} uint4 {name}_vectors[{vectors}];",
                f"  {pointer} {name} = ({pointer}){name}_vectors;",
            ]

    def parameter(self, dtype: str) -> Value:
        name = f"number{len(self._numbers)}"
        self._numbers.append(f"{self._type(dtype)} {name}")
        return Value(dtype, f"numbers.{name}" if self._dialect.has_slots else name)

    def position(self, tag: str) -> Value:
        return Value("int32", f"(int){self._dialect.positions[tag]}")

    def constant(self, dtype: str, number: Any) -> Value:
        if dtype == "bool":
            text = "true" if number else "false"
        elif "float" in dtype:
            text = f"{np.array(number, dtype)[()]!s}{'f' * (dtype == 'float32')}"
        elif dtype == "int32" and abs(number) < 2**31:
            text = str(number)
        else:
            text = f"({self._type(dtype)}){number % 2 ** np.iinfo(dtype).bits}u"
        return Value(dtype, f"({text})" if text[0] == "-" else text)

    def operate(self, op: str, dtype: str, *operands: Value) -> Value:
        given, texts = operands[-1].dtype, [operand.handle for operand in operands]
        templates = _OPERATIONS | self._dialect.operations | (_ON_BOOLS if given == "bool" else {})
        if op in templates and not ("float" in given and op in _ON_FLOATS):
            return Value(dtype, templates[op].format(*texts, type=self._type(dtype)))
        name = _ON_FLOATS.get(op, op) + self._dialect.float_suffix * (dtype == "float32")
        return Value(dtype, f"{name}({', '.join(texts)})")

    def keep(self, value: Value) -> Value:
        if value.handle.isalnum():
            return value
        name = f"v{next(self._serials)}"
        self._say(f"{self._type(value.dtype)} {name} = {value.handle};")
        return Value(value.dtype, name)

    def load(self, place: Place) -> Value:
        stored, held = place[0].dtype, held_as(place[0].dtype)
        return Value(held, f"({self._type(held)})" * (held != stored) + self._element(place))

    def store(self, place: Place, value: Value) -> None:
        self._say(f"{self._element(place)} = {value.handle};")

    def _element(self, place: Place) -> str:
        return f"{place[0].handle}[{place[1].handle}]"

    def move(self, to: Place, source: Place, words: int) -> None:
        is_load = to[0].space == "local"
        (own, at), other = (to, source) if is_load else (source, to)
        first = self.keep(at).handle
        names = [f"{own.handle}[{first} + {number}]" for number in range(words)]
        vector = f"*({self._pointer(other[0], f'uint{words}')})&{self._element(other)}"
        if is_load:
            parts = (f"{name} = all.{part};" for name, part in zip(names, "xyzw", strict=False))
            self._say(f"{{ uint{words} all = {vector}; {' '.join(parts)} }}")
        else:
            self._say(f"{vector} = {self._dialect.vector.format(words)}({', '.join(names)});")

    def act(self, name: str, arguments: list[Place | Value]) -> None:
        raise Unsupported(f"`{name}`")

    def barrier(self) -> None:
        self._say(f"{self._dialect.barrier};")

    @contextmanager
    def _block(self, opening: str, is_unrolled: bool = False) -> Iterator[None]:
        if self._depth == 1:
            self._outermost = len(self._lines)
        if is_unrolled:
            self._say("#pragma unroll")
        self._say(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._say("}")

    def when(self, condition: Value) -> Any:
        return self._block(f"if ({condition.handle})")

    @contextmanager
    def loop(self, extent: Value, is_unrolled: bool) -> Iterator[Value]:
        name = f"i{next(self._serials)}"
        start = f"{self._type(extent.dtype)} {name} = 0"
        with self._block(f"for ({start}; {name} < {extent.handle}; {name}++)", is_unrolled):
            yield Value(extent.dtype, name)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._block("for (;;)"):
            self._say(f"if (!{condition().handle}) break;")
            yield

    def finish(self, name: str, threads: int, resident: int) -> bytes:
        """Runtimes find each kernel's own section of a module by its first line."""
        dialect, before = self._dialect, []
        parameters = [
            f"{self._pointer(tensor, self._type(tensor.dtype))} {dialect.restrict} {tensor.handle}"
            for tensor in self._tensors
        ]
        if not dialect.has_slots:
            parameters += self._numbers
        elif self._numbers:
            fields = " ".join(f"alignas(8) {number};" for number in self._numbers)
            before.append(f"struct {name}_numbers {{ {fields} }};")
            parameters.append(f"constant {name}_numbers& numbers")
        if dialect.has_slots:
            parameters = [f"{text} [[buffer({at})]]" for at, text in enumerate(parameters)]
        head = dialect.head.format(
            name=name, threads=threads, resident=resident, parameters=", ".join(parameters)
        )
        text = "\n".join([*before, f"{head} {{", *self._shared, *self._lines, "}\n\n"])
        preludes = "".join(prelude for word, prelude in dialect.preludes.items() if word in text)
        return f"// Function: {name}\n{preludes}{text}".encode()
