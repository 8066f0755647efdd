"""The kinds of node. Each gives one dense array, which others read through views."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from .dims import Dim, Shape, product
from .encodings import Encoding
from .view import View

if TYPE_CHECKING:
    from .graph import Graph
    from .windows import Geometry

Message = tuple[str | Dim, ...]  # text, and sizes that are printed with their run-time values
# An operation, its type, and its operands' positions among the values so far.
Step = tuple[str, str, tuple[int, ...]]
OPAQUE = "object"  # the type of what only the runtime looks into, such as a KV cache


@dataclass(eq=False)
class Node:
    shape: Shape
    dtype: str
    operands: tuple[View, ...]
    operation: str = field(default="", kw_only=True)  # the model's own node, for messages

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def settings(self) -> dict[str, Any]:
        """The fields that its kind adds."""
        return {own.name: getattr(self, own.name) for own in fields(self)[4:]}

    def key(self) -> tuple[Any, ...]:
        """Equal for nodes that give the same."""
        return type(self), self.shape, self.dtype, self.operands, *self.settings().values()


@dataclass(eq=False)
class Input(Node):
    name: str


@dataclass(eq=False)
class Constant(Node):
    """It is in no function's list, and all may read it. A large one is made each time anew."""

    read: Callable[[], np.ndarray]  # gives the type `stored`, which holds the elements exactly
    stored: str
    names: tuple[str, ...] = ()  # of the model's weights that it consists of
    least_bits: int = 0  # to which it may be rounded
    # If the model has it as scaled integers: those, as `encodings.PARTS`.
    parts: Callable[[], np.ndarray] | None = None
    allows_bytes: bool = False  # whether the model lets what multiplies it be rounded to 8 bits

    @property
    def array(self) -> np.ndarray:
        return self.read().astype(self.dtype, copy=False)


@dataclass(eq=False)
class Counter(Node):
    """Each element is its own offset, so a view of it counts. It takes no memory."""


@dataclass(eq=False)
class Map(Node):
    """One operation on each element. The operands have the node's shape.

    `take` reads its first operand at an offset that is greater by its second.
    """

    op: str


@dataclass(eq=False)
class Reduce(Node):
    """Combines the product of the operands, over the axes that they have after the node's own."""

    op: str


@dataclass(eq=False)
class Assemble(Node):
    """Each operand is copied to its place, given as strides and an offset. They cover the node."""

    places: tuple[tuple[Shape, Dim], ...]


@dataclass(eq=False)
class Extend(Node):
    """Like `Assemble`, but in its first operand's own tensor if `room` is zero or more."""

    places: tuple[tuple[Shape, Dim], ...]
    room: Dim


@dataclass(eq=False)
class Sequential(Node):
    """One of the loops in `kernels.sequential`. Its operands are whole."""

    op: str
    parameters: tuple[Any, ...]


@dataclass(eq=False)
class Seed(Node):
    """Another number in each call."""


@dataclass(eq=False)
class Layer(Node):
    """Stays whole until a pass lowers it for a target."""


@dataclass(eq=False)
class MatMul(Layer):
    """(batch..., rows..., depth...) times (batch..., depth..., columns)."""

    batch_rank: int
    is_mostly_one_row: bool = False
    encoding: Encoding | None = None  # of the right operand


@dataclass(eq=False)
class Lookup(Layer):
    """The rows of a constant table, at positions that have been checked."""

    encoding: Encoding | None = None


@dataclass(eq=False)
class Conv(Layer):
    """(batch, positions..., filters), from an image, its filters and the value that pads it."""

    groups: int
    geometry: Geometry


@dataclass(eq=False)
class Softmax(Layer):
    axes: tuple[int, ...]


@dataclass(eq=False)
class Norm(Layer):
    """Divides by the root of the mean square. If it is centred, it first takes away the mean."""

    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool


@dataclass(frozen=True)
class Rotary:
    """How far each position turns each pair of a head's elements."""

    frequencies: tuple[float, ...]
    theta: float  # from which they come
    gain: float  # by which what is turned is also multiplied


@dataclass(eq=False)
class Rope(Layer):
    """Turns the first pairs along the last axis, by cosines and sines, or else by positions."""

    is_interleaved: bool
    rotary: Rotary | None


@dataclass(eq=False)
class Attention(Layer):
    """Queries, keys and values are (batch..., tokens, width). Other operands are like the scores.

    `steps` lead from the scores and those others to what the softmax takes.
    """

    steps: tuple[Step, ...]
    zeroes_nan: bool  # so a query that sees nothing gives zeros
    # Whether a last operand, (batch..., 2), has the first key that any query sees and the end.
    has_span: bool = False


@dataclass(eq=False)
class PagedAttention(Layer):
    """Adds keys and values to a cache, and attends over it. Tensors are (tokens, heads, width)."""

    layer: int
    scale: float
    window: int | None  # how many tokens a query sees, with its own


@dataclass(eq=False)
class Positions(Node):
    """Where a cache's new tokens stand in their sequences."""


@dataclass(eq=False)
class Effect(Node):
    """Runs whether or not another node reads it."""


@dataclass(eq=False)
class Require(Effect):
    """Fails the call unless a size is zero or more."""

    margin: Dim
    message: Message

    def key(self) -> tuple[Any, ...]:
        return Require, self.margin


@dataclass(eq=False)
class CheckValues(Effect):
    """Fails the call unless each element is from `low` to `high`. The value ends the message."""

    low: Dim
    high: Dim
    message: Message


@dataclass(eq=False)
class Binding(Effect):
    """Gives symbols their values."""

    symbols: Shape


@dataclass(eq=False)
class NameSize(Binding):
    value: Dim

    def key(self) -> tuple[Any, ...]:
        return NameSize, self.value


@dataclass(eq=False)
class ReadSizes(Binding):
    """From a tensor's elements."""

    def key(self) -> tuple[Any, ...]:
        return ReadSizes, self.operands


@dataclass(eq=False)
class Control(Binding):
    """Runs other graphs on whole operands. `symbols` get the `sizes` that those report."""

    graphs: tuple[Graph, ...]


@dataclass(eq=False)
class Call(Control):
    axes: Shape  # the values of the function's own


@dataclass(eq=False)
class If(Control):
    """Runs its first region if `margin` is zero or more, and otherwise its second."""

    margin: Dim


@dataclass(eq=False)
class Loop(Control):
    """Replaces its operands and its region's axes by what that gives, until the first axis is 0."""

    axes: Shape  # their first values


@dataclass(eq=False)
class Result(Node):
    """One output of a `Control`."""

    position: int
