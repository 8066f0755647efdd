"""Every type and layout crosses between the frameworks without a copy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import packrt

from support import Producer

jax.config.update("jax_platforms", "cpu")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
STANDARD = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
IN_TORCH = ["bfloat16", *(f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))]
IN_TORCH += ["float8_e8m0fnu"]
EXTENDED = [*IN_TORCH, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]


def sample(name: str) -> np.ndarray:
    """All 256 byte values, apart from those that are not booleans."""
    raw = np.arange(256, dtype="u1")
    return (raw % 2 if name == "bool" else raw).view(getattr(ml_dtypes, name, name))


@pytest.mark.parametrize("name", STANDARD + EXTENDED)
def test_numpy_types(name: str) -> None:
    array = sample(name)
    tensor = packrt.from_dlpack(array)
    assert (tensor.dtype, tensor.data_ptr()) == (name, array.ctypes.data)
    results = [tensor.numpy(), np.asarray(tensor)]
    if name in STANDARD:
        assert packrt.from_dlpack(Producer(array)).dtype == name
        results.append(np.from_dlpack(tensor))
    for back in results:
        assert (back.dtype, back.ctypes.data) == (array.dtype, array.ctypes.data)


@pytest.mark.parametrize("name", STANDARD + IN_TORCH)
@pytest.mark.parametrize("wrap", [lambda x: x, Producer], ids=["table", "protocol"])
def test_torch_types(name: str, wrap: Callable[..., Any]) -> None:
    array = torch.from_numpy(sample(name).view("u1")).view(getattr(torch, name))
    tensor = packrt.from_dlpack(wrap(array))
    assert (tensor.dtype, tensor.data_ptr()) == (name, array.data_ptr())
    assert packrt.tensor(tensor).numpy().tobytes() == sample(name).tobytes()
    back = torch.from_dlpack(tensor)
    assert (back.dtype, back.data_ptr()) == (array.dtype, array.data_ptr())
    assert packrt.empty(1, array.dtype).dtype == name


def test_torch_packed_float4() -> None:
    array = torch.arange(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensor = packrt.from_dlpack(array)
    back = torch.from_dlpack(tensor)
    assert (back.dtype, back.data_ptr()) == (array.dtype, array.data_ptr())
    with pytest.raises(TypeError, match="no type for float4"):
        tensor.numpy()


@pytest.mark.parametrize("name", STANDARD + EXTENDED)
def test_jax_types(name: str) -> None:
    with jax.enable_x64():
        ours = packrt.tensor(sample(name))
        array = jnp.from_dlpack(ours)
        assert (array.dtype.name, array.unsafe_buffer_pointer()) == (name, ours.data_ptr())
        back = packrt.from_dlpack(array)
        assert (back.dtype, back.data_ptr()) == (name, ours.data_ptr())
        assert np.asarray(array).tobytes() == sample(name).tobytes()


LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "compact": lambda x: x,
    "transposed": lambda x: x.swapaxes(0, 2),
    "stepped": lambda x: x[:, ::2, 1::2],
    "offset": lambda x: x[1:],
    "one row": lambda x: x[:1, :1],
    "scalar": lambda x: x[1, 1, 1, ...],
    "empty": lambda x: x[:, :0],
    "many axes": lambda x: x.reshape(1, 2, 1, 3, 1, 2, 1, 2, 1, 1).swapaxes(1, 3),
}
NUMPY_LAYOUTS = {
    **LAYOUTS,
    "reversed": lambda x: x[::-1, :, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (5, 4)),
    "overlapping": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel(), 3),
    "subclass": lambda x: x.view(np.recarray),
}
TORCH_LAYOUTS = {
    **LAYOUTS,
    "expanded": lambda x: x[:1].expand(5, 3, 4),
    "channels last": lambda x: x[None].contiguous(memory_format=torch.channels_last),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("layout", NUMPY_LAYOUTS)
@pytest.mark.parametrize("wrap", [lambda x: x, Producer], ids=["fields", "protocol"])
def test_numpy_layouts(layout: str, wrap: Callable[..., Any]) -> None:
    array = NUMPY_LAYOUTS[layout](np.arange(24.0).reshape(2, 3, 4))
    tensor = packrt.from_dlpack(wrap(array))
    assert (tensor.shape, tensor.is_contiguous()) == (array.shape, array.flags.c_contiguous)
    np.testing.assert_array_equal(packrt.tensor(tensor), array)
    for back in (tensor.numpy(), np.from_dlpack(tensor)):
        np.testing.assert_array_equal(back, array)
        assert back.flags.writeable == array.flags.writeable
        assert array.size == 0 or back.ctypes.data == array.ctypes.data


@pytest.mark.parametrize("layout", TORCH_LAYOUTS)
def test_torch_layouts(layout: str) -> None:
    array = TORCH_LAYOUTS[layout](torch.arange(24.0).reshape(2, 3, 4))
    tensor = packrt.from_dlpack(array)
    assert packrt.tensor(tensor).numpy().tolist() == array.tolist()
    back = torch.from_dlpack(tensor)
    assert torch.equal(back, array)
    assert array.numel() == 0 or back.data_ptr() == array.data_ptr()


def test_a_strided_bfloat16_array_comes_back() -> None:
    array = np.arange(6).astype(ml_dtypes.bfloat16)[::-2]
    assert packrt.from_dlpack(array).numpy().tolist() == [5, 3, 1]


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(2, ">f4"),
        np.zeros(2, "O"),
        np.zeros(2, "M8[s]"),
        np.zeros(2, "u1,f4")["f1"],
        np.zeros(2, ml_dtypes.float4_e2m1fn),
        torch.tensor([1j]).conj(),
        torch.tensor([1j, 2j]).conj().imag,
        torch.eye(2).to_sparse(),
    ],
    ids=["big-endian", "object", "time", "field", "padded", "conjugate", "negated", "sparse"],
)
def test_what_dlpack_cannot_describe_is_refused(array: Any) -> None:
    with pytest.raises((BufferError, RuntimeError)):
        packrt.from_dlpack(array)


def test_copies_are_separate() -> None:
    array = np.arange(4)
    for copy in (packrt.tensor(array), packrt.from_dlpack(array, copy=True)):
        assert copy.to("cpu") is copy
        copy.copy_from(torch.full([4], 9))
        assert (copy.numpy().tolist(), array.tolist()) == ([9] * 4, [0, 1, 2, 3])
    with pytest.raises(TypeError, match="tensor: expected an object with __dlpack__, got list"):
        packrt.tensor([1])
