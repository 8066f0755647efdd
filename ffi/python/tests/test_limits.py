"""Input at and past the limits, and arrays at the edge of what is valid."""

from pathlib import Path

import numpy as np
import pytest
import torch

import packrt

from support import MODERN, run_python


def test_shared_rows_are_counted_before_anything_is_built():
    script = """
        import resource, packrt
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        try:
            packrt.get_global_func("ffi.Array")([[0] * 10000] * 20000)
        except ValueError as error:
            print(error)
    """
    assert "at most 16777216 items" in run_python(script)


def test_nesting_has_the_manuals_limit(echo):
    nested = ()
    for _ in range(127):
        nested = (nested,)
    assert echo(nested) == nested
    with pytest.raises((ValueError, RecursionError), match="128"):
        echo((nested,))


def test_an_array_without_memory_is_refused(kernels):
    array = torch.ones(64)
    views = [array[:4], array[16:20]]
    array.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises((ValueError, RuntimeError, BufferError)):
            kernels["add_f32"](view, torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros, packrt.empty])
def test_any_extent_may_be_zero(make, shape):
    twice = packrt.Model(packrt.load_module(MODERN / "in_place.so"))["twice"]
    empty = make(shape, "f4") if make is np.zeros else make(shape)
    assert twice(twice(empty)).shape == shape


@pytest.mark.parametrize("dtype", [np.dtype("f2"), torch.float16, packrt.dtype("float16")])
def test_a_frameworks_dtype_is_a_data_type(echo, dtype):
    assert repr(echo(dtype)) == "packrt.dtype('float16')"


def test_modules_hold_no_descriptors():
    before = len(list(Path("/proc/self/fd").iterdir()))
    modules = [packrt.load_module(MODERN / "mlp.so") for _ in range(50)]
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + len(modules) // 10


def test_a_daemon_thread_may_be_inside_a_callback_at_exit():
    script = """
        import threading, time, packrt
        inside = threading.Event()

        @packrt.register_global_func("test.forever")
        def forever():
            inside.set()
            while True:
                time.sleep(0.0001)

        threading.Thread(target=packrt.get_global_func("test.forever"), daemon=True).start()
        inside.wait()
        print("done")
    """
    for _ in range(5):
        assert run_python(script) == "done\n"
