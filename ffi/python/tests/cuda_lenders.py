"""Run by test_devices.py: a library like PyTorch lends arrays, on the double of the CUDA driver."""

import ctypes
import os
import sys

import numpy as np
import pytest

import packrt

from dlpack_structs import OnDevice
from support import GPU

double = ctypes.CDLL(os.environ["PACKRT_CUDA_LIBRARY"])
vadd = packrt.load_module(GPU / "cuda-ptx/vadd.so")["vadd"]
theirs = ctypes.c_void_p()
double.double_create_stream(ctypes.byref(theirs), 0)


def on_gpu(value):
    return packrt.tensor(np.full(4, value, "f4"), "cuda")


def calls_of(action):
    names = ctypes.create_string_buffer(4096)
    double.double_take_calls(names)
    action()
    double.double_take_calls(names)
    return names.value.decode().split()


def last_stream():
    launch = (ctypes.c_size_t * 16)()
    double.double_last_launch(launch)
    return launch[0]


# A call follows the lender's stream, makes TVM's two calls, and keeps nothing.
for stream in (0, theirs.value):
    ones, out = on_gpu(1), on_gpu(0)
    lent = [OnDevice(tensor, stream) for tensor in (ones, ones, out)]
    vadd(*lent)
    assert calls_of(lambda lent=lent: vadd(*lent)) == ["cuCtxGetCurrent", "cuLaunchKernel"]
    assert last_stream() == stream
    assert [array.deletions for array in lent] == [2, 2, 2]
    assert packrt.Stream.current("cuda").native_handle == 0
double.double_synchronize()
assert set(out.numpy()) == {2}

# Our own tensors are ordered before and after it, and the host does not wait.
late, out = on_gpu(0), on_gpu(0)
late.copy_from(five := on_gpu(5))
assert not any("Synchronize" in call for call in calls_of(lambda: vadd(lent[0], late, out)))
assert (last_stream(), set(out.numpy())) == (theirs.value, {6})

# A stream that the user chose comes first, and the lender's waits for it.
with packrt.Stream("cuda") as ours:
    out = on_gpu(0)
    assert not any("Synchronize" in call for call in calls_of(lambda: vadd(lent[0], five, out)))
    assert last_stream() == ours.native_handle
double.cuStreamSynchronize(theirs)
assert set(out.numpy()) == {6}

# The lender captures a call, and takes its result.
graph, out = ctypes.c_void_p(), on_gpu(0)
double.double_begin_capture(theirs)
vadd(lent[0], five, out)
out.__dlpack__(stream=theirs.value)
double.double_end_capture(theirs, ctypes.byref(graph))
assert set(out.numpy()) == {0}
double.double_launch_graph(graph, theirs)
double.double_synchronize()
assert set(out.numpy()) == {6}

# A failure puts our stream back.
with pytest.raises(TypeError):
    vadd(lent[0], object(), out)
assert packrt.Stream.current("cuda").native_handle == 0

# A function that keeps an array keeps its memory.
kept = []
packrt.register_global_func("test.keep", kept.append)
packrt.get_global_func("test.keep")(array := OnDevice(ones, theirs.value))
assert (array.deletions, set(kept[0].numpy())) == (0, {1})
sys.stdout.write("followed\n")
