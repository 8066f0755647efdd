"""What each language must be able to say."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

Space: TypeAlias = Literal["global", "shared", "shared.dyn", "local"]

VECTOR_BYTES = 16  # the most that a thread loads at once
_HELD_AS = {"int8": "int32", "int16": "int32", "uint8": "uint32", "uint16": "uint32"}
_HELD_AS |= {"float16": "float32", "bfloat16": "float32"}


def held_as(dtype: str) -> str:
    """Only tensors have narrow elements. A thread's own numbers have 32 or 64 bits."""
    return _HELD_AS.get(dtype, dtype)


class Unsupported(Exception):
    """Its text names what the language lacks."""


@dataclass(frozen=True)
class Value:
    dtype: str
    handle: Any


@dataclass(eq=False)
class Memory:
    space: Space
    dtype: str  # a narrow float is stored as uint16
    length: int = 0  # unknown for a tensor
    is_written: bool = False
    handle: Any = None


Place: TypeAlias = tuple[Memory, Value]


class Writer(Protocol):
    """One kernel. Its tensors and its numbers are each passed in the order of their declaration."""

    rounds_to_half: bool  # If not, `Walk` spells that out.

    def declare(self, memory: Memory) -> None: ...

    def parameter(self, dtype: str) -> Value: ...

    def position(self, tag: str) -> Value: ...

    def constant(self, dtype: str, number: Any) -> Value: ...

    def operate(self, op: str, dtype: str, *operands: Value) -> Value:
        """`dtype` is the result's. `convert` and `reinterpret` are operations too."""

    def keep(self, value: Value) -> Value:
        """Computes it now, for any number of later uses."""

    def load(self, place: Place) -> Value: ...

    def store(self, place: Place, value: Value) -> None: ...

    def move(self, to: Place, source: Place, words: int) -> None:
        """Copies an aligned vector. One of the places is in a thread's own words."""

    def act(self, name: str, arguments: list[Place | Value]) -> None:
        """See `GpuCode.act`."""

    def barrier(self) -> None: ...

    def when(self, condition: Value) -> AbstractContextManager[None]: ...

    def loop(self, extent: Value, is_unrolled: bool) -> AbstractContextManager[Value]: ...

    def repeat(self, condition: Callable[[], Value]) -> AbstractContextManager[None]: ...

    def finish(self, name: str, threads: int, resident: int) -> bytes: ...
