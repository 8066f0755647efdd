"""A library with rounded weights is compared with a source that has the same."""

import numpy as np

from ..errors import CompileError
from ..ir.encodings import Encoding

_WEIGHTS_AT_ONCE = 1 << 17


def checked(name: str, matrix: np.ndarray, encoding: Encoding) -> np.ndarray:
    """What a library holds for (columns, depth), once it is seen to be as close as it can be."""
    if encoding.kind != "scaled":
        return matrix.astype(encoding.exact_for).astype("float32")
    if added := encoding.padding(matrix.shape[1]):
        return checked(name, np.pad(matrix, [(0, 0), (0, added)]), encoding)[:, :-added]
    held, total, worst = np.empty(matrix.shape, "float32"), 0.0, 0.0
    rows, block = max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1), encoding.block_for(matrix.shape[1])
    for part in (slice(first, first + rows) for first in range(0, len(matrix), rows)):
        held[part] = encoding.rounded(matrix[part])
        blocks = matrix[part].astype("float32").reshape(-1, block)
        steps = abs(blocks).max(axis=1, keepdims=True) / (2 ** (encoding.bits - 1) - 1)
        errors = abs(held[part].reshape(blocks.shape) - blocks) / np.maximum(steps, 1e-28)
        total, worst = total + float(errors.sum()), max(worst, float(errors.max()))
    # Plain rounding is off by a quarter of a step on average, and a few weights may be clipped.
    if not (total / matrix.size <= 0.3 and worst <= 2):
        raise CompileError(
            f"wrong result: in `{name}`, weights of {encoding.bits} bits are off by "
            f"{total / matrix.size:.2g} of a step on average, and by up to {worst:.2g}"
        )
    return held


def loss(got: np.ndarray, exact: np.ndarray) -> float:
    """The share by which rounding has moved a result."""
    if got.shape != exact.shape:
        return 1.0
    is_number = np.isfinite(exact) & np.isfinite(got)
    got, exact = (x[is_number].astype("float64") for x in (got, exact))
    return float(np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1))
