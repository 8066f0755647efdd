"""From ONNX to the compiler's graph."""

from . import arithmetic, indexing, layers, movement, quantized, recurrent, resize, windows
from .walk import import_model

# Importing these registers their converters.
_CONVERTERS = (arithmetic, indexing, layers, movement, quantized, recurrent, resize, windows)

__all__ = ["import_model"]
