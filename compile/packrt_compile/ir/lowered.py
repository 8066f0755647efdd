"""The nodes that take the place of layers once a target is known."""

from dataclasses import dataclass

from .dims import Shape
from .nodes import Node, Step
from .packing import Packing


@dataclass(eq=False)
class Panels(Node):
    """Its operand (batch..., depth, columns) as (batch..., panels, depth, width), zero-padded."""


@dataclass(eq=False)
class Tiled(Node):
    """Computed in tiles. The shape is (batch..., rows..., columns)."""

    batch_rank: int
    # To which its products' operands are rounded. uint8 means the left one, in scaled blocks.
    precision: str | None


@dataclass(eq=False)
class Product(Tiled):
    """(batch..., rows..., depth...) times (batch..., panels, a panel's elements).

    The left operand's several axes also describe a convolution's windows.
    """

    packing: Packing
    is_mostly_one_row: bool
    is_packed: bool  # if not, the right operand is (batch..., columns, depth...)


@dataclass(eq=False)
class Winograd(Tiled):
    """(batch, rows, columns, channels), and panels of the transformed filters."""

    before: Shape  # the rows and the columns of zeros that come before the image


@dataclass(eq=False)
class TiledAttention(Tiled):
    """Its values are in panels."""

    steps: tuple[Step, ...]
    zeroes_nan: bool
    is_packed: tuple[bool, ...]  # for each later operand, whether it is in panels of queries
    has_span: bool


@dataclass(eq=False)
class StreamedAttention(Tiled):
    """Its operands are read where they lie."""

    steps: tuple[Step, ...]
    zeroes_nan: bool


@dataclass(eq=False)
class PackedRows(Node):
    """The columns of a packed matrix at some positions, as rows."""

    packing: Packing


@dataclass(eq=False)
class CacheStep(Node):
    """Has a cache attend, for (tokens, the heads of queries, keys and values, width)."""

    layer: int
    scale: float  # it is negated in a layer that has the cache's window
