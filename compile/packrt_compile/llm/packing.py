"""How a matrix is stored: in panels of two vectors of columns, so that a product reads it in order.

An integer word holds several weights of one column, the first in its lowest bits. A kernel moves
the one that it wants to the top and converts the whole word, so the scales include that shift.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import CompileError
from ..targets import Machine

BITS = {None: 32, "f16": 16, "int8": 8, "int4": 4}
_BLOCK = 32  # weights that share a scale
# The steps between zero and a block's largest weight. The one with the least error is kept.
_RANGES = {8: (127.0,), 4: (7.1, 7.4, 7.7, 8.0, 8.3, 8.6, 8.9)}
_WEIGHTS_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Packing:
    columns: int
    depth: int
    bits: int
    half: int  # the columns in each half of a panel
    is_gated: bool = False  # a panel's second half multiplies its first

    @staticmethod
    def of(shape: tuple[int, ...], bits: int, machine: Machine, is_gated: bool) -> "Packing":
        if bits < 16 and shape[1] % 8:
            raise CompileError(f"integer weights need widths that 8 divides, got {shape[1]}")
        return Packing(shape[0], shape[1], bits, 32 if machine.is_gpu else machine.lanes, is_gated)

    @property
    def width(self) -> int:
        return 2 * self.half

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    @property
    def block(self) -> int:
        return math.gcd(self.depth, _BLOCK if self.bits < 16 else 8)

    @property
    def per_word(self) -> int:
        return 32 // self.bits if self.bits < 16 else 1

    @property
    def dtype(self) -> str:
        return f"float{self.bits}" if self.bits >= 16 else "uint32"

    @property
    def scale_words(self) -> int:
        """A block starts with these. Each has the bfloat16 scales of a column from both halves."""
        return self.half if self.bits < 16 else 0

    @property
    def shape(self) -> list[int]:
        """Panels, their blocks, and a block's elements."""
        elements = self.scale_words + self.block // self.per_word * self.width
        return [self.panels, self.depth // self.block, elements]

    def arrange(self, columns: np.ndarray) -> np.ndarray:
        """Pads and orders the first axis, as (panels, width, ...)."""
        parts = np.split(columns, 2) if self.is_gated else [columns]
        each, rest = self.width // len(parts), columns.shape[1:]
        padding = [(0, self.panels * each - len(parts[0]))] + [(0, 0)] * len(rest)
        return np.concatenate([np.pad(p, padding).reshape(-1, each, *rest) for p in parts], axis=1)

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        """`matrix` has a row for each column of the product."""
        if self.bits >= 16:
            panels = self.arrange(_as_floats(matrix, self.bits))
            return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(self.shape)
        words, scales = map(self.arrange, _as_integers(matrix, self.bits))
        words = words.transpose(0, 2, 3, 1).reshape(*self.shape[:2], -1)
        scales = scales.view("uint32").swapaxes(1, 2)
        paired = scales[..., : self.half] >> 16 | scales[..., self.half :]
        return np.ascontiguousarray(np.concatenate([paired, words], axis=2))


def top_mask(bits: int) -> int:
    return (1 << 32) - (1 << (32 - bits))


def rounded(matrix: np.ndarray, bits: int) -> np.ndarray:
    """The float32 weights that a packed matrix stands for."""
    if bits >= 16:
        return _as_floats(matrix, bits).astype("float32")
    words, scales = _as_integers(matrix, bits)
    shifts = np.arange(32 - bits, -1, -bits, dtype="uint32")
    values = (words[..., None] << shifts & top_mask(bits)).view("int32").astype("float32")
    return (values * scales[..., None, None]).reshape(matrix.shape)


def _as_floats(matrix: np.ndarray, bits: int) -> np.ndarray:
    if bits == 16 and (largest := np.abs(matrix).max()) > np.finfo("float16").max:
        raise CompileError(f"expected weights that float16 can hold, got {largest:g}")
    return matrix.astype(f"float{bits}", copy=False)


def _as_integers(matrix: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Words as (columns, blocks, words), and the scale of each block."""
    block = math.gcd(matrix.shape[1], _BLOCK)
    blocks = matrix.reshape(-1, block * bits // 32, 32 // bits)
    parts = np.array_split(blocks, -(-matrix.size // _WEIGHTS_AT_ONCE))
    words, scales = (
        np.concatenate(done) for done in zip(*(_best(p, bits) for p in parts), strict=True)
    )
    return words.reshape(len(matrix), -1, blocks.shape[1]), scales.reshape(len(matrix), -1)


def _best(blocks: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    weights, limit = np.ascontiguousarray(blocks.reshape(len(blocks), -1).T), 1 << (bits - 1)
    # The largest weight goes to the negative end, which has one more step.
    highest, lowest = weights.max(axis=0), weights.min(axis=0)
    peak = np.where(highest > -lowest, -highest, -lowest)
    ratios = weights / np.where(peak != 0, peak, 1)

    def fit(steps: float) -> tuple[np.ndarray, np.ndarray]:
        """The step with the least error for these whole numbers, and how much they explain."""
        whole = np.clip(np.rint(ratios * np.float32(steps)), -limit, limit - 1)
        along, squares = (whole * ratios).sum(axis=0), np.maximum((whole * whole).sum(axis=0), 1)
        return along / squares, along * along / squares

    steps, explained = map(np.stack, zip(*map(fit, _RANGES[bits]), strict=True))
    unit = np.float32(2.0 ** (bits - 32))
    scale = steps[explained.argmax(axis=0), np.arange(len(blocks))] * peak * unit
    scale = (scale.view("uint32") + 0x8000 & 0xFFFF0000).view("float32")
    # A scale that would be subnormal is slow to use, and its weights are as good as zero.
    scale[np.abs(scale) < np.finfo("float32").tiny] = 0
    whole = np.clip(np.rint(weights / np.where(scale != 0, scale / unit, 1)), -limit, limit - 1)
    digits = (whole.astype("int32").view("uint32") & (2 * limit - 1)).T.reshape(blocks.shape)
    return np.bitwise_or.reduce(digits << np.arange(0, 32, bits, dtype="uint32"), axis=2), scale
