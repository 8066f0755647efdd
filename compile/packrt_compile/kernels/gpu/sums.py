"""A tile's long sums, which a thread adds up in blocks that then join their totals."""

from ..code import Expr, Index, constant, load
from ..sums import corrected
from .code import GpuCode

_BLOCK_DEPTH = 512


class LongSums:
    def __init__(self, code: GpuCode, totals: Expr, steps: Index, each: int) -> None:
        """Each of the `steps` adds `each` terms to `recent`. The totals start at zero."""
        self._code, self._totals, self._steps = code, totals, steps
        self._count, self._dtype = int(totals.shape[0]), str(totals.ty.dtype)
        self._every = max(_BLOCK_DEPTH // each, 1)
        self.recent, self._lost = (code.zeros(self._count, self._dtype) for _ in range(2))

    def after(self, done: Index) -> None:
        code, buffers = self._code, (self._totals, self._lost, self.recent)
        with code.when(code.split(self._steps - done, self._every)[1] < 1):
            with code.unrolled(self._count) as at:
                values = *corrected(code, *(load(x, at) for x in buffers)), constant(0, self._dtype)
                for buffer, value in zip(buffers, values, strict=True):
                    code.store(buffer, at, value)
