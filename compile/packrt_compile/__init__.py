"""Compiles ONNX and PyTorch models to libraries that packrt and TVM run."""

from .compiler import Report, compile
from .errors import CompileError

__all__ = ["CompileError", "Report", "compile"]
