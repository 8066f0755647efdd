"""The forms in which a matrix's weights can be stored.

A word of 32 bits holds several weights of one column, the first in its lowest bits. A kernel moves
the one that it wants to the top and converts the whole word, so the scales include that shift.
"""

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from ..errors import CompileError

TABLE_BITS = 8  # the least for an embedding and for the logits, which suffer most from rounding


# For each weight that a model has as (digit - zero) * scale. The digit fits int8.
PARTS = np.dtype([("scale", "float32"), ("digit", "int16"), ("zero", "float32")])


def top_mask(bits: int) -> int:
    return (1 << 32) - (1 << (32 - bits))


@dataclass(frozen=True, repr=False)
class Encoding:
    name: str
    bits: int
    # A float of that size, the top bits of a float32, or an integer times its block's scale.
    kind: Literal["float", "top", "scaled"]
    exact_for: str = ""  # the type that it holds without rounding
    block: int = 8  # the most weights of a column that are read together, and share any scale
    # The steps to try between zero and a block's largest weight. The least error wins.
    ranges: tuple[float, ...] = ()
    scale_bits: int = 16
    has_zeros: bool = False  # whether each block has a number that is taken from its integers
    allows_bytes: bool = False  # whether its model lets the activations be rounded to 8 bits

    def __repr__(self) -> str:
        return self.name

    @property
    def dtype(self) -> str:
        return f"float{self.bits}" if self.kind == "float" else "uint32"

    @property
    def per_word(self) -> int:
        return 1 if self.kind == "float" else 32 // self.bits

    @property
    def depth_unit(self) -> int:
        """What must divide the number of weights in a column."""
        return 8 if self.kind == "scaled" else self.per_word

    def padding(self, depth: int) -> int:
        """The zeros that a column needs, which make whole blocks if it needs any."""
        return -depth % self.block if depth % self.depth_unit else 0

    def block_for(self, depth: int) -> int:
        return math.gcd(depth, self.block)

    def encode(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """For (columns, depth): each column's words, and any scales and zeros of its blocks."""
        if matrix.dtype == PARTS:
            first, unit = matrix[:, :: self.block], np.float32(2.0 ** (32 - self.bits))
            rows = [first["scale"] / unit, *[first["zero"] * unit] * self.has_zeros]
            return self._words(matrix["digit"], len(matrix)), np.stack(
                rows, axis=2, dtype="float32"
            )
        if self.kind == "scaled":
            blocks = matrix.astype("float32").reshape(-1, self.block_for(matrix.shape[1]))
            if not np.isfinite(blocks).all():
                raise CompileError(f"expected finite weights for {self.name}, got {blocks.sum()}")
            whole, scales = self._fit(np.ascontiguousarray(blocks.T))
            return self._words(whole.T, len(matrix)), scales.reshape(len(matrix), -1)
        with np.errstate(over="ignore"):
            narrow = matrix.astype(self.exact_for, order="C", copy=False)
        if matrix.dtype != narrow.dtype and (is_lost := np.isinf(narrow) > np.isinf(matrix)).any():
            largest = float(abs(matrix[is_lost]).max())
            raise CompileError(f"expected weights that {self.exact_for} can hold, got {largest:g}")
        return narrow.view(self.dtype), None

    def rounded(self, matrix: np.ndarray) -> np.ndarray:
        """The float32 weights that an encoded matrix stands for."""
        words, scales = self.encode(matrix)
        if scales is None:
            return words.view(self.exact_for).astype("float32")
        tops = words[..., None] << self._shifts()[::-1] & top_mask(self.bits)
        values = tops.view("int32").astype("float32").reshape(*scales.shape, -1)
        return (values * scales[..., None]).reshape(matrix.shape)

    def _words(self, whole: np.ndarray, columns: int) -> np.ndarray:
        digits = whole.astype("int32").view("uint32") & ((1 << self.bits) - 1)
        return np.bitwise_or.reduce(
            digits.reshape(columns, -1, self.per_word) << self._shifts(), axis=2
        )

    def _shifts(self) -> np.ndarray:
        return np.arange(0, 32, self.bits, dtype="uint32")

    def _fit(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whole numbers and a scale for each column of `weights`, which is a block."""
        limit = 1 << (self.bits - 1)
        # The largest weight goes to the negative end, which has one more step.
        highest, lowest = weights.max(axis=0), weights.min(axis=0)
        peak = np.where(highest > -lowest, -highest, -lowest)
        ratios = weights / np.where(peak != 0, peak, 1)

        def fit(steps: float) -> tuple[np.ndarray, np.ndarray]:
            """The step with the least error for these whole numbers, and how much they explain."""
            whole = np.clip(np.rint(ratios * np.float32(steps)), -limit, limit - 1)
            along, squares = (whole * ratios).sum(0), np.maximum((whole * whole).sum(0), 1)
            return along / squares, along * along / squares

        steps, explained = map(np.stack, zip(*map(fit, self.ranges), strict=True))
        unit = np.float32(2.0 ** (self.bits - 32))
        scale = steps[explained.argmax(axis=0), np.arange(len(peak))] * peak * unit
        scale = (scale.view("uint32") + 0x8000 & 0xFFFF0000).view("float32")
        # A scale that would be subnormal is slow to use, and its weights are as good as zero.
        scale[np.abs(scale) < np.finfo("float32").tiny] = 0
        whole = np.rint(weights / np.where(scale != 0, scale / unit, 1))
        return np.clip(whole, -limit, limit - 1), scale


def as_given(parts: np.ndarray, allows_bytes: bool) -> Encoding | None:
    """One that holds (columns, depth) of `PARTS` exactly."""
    for block in (128, 64, 32, 16, 8):
        if parts.shape[1] % block or (allows_bytes and block > 32):
            continue
        blocks = parts.reshape(-1, block)
        if all((blocks[name] == blocks[name][:, :1]).all() for name in ("scale", "zero")):
            bits = 4 if parts["digit"].min() >= -8 and parts["digit"].max() < 8 else 8
            name, has_zeros = f"int{bits} as given", bool(blocks["zero"][:, 0].any())
            return Encoding(name, bits, "scaled", "", block, (), 32, has_zeros, allows_bytes)
    return None


ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("f32", 32, "float", "float32"),
        Encoding("f16", 16, "float", "float16"),
        Encoding("bf16", 16, "top", np.dtype(ml_dtypes.bfloat16).name),
        Encoding("int8", 8, "scaled", block=32, ranges=(127.0,)),
        Encoding("int4", 4, "scaled", block=32, ranges=(7.1, 7.4, 7.7, 8.0, 8.3, 8.6, 8.9)),
    )
}
