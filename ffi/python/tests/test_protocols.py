"""The array API's DLPack methods, the C exchange table and the buffer protocol."""

import ctypes
import hashlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
import tvm_ffi.testing

import packrt

from dlpack_structs import (
    COPIED,
    READ_ONLY,
    Deleter,
    DLTensor,
    Handmade,
    Managed,
    SetError,
    flags_of,
    table_of,
)
from support import Producer, placed


def frozen(offset: int = 0) -> packrt.Tensor:
    array = placed(np.ones(4, "f4"), offset)
    array.flags.writeable = False
    return packrt.from_dlpack(array)


@pytest.mark.parametrize(
    ("version", "name"),
    [(None, ""), ((0, 8), ""), ((1, 0), "_versioned"), ((9, 0), "_versioned")],
)
def test_a_capsule_is_consumed_once(version: tuple[int, int] | None, name: str) -> None:
    tensor = packrt.empty(3)
    capsule = tensor.__dlpack__(max_version=version)
    assert f'"dltensor{name}"' in repr(capsule)
    assert packrt.from_dlpack(capsule).data_ptr() == tensor.data_ptr()
    with pytest.raises(ValueError, match=f"not been consumed.*used_dltensor{name}"):
        packrt.from_dlpack(capsule)


def test_the_producers_options() -> None:
    tensor = packrt.tensor(np.arange(3))
    assert tensor.__dlpack_device__() == (1, 0)
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=False)) == 0
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), copy=True)) == COPIED
    copy = np.from_dlpack(tensor, device="cpu", copy=True)
    assert (copy.tolist(), np.shares_memory(copy, tensor.numpy())) == ([0, 1, 2], False)
    with pytest.raises(BufferError, match="copy=False"):
        tensor.__dlpack__(dl_device=(2, 0), copy=False)
    with pytest.raises(BufferError, match="no device"):
        tensor.__dlpack__(dl_device=(99, 0))
    with pytest.raises(ValueError, match="expected None as the stream for cpu, got 1"):
        tensor.__dlpack__(stream=1)


def test_the_consumers_options() -> None:
    producer = Producer(np.arange(3))
    packrt.from_dlpack(producer, device="cpu", copy=False)
    assert producer.requests == [{"max_version": (1, 3), "copy": False}]
    with pytest.raises(ValueError, match="copy=False, but the array is on cpu"):
        packrt.from_dlpack(producer, device="cuda", copy=False)


def test_the_producer_downloads_from_a_device_that_we_lack() -> None:
    class OnOneApi(Producer):
        def __dlpack_device__(self) -> tuple[int, int]:
            return 14, 0

    producer = OnOneApi(np.arange(3))
    assert packrt.from_dlpack(producer, device="cpu").numpy().tolist() == [0, 1, 2]
    assert producer.requests[0]["dl_device"] == (1, 0)


def test_read_only_memory_stays_so(kernels: packrt.Module) -> None:
    tensor = frozen()
    assert tensor.readonly
    assert flags_of(tensor.__dlpack__(max_version=(1, 0))) == READ_ONLY
    assert not packrt.from_dlpack(tensor.__dlpack__(copy=True)).readonly
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    with pytest.raises(ValueError, match="read-only"):
        tensor.copy_from(np.zeros(4, "f4"))
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"x").readinto(tensor)
    with pytest.raises(ValueError, match="wrote to a read-only"):
        kernels["add_f32"](tensor, tensor, frozen(offset=4))


def test_null_strides_an_offset_and_a_null_deleter(kernels: packrt.Module) -> None:
    source = Handmade(3)
    source.managed.tensor.byte_offset = 8
    source.managed.deleter = Deleter()
    kernels["add_f32"](source, source, source)
    assert list(source.data) == [0, 1, 4, 6, 8, 5, 6, 7]


