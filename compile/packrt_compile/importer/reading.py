"""Reads an ONNX file so that each weight is in memory only once.

Protobuf would hold the whole file twice, so it is given one of the graph's fields at a time.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ..errors import CompileError
from ..files import refuse_lfs_pointer
from ..ir.program import LARGEST_SMALL_CONSTANT

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_FIXED_BYTES = {1: 8, 5: 4}  # by the wire type


def read(
    path: Path, fetch: Callable[[Path], object]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]] | None:
    """The model and, apart from it, its large constants; or None if it is not ONNX.

    `fetch` is asked for any file of weights that is not beside it.
    """
    model = onnx.ModelProto()
    weights: dict[str, np.ndarray] = {}
    try:
        with path.open("rb") as file:
            for number, start, end in _fields(file, path.stat().st_size):
                if number != _GRAPH:
                    model.MergeFromString(_between(file, start, end))
                    continue
                for _, first, last in _fields(file, end):
                    part = onnx.GraphProto.FromString(_between(file, first, last))
                    _read_all_external(part, path, fetch)
                    if large := _large_constant(part):
                        weights.update([large])
                    else:
                        model.graph.MergeFrom(part)
    except DecodeError:
        return None
    for function in model.functions:
        _read_all_external(function, path, fetch)
    return (model, weights) if model.graph.output and model.opset_import else None


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each one's number, start and end. The file is left at the start of its content."""

    def number() -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = int.from_bytes(file.read(1) or b"\xff", "little")
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise DecodeError

    while (start := file.tell()) < end:
        field, kind = divmod(number(), 8)
        length = _FIXED_BYTES.get(kind) or number() * (kind == 2)
        if not field or (last := file.tell() + length) > end:
            raise DecodeError
        yield field, start, last
        file.seek(last)


def _between(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _large_constant(part: onnx.GraphProto) -> tuple[str, np.ndarray] | None:
    named = [(tensor.name, tensor) for tensor in part.initializer]
    for node in (
        node for node in part.node if node.op_type == "Constant" and node.output and not node.domain
    ):
        named += [(node.output[0], given.t) for given in node.attribute if given.name == "value"]
    for name, tensor in named:
        if _bytes_of(tensor) > LARGEST_SMALL_CONSTANT:
            return name, to_array(tensor)
    return None


def to_array(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        shape = list(tensor.dims)
        raise CompileError(
            f"expected `{tensor.name}` to hold a tensor of the shape {shape}"
        ) from error


def _bytes_of(tensor: onnx.TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return max(math.prod(tensor.dims), 0) * dtype.itemsize


def _read_all_external(
    body: onnx.GraphProto | onnx.FunctionProto, model: Path, fetch: Callable[[Path], object]
) -> None:
    attributes = [attribute for node in body.node for attribute in node.attribute]
    for tensor in (*getattr(body, "initializer", ()), *(attribute.t for attribute in attributes)):
        if tensor.data_location == tensor.EXTERNAL:
            _read_external(tensor, model, fetch)
    for attribute in (attribute for attribute in attributes if attribute.HasField("g")):
        _read_all_external(attribute.g, model, fetch)


def _read_external(tensor: onnx.TensorProto, model: Path, fetch: Callable[[Path], object]) -> None:
    """ONNX's own reader refuses links, of which Hugging Face's cache consists."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = (
        Path(entries.get("location", "..").replace("\\", "/")),
        entries.get("offset", "0"),
    )
    if location.is_absolute() or ".." in location.parts or not offset.isdecimal():
        raise CompileError(f"expected the data of `{tensor.name}` beside the model, got {entries}")
    if not (path := model.parent / location).exists():
        fetch(location)
    if not path.is_file():
        raise CompileError(f"{model} keeps its weights in {location}, which is not beside it")
    # A type of less than a byte takes less room, which only the stated length shows.
    stated, size = entries.get("length", ""), _bytes_of(tensor)
    size, there = (
        min(size, int(stated)) if stated.isdecimal() else size,
        path.stat().st_size - int(offset),
    )
    if there < size:
        refuse_lfs_pointer(path)
        raise CompileError(
            f"{location} is cut short: expected {size} bytes for `{tensor.name}`, "
            f"got {max(there, 0)}"
        )
    with path.open("rb") as file:
        tensor.raw_data = _between(file, int(offset), int(offset) + size)
    tensor.data_location = tensor.DEFAULT
