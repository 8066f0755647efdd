"""Libraries that `packrt-export` made. Each test runs with packrt, and with TVM's own runtime."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi

import packrt

from support import blocks, run_python

KERNELS, PROBES = (os.environ[f"PACKRT_TEST_{name}"] for name in ("KERNELS", "PROBES"))


@pytest.fixture(params=[packrt, tvm_ffi], ids=["packrt", "tvm_ffi"])
def host(request):
    return request.param


@pytest.fixture
def example(host):
    return host.load_module(KERNELS)


@pytest.fixture
def probes(host):
    return host.load_module(PROBES)


def test_arrays_are_not_copied(example, probes):
    array, tensor = np.arange(7, dtype="float32")[1:].reshape(2, 3), torch.zeros(9)[3:].view(2, 3)
    assert probes["address"](array) == array.ctypes.data
    assert probes["address"](tensor) == tensor.data_ptr()
    example["scale"](array, 0.5, tensor)
    assert tensor.tolist() == (array / 2).tolist()
    example["scale"](tensor[:0], 2, array[:0])
    assert example["describe"](tensor) == "float32[2, 3] on cpu"


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_tensors_and_tuples_are_returned(example, array):
    unit, length = example["normalize"](array(np.array([[3, 4]], "float32")))
    assert np.allclose(np.from_dlpack(unit), [[0.6, 0.8]]) and length == 5


def test_other_values_cross(host, probes):
    values = (255, True, 0.5, "naïve, and not short", host.dtype("bfloat16"), host.device("cuda:3"))
    assert tuple(probes["echo"](*values)) == values
    assert [probes["count_bytes"](it) for it in (None, b"a\0b", b"x" * 50)] == [None, 3, 50]
    for shape in ([], [2, 0], [2, 3], host.Shape((4,))):
        made = np.from_dlpack(probes["zeros"](shape, "int16", host.device("cpu:0")))
        assert (made.shape, made.dtype) == (tuple(shape), "int16") and not made.any()
    out = np.zeros(2, "float32")
    assert list(probes["sum_into"]([np.ones(3, "float32"), torch.ones(4)], out)) == [3, 4]
    assert out.tolist() == [3, 4]


def test_bad_arguments_are_errors(host, example, probes):
    x, scale = np.ones(8, "float32"), example["scale"]
    unaligned = np.zeros(33, "u1")[1:].view("float32")
    for kind, words, call in [
        (TypeError, "scale: expected 3 arguments, got 1", lambda: scale(x)),
        (TypeError, r"argument 1 \(`factor`\): expected float, got str", lambda: scale(x, "2", x)),
        (TypeError, "expected a tensor, got int", lambda: scale(1, 2, x)),
        (TypeError, "of float32, got float64", lambda: scale(x, 2, np.ones(8))),
        (ValueError, r"shape \[8\], got \[2\]", lambda: scale(x, 2, x[:2].copy())),
        (ValueError, r"contiguous tensor, got the strides \[2\]", lambda: scale(x[::2], 2, x[4:])),
        (ValueError, "aligned", lambda: scale(unaligned, 2, x)),
        (ValueError, "shares memory", lambda: scale(x[:4], 2, x[3:7])),
        (ValueError, "shares memory", lambda: probes["sum_into"]([x], x[7:])),
        (ValueError, "fits in u8, got 256", lambda: probes["echo"](256, *[None] * 5)),
        (ValueError, "item 1", lambda: probes["zeros"]([1, -1], "int8", host.device("cpu:0"))),
        (
            MemoryError,
            "no room",
            lambda: probes["zeros"]([2**40] * 2, "int8", host.device("cpu:0")),
        ),
    ]:
        with pytest.raises(kind, match=words):
            call()
    scale(x[:4], 2, x[4:])
    assert x.tolist() == [1] * 4 + [2] * 4


def test_failures_keep_their_kind(probes, tmp_path):
    for kind in (ValueError, IndexError, KeyError, MemoryError):
        with pytest.raises(kind, match="fail: on purpose"):
            probes["fail"](kind.__name__, "on purpose")
    with pytest.raises(RuntimeError, match="panics: panicked: as it was asked to"):
        probes["panics"]()
    with pytest.raises(Exception, match="No such file"):
        probes["read_file"](str(tmp_path / "absent"))


def test_it_uses_the_hosts_registry(host, probes):
    name = f"test.only_in_{host.__name__}"
    host.register_global_func(name, lambda number: [10, 20][number], override=True)
    assert probes["call_global"](name, 1) == 20
    with pytest.raises(IndexError):
        probes["call_global"](name, 2)
    other = "tvm_ffi" if host is packrt else "packrt"
    with pytest.raises(KeyError, match="no global function"):
        probes["call_global"](f"test.only_in_{other}", 1)
    assert probes["call_back"](lambda tensor, text: f"{tuple(tensor.shape)} {text}").startswith(
        "(2,)"
    )


def test_it_sees_the_hosts_stream():
    stream, device = tvm_ffi.load_module(PROBES)["stream"], tvm_ffi.device("cuda:0")
    with tvm_ffi.use_raw_stream(device, 0x1230):
        assert stream(device) == 0x1230
    assert stream(device) == 0
    run_python(f"""
        import os
        os.environ["PACKRT_CUDA_LIBRARY"] = os.environ["PACKRT_CUDA_DOUBLE"]
        import packrt
        probes, device = packrt.load_module({PROBES!r}), packrt.device("cuda:0")
        with packrt.Stream(device) as stream:
            assert probes["stream"](device) == stream.native_handle != 0
            assert probes["zeros"]([3], "float32", device).device == device
    """)


def test_tvm_reads_the_signature_and_the_doc():
    module = tvm_ffi.load_module(KERNELS)
    assert module.get_function_doc("scale") == "Writes `x * factor` to `out`."
    schema = module.get_function_metadata("normalize")["type_schema"]
    parsed = tvm_ffi.core.TypeSchema.from_json_obj(json.loads(schema))
    assert str(parsed) == "Callable[[Tensor], tuple[Tensor, float]]"


def test_a_relax_model_calls_it(tmp_path):
    shutil.copy(KERNELS, tmp_path)
    page = "\n".join(blocks("docs/writing-kernels.md", "python"))
    with_tvm = """
tvm.register_global_func("scale", tvm_ffi.load_module("./libexample_kernels.so")["scale"])
machine = relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cpu())
print(machine["main"](tvm.runtime.tensor(x)).numpy())
"""
    assert (
        run_python(page + with_tvm, cwd=tmp_path).splitlines()
        == ["[0. 2. 4. 6.]"] * 2 + ["[0. 3. 6. 9.]"] * 2
    )


def test_the_page_on_using_libraries(tmp_path):
    (tmp_path / "xgrammar").symlink_to(Path(os.environ["PACKRT_TEST_XGRAMMAR"]).parent)
    page = "\n".join(blocks("docs/libraries.md", "python"))
    assert run_python(page, cwd=tmp_path) == "True False\n"