def test_the_deleter_runs_once_after_the_last_user() -> None:
    source = Handmade(2, 4)
    user = torch.from_dlpack(packrt.from_dlpack(source))
    assert (source.deletions, user[1, 0]) == (0, 4)
    del user
    assert source.deletions == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda managed: setattr(managed, "version", (2, 0)), "DLPack 1.x, got 2.0"),
        (lambda managed: setattr(managed.tensor, "code", 200), "code 200"),
        (lambda managed: setattr(managed.tensor, "ndim", -1), "axes"),
        (lambda managed: setattr(managed.tensor, "data", None), "null data"),
    ],
)
def test_a_bad_description_stays_with_its_capsule(damage: Callable[..., Any], message: str) -> None:
    source = Handmade(8)
    damage(source.managed)
    capsule = source.__dlpack__()
    with pytest.raises(BufferError, match=message):
        packrt.from_dlpack(capsule)
    assert source.deletions == 0
    assert "used" not in repr(capsule)


def test_a_producer_that_gives_no_capsule() -> None:
    with pytest.raises(TypeError, match="expected a capsule from .*Liar.__dlpack__, got int"):
        packrt.from_dlpack(type("Liar", (), {"__dlpack__": lambda *_, **__: 1})())


def test_pytorchs_table_is_used(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    assert packrt.from_dlpack(torch.arange(2)).numpy().tolist() == [0, 1]


def test_our_table() -> None:
    table, tensor = table_of(packrt.Tensor), packrt.from_dlpack(np.zeros((2, 3), "i2").T)
    described = DLTensor()
    assert table.describe(tensor, ctypes.byref(described)) == 0
    assert (described.data, described.bits) == (tensor.data_ptr(), 16)
    assert (described.shape[:2], described.strides[:2]) == ([3, 2], [1, 3])

    managed, result = ctypes.POINTER(Managed)(), ctypes.py_object()
    assert table.export(tensor, ctypes.byref(managed)) == 0
    assert table_of(torch.Tensor).adopt(managed, ctypes.byref(result)) == 0
    assert result.value.data_ptr() == tensor.data_ptr()
    with pytest.raises(TypeError):
        table.export("not a tensor", ctypes.byref(managed))

    errors = []
    on_error = SetError(lambda _, kind, message: errors.append(kind))
    assert table.allocate(ctypes.byref(described), ctypes.byref(managed), None, on_error) == 0
    assert table.adopt(managed, ctypes.byref(result)) == 0
    assert (result.value.shape, result.value.dtype) == ((3, 2), "int16")
    described.code = 200
    assert table.allocate(ctypes.byref(described), ctypes.byref(managed), None, on_error) == -1
    assert errors == [b"ValueError"]

    stream = ctypes.c_void_p(5)
    assert (table.current_stream(1, 0, ctypes.byref(stream)), stream.value) == (0, None)


def test_tvm_ffi_takes_and_makes_our_tensors() -> None:
    tensor = packrt.empty(3)
    # Through the table, a result comes back in the class of the arguments.
    back = tvm_ffi.get_global_func("testing.echo")(tensor)
    assert (type(back), back.data_ptr()) == (packrt.Tensor, tensor.data_ptr())
    assert packrt.from_dlpack(tvm_ffi.from_dlpack(tensor)).data_ptr() == tensor.data_ptr()


def test_the_buffer_protocol() -> None:
    array = np.arange(6, dtype="i4").reshape(2, 3)
    view = memoryview(packrt.from_dlpack(array.T))
    assert (view.format, view.shape, view.strides, view.readonly) == ("i", (3, 2), (4, 12), False)
    view[2, 0] = 9
    assert array[0, 2] == 9
    assert hashlib.sha256(packrt.from_dlpack(array)).digest() == hashlib.sha256(array).digest()
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha256(packrt.from_dlpack(array.T))
    with pytest.raises(BufferError, match="no format for bfloat16"):
        memoryview(packrt.empty(1, "bfloat16"))
