"""Writes a GPU's kernel in that device's language: a dialect of C, or SPIR-V.

TVM's own generators will not do. The TVM that pip installs has none for Vulkan, needs AMD's tools
for ROCm, and changes the arithmetic of floats on the way.
"""

from dataclasses import dataclass
from typing import Any

from ..targets.hardware import Device
from . import c, cuda, dialects, spirv
from .walk import Walk
from .writer import Unsupported, Writer

__all__ = ["DeviceKernel", "Unsupported", "translate"]

_OVERLAPPING = "tirx.use_programtic_dependent_launch"  # as TVM spells it
_SHARED_BYTES = "tirx.use_dyn_shared_memory"  # which TVM wants last


@dataclass
class DeviceKernel:
    """It takes `tensors`, `numbers`, and then a number for each axis and for any `shared_bytes`."""

    name: str
    code: bytes
    tensors: list[Any]
    numbers: list[tuple[Any, str]]  # the host's variables, and the types as which they travel
    tags: list[str]
    shared_bytes: int


def translate(
    device: Device, name: str, body: Any, axes: dict[str, Any], size: tuple[int, int], is_wide: bool
) -> DeviceKernel:
    """`axes` has the variable for each of TVM's launch tags. For `is_wide`, see `Walk`.

    `size` is the threads in a block, and the blocks that should fit a multiprocessor together.
    """
    writer = _writer(device.language)
    walk = Walk(writer, axes, is_wide, device.has_vectors)
    walk.statement(body)
    tags = [*axes, *[_OVERLAPPING] * device.overlaps, *[_SHARED_BYTES] * (walk.shared_bytes > 0)]
    code = writer.finish(name, *size)
    return DeviceKernel(name, code, walk.tensors, walk.numbers, tags, walk.shared_bytes)


def _writer(language: str) -> Writer:
    if language == "spirv":
        return spirv.Spirv()
    return cuda.Cuda() if language == "cuda" else c.C(dialects.DIALECTS[language])
