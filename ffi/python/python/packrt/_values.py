"""Subclasses of Python's own types that stand for the runtime's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Tensor


class InputError(TypeError, ValueError):
    """The request is at fault: a model refused the names, types, shapes or values of its inputs."""

    __module__ = "packrt"


class CancelledError(RuntimeError):
    """A `Cancellation` stopped the call."""

    __module__ = "packrt"


class Piece(str):
    """Some text of a reply, with the `tokens` that came since the piece before.

    If they were asked for, it has each token's `logprobs`, and the `top_logprobs` of the likeliest.
    """

    __module__ = "packrt"
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]

    def __new__(cls, text: str, tokens: Any = (), logprobs: Any = (), top: Any = ()) -> "Piece":
        piece = super().__new__(cls, text)
        piece.tokens, piece.logprobs = [*tokens], [*logprobs]
        piece.top_logprobs = [*map(dict, top)]
        return piece


class Shape(tuple[int, ...]):
    """Extents that a function receives as a shape, where a plain tuple would be a tuple."""

    __module__ = "packrt"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"packrt.Shape({tuple(self)})"


class dtype(str):
    """An element type's name, such as "float32", that a function receives as a data type."""

    __module__ = "packrt"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"packrt.dtype({str(self)!r})"


class Weights(dict[str, "Tensor"]):
    """Tensors by name, as `load_weights` returns them, and their file's `metadata`."""

    __module__ = "packrt"

    def __init__(self, tensors: Any = (), metadata: Mapping[str, str] | None = None) -> None:
        super().__init__(tensors)
        self.metadata: dict[str, str] = dict(metadata or {})

    def copy(self) -> "Weights":
        """The same tensors and metadata, in a new dictionary."""
        return Weights(self, self.metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        from ._pickling import reduce_weights

        return reduce_weights(dict(self), self.metadata)
