"""Adds a GPU's kernels to a library's embedded modules, in TVM's layout."""

import struct
from collections.abc import Iterable, Sequence

import tvm

from ..device_code import DeviceKernel
from ..device_code.spirv import MOST_PUSHED

# By language: the module's kind, its format, and whether each kernel's code is stored apart.
_FORMS = {
    "cuda": ("cuda", "cuda", False),
    "hip": ("hip", "hip", False),
    "opencl": ("opencl", "cl", False),
    "metal": ("metal", "metal", True),
    "spirv": ("vulkan", "vulkan", True),
}


def _counted(items: Iterable[bytes]) -> bytes:
    items = [*items]
    return struct.pack("<Q", len(items)) + b"".join(items)


def _framed(data: bytes | str) -> bytes:
    data = data.encode() if isinstance(data, str) else data
    return struct.pack("<Q", len(data)) + data


def _tree(imports: list[list[int]]) -> bytes:
    """Where each module's imports start in one list of them all, and that list."""
    starts = [sum(map(len, imports[:at])) for at in range(len(imports) + 1)]
    lists = starts, [child for children in imports for child in children]
    return b"".join(_counted(struct.pack("<Q", n) for n in numbers) for numbers in lists)


def _signature(kernel: DeviceKernel) -> bytes:
    names = ["handle"] * len(kernel.tensors) + [dtype for _, dtype in kernel.numbers]
    types = (struct.pack("<BBH", t.type_code, t.bits, 1) for t in map(tvm.DataType, names))
    tags, no_tensor_maps = map(_framed, kernel.tags), [bytes(4)] * len(names)
    return _framed(kernel.name) * 2 + _counted(types) + _counted(tags) + _counted(no_tensor_maps)


def _own_code(kernel: DeviceKernel, language: str) -> bytes:
    is_uniform, words = len(kernel.numbers) > MOST_PUSHED, len(kernel.code) // 4
    head = struct.pack("<IQ", is_uniform, words) if language == "spirv" else b""
    return _framed(kernel.name) + _framed(head + kernel.code)


def added(modules: bytes, language: str, kernels: Sequence[DeviceKernel]) -> bytes:
    """`modules` are the bytecode and the host's code that it imports, which imports the new one."""
    kind, form, is_apart = _FORMS[language]
    if is_apart:
        code = _counted(_own_code(kernel, language) for kernel in kernels)
    else:
        code = _framed(b"".join(kernel.code for kernel in kernels))
    module = _framed(kind) + _framed(_framed(form) + _counted(map(_signature, kernels)) + code)
    before, rest = _tree([[1], []]), modules[8:]
    assert rest.startswith(before)
    return _framed(_tree([[1], [2], []]) + rest.removeprefix(before) + module)
