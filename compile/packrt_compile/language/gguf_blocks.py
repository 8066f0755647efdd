"""A GGUF tensor's values, and the integers and scales that they consist of.

The package `gguf` knows each type's bits. With a block's own factor set to 1 and its offset to 0,
it gives whole numbers: the digits, times any scale of their run.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from ..ir.encodings import PARTS
from .stored import Stored

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": ml_dtypes.bfloat16}
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class _Block:
    factor: int  # the byte at which its float16 factor is
    has_offset: bool = False  # whether another float16 follows, for what is added
    run: int = 0  # how many weights share a scale of their own, if any do
    middle: int = 0  # of the digits' range


_BLOCKS = {
    **dict.fromkeys(("Q8_0", "Q5_0", "Q4_0", "IQ4_NL"), _Block(0)),
    **dict.fromkeys(("Q5_1", "Q4_1"), _Block(0, True, 0, 8)),
    **dict.fromkeys(("Q5_K", "Q4_K"), _Block(0, True, 32, 8)),
    "Q2_K": _Block(80, True, 16),
    "Q3_K": _Block(108, run=16),
    "Q6_K": _Block(208, run=16),
    "IQ4_XS": _Block(0, run=32),
}


def stored(tensor: Any) -> Stored:
    shape, kind = tuple(map(int, reversed(tensor.shape))), tensor.tensor_type
    if kind.name in _FLOATS:
        dtype = np.dtype(_FLOATS[kind.name])
        return Stored(shape, dtype.name, lambda: np.array(tensor.data).view(dtype).reshape(shape))
    block = _BLOCKS.get(kind.name) if len(shape) == 2 else None
    values = partial(gguf.dequantize, tensor.data, kind)
    return Stored(
        shape, "float32", values, partial(_parts, tensor, shape, block) if block else None
    )


def _parts(tensor: Any, shape: tuple[int, ...], block: _Block) -> np.ndarray:
    whole = np.empty(shape, PARTS)
    for first in range(0, len(whole), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        _fill(
            whole[rows].reshape(-1, block.run or 32), tensor.data[rows], tensor.tensor_type, block
        )
    return whole


def _fill(runs: np.ndarray, raw: np.ndarray, kind: Any, block: _Block) -> None:
    blocks = np.array(raw).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    halves, at = blocks.view("float16"), block.factor // 2
    scales = halves[:, at].astype("float32").repeat(len(runs) // len(blocks))[:, None]
    offsets = np.zeros_like(scales)
    # `gguf` takes sixteen rows at a time, so the blocks are given as one.
    row = blocks.reshape(1, -1)
    if block.has_offset:
        halves[:, at] = 0
        offsets = gguf.dequantize(row, kind).reshape(runs.shape)[:, :1]
        halves[:, at + 1] = 0
    halves[:, at] = 1
    digits = gguf.dequantize(row, kind).reshape(runs.shape).astype("int16")
    if block.run:
        common = np.maximum(np.gcd.reduce(digits, axis=1, keepdims=True), 1)
        digits, scales = digits // common, scales * common
    # A run without a scale is its offset throughout.
    digits, scales = digits * (scales != 0), np.where(scales != 0, scales, offsets)
    shifts = np.divide(offsets, scales, out=np.zeros_like(scales), where=scales != 0)
    runs["digit"], runs["scale"], runs["zero"] = (
        digits - block.middle,
        scales,
        -shifts - block.middle,
    )
