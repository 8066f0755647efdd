"""DLPack's C structures, for playing a producer or consumer that is written in C."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from ctypes import py_object as c_object
from typing import Any

READ_ONLY, COPIED = 1, 2


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


Deleter = ctypes.CFUNCTYPE(None, c_void_p)
SetError = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)


class Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("allocate", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, SetError)),
        ("export", ctypes.PYFUNCTYPE(c_int, c_object, c_void_p)),
        ("adopt", ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("describe", ctypes.PYFUNCTYPE(c_int, c_object, c_void_p)),
        ("current_stream", ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, c_void_p)),
    )


_pointer = ctypes.PYFUNCTYPE(c_void_p, c_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new = ctypes.PYFUNCTYPE(c_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_VERSIONED = b"dltensor_versioned"


def managed_in(capsule: Any) -> Managed:
    return Managed.from_address(_pointer(capsule, _VERSIONED))


def flags_of(capsule: Any) -> int:
    return managed_in(capsule).flags


def table_of(array_class: Any) -> ExchangeTable:
    capsule = array_class.__dlpack_c_exchange_api__
    return ExchangeTable.from_address(_pointer(capsule, b"dlpack_exchange_api"))


class Handmade:
    """Floats 0 to 7, described field by field. It must outlive every tensor made from it."""

    def __init__(self, *shape: int) -> None:
        self.deletions = 0
        self.data, self.shape = (ctypes.c_float * 8)(*range(8)), (c_int64 * len(shape))(*shape)
        tensor = DLTensor(ctypes.addressof(self.data), (1, 0), len(shape), 2, 32, 1, self.shape)
        self.managed = Managed((1, 0), None, Deleter(self._delete), 0, tensor)

    def _delete(self, _: int) -> None:
        self.deletions += 1

    def __dlpack__(self, **_: Any) -> Any:
        return _new(ctypes.addressof(self.managed), _VERSIONED, None)


class OnStream:
    """An array of a library that has an exchange table, and works on the stream `handle`."""

    def __init__(self, tensor: Any, handle: int) -> None:
        self.tensor = tensor
        _working_on.value = handle


def _export(array: OnStream, out: int) -> int:
    return table_of(type(array.tensor)).export(array.tensor, out)


def _current_stream(_kind: int, _index: int, out: int) -> int:
    c_void_p.from_address(out).value = _working_on.value
    return 0


_working_on, _table = c_void_p(), ExchangeTable((1, 3))
_table.export = type(_table.export)(_export)
_table.current_stream = type(_table.current_stream)(_current_stream)
_TABLE_NAME = b"dlpack_exchange_api"
OnStream.__dlpack_c_exchange_api__ = _new(ctypes.addressof(_table), _TABLE_NAME, None)


class OnDevice(Handmade):
    """Another library's float32 array over `tensor`'s memory. Like a PyTorch parameter, it can only
    be had through its exchange table."""

    def __init__(self, tensor: Any, handle: int) -> None:
        super().__init__(*tensor.shape)
        self.tensor, self.managed.tensor.data = tensor, tensor.data_ptr()
        self.managed.tensor.device[:] = tensor.__dlpack_device__()
        _working_on.value = handle

    def __dlpack__(self, **_: Any) -> Any:
        raise BufferError("it requires a gradient")


def _lend(array: OnDevice, out: int) -> int:
    c_void_p.from_address(out).value = ctypes.addressof(array.managed)
    return 0


_own_table = ExchangeTable((1, 3), current_stream=_table.current_stream)
_own_table.export = type(_table.export)(_lend)
OnDevice.__dlpack_c_exchange_api__ = _new(ctypes.addressof(_own_table), _TABLE_NAME, None)
