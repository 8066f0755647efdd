"""Subclasses that mark a tuple or a string as one of the runtime's other types."""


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
