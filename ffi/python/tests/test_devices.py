"""Tensors on GPUs, and the ordering of streams. The drivers may be ones that use the CPU."""

import ctypes
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

import packrt

from dlpack_structs import COPIED, OnStream, flags_of, managed_in
from support import GPU, MODERN, ROOT, TESTS, LegacyProducer, Producer, run_python

CONTEXT, STATUS, COMPLETE = 0x1090, 0x11D3, 0
PATIENCE = 0.3


def opencl(name: str, *args: object) -> None:
    assert getattr(ctypes.CDLL("libOpenCL.so.1"), name)(*args) == 0


@contextmanager
def stalled(stream: packrt.Stream) -> Iterator[Callable[[], None]]:
    """Holds back later work on an OpenCL stream until the block ends or the result is called."""
    queue, context = c_void_p(stream.native_handle), c_void_p()
    opencl("clGetCommandQueueInfo", queue, CONTEXT, c_size_t(8), byref(context), None)
    create = ctypes.CDLL("libOpenCL.so.1").clCreateUserEvent
    create.restype = c_void_p
    gate = [c_void_p(create(context, None))]
    opencl("clEnqueueBarrierWithWaitList", queue, 1, byref(gate[0]), None)

    def release() -> None:
        if gate:
            opencl("clSetUserEventStatus", gate.pop(), COMPLETE)

    try:
        yield release
    finally:
        release()


def drains(stream: packrt.Stream, seconds: float) -> bool:
    """Whether the stream's work ends in that time."""
    queue, marker, status = c_void_p(stream.native_handle), c_void_p(), c_int(1)
    opencl("clEnqueueMarkerWithWaitList", queue, 0, None, byref(marker))
    opencl("clFlush", queue)
    deadline = time.monotonic() + seconds
    while status.value != COMPLETE and time.monotonic() < deadline:
        time.sleep(0.005)
        opencl("clGetEventInfo", marker, STATUS, c_size_t(4), byref(status), None)
    return status.value == COMPLETE


def waits_for(stream: packrt.Stream, action: Callable[[], object]) -> bool:
    """Whether `action` keeps the host until the stream has moved on."""
    released = threading.Event()
    with stalled(stream) as release:
        timer = threading.Timer(PATIENCE, lambda: (released.set(), release()))
        timer.start()
        action()
        outcome = released.is_set()
        timer.join()
    return outcome


@pytest.mark.parametrize("device", ["opencl", "vulkan"])
def test_a_model_on_a_device(device: str) -> None:
    x, want = np.load(GPU / "data/mlp.in0.npy"), np.load(GPU / "data/mlp.out.npy")
    model = packrt.Model(packrt.load_module(GPU / device / "mlp.so"), device)
    for each in (model, pickle.loads(pickle.dumps(model))):
        for given in (x, packrt.tensor(x, device)):
            result = each["main"](given)
            assert result.device == packrt.device(device)
            np.testing.assert_allclose(result.numpy(), want, atol=1e-4)


@pytest.mark.parametrize("device", ["opencl", "vulkan"])
def test_a_tensor_leaves_a_device_as_a_copy(device: str) -> None:
    tensor = packrt.from_dlpack(np.arange(6)[::2], device=device)
    unpickled = pickle.loads(pickle.dumps(tensor, 5))
    assert unpickled.device == tensor.device == packrt.device(device)
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0))) == COPIED
    for copy in (np.asarray(unpickled), np.from_dlpack(tensor, device="cpu"), tensor.to("cpu")):
        assert memoryview(copy).tolist() == [0, 2, 4]
    with pytest.raises(BufferError, match=f"on {device}"):
        memoryview(tensor)
    with pytest.raises(ValueError, match="copy=False"):
        tensor.__array__(copy=False)


def test_vulkan_memory_has_no_capsule() -> None:
    with pytest.raises(BufferError):
        packrt.empty(4, device="vulkan").__dlpack__()


def test_opencl_memory_is_shared() -> None:
    tensor = packrt.empty(4, "int64", "opencl")
    packrt.from_dlpack(Producer(tensor)).copy_from(np.arange(4))
    assert tensor.numpy().tolist() == [0, 1, 2, 3]


def test_with_blocks_nest_and_belong_to_their_thread() -> None:
    shared, outer, inner = packrt.Stream.current("cpu"), packrt.Stream("cpu"), packrt.Stream("cpu")
    seen = []
    with outer:
        with inner:
            seen.append(packrt.Stream.current("cpu"))
            other = threading.Thread(target=lambda: seen.append(packrt.Stream.current("cpu")))
            other.start()
            other.join()
        seen.append(packrt.Stream.current("cpu"))
    assert [*seen, packrt.Stream.current("cpu")] == [inner, shared, outer, shared]
    with pytest.raises(RuntimeError, match="not entered"):
        outer.__exit__()


def test_an_export_makes_the_consumers_stream_wait() -> None:
    ours, theirs = packrt.Stream("opencl"), packrt.Stream("opencl")
    tensor = packrt.empty(4, device="opencl")
    with ours, stalled(ours):
        tensor.__dlpack__(stream=-1)
        assert drains(theirs, 30)
        tensor.__dlpack__(stream=theirs.native_handle)
        assert not drains(theirs, PATIENCE)
    assert drains(theirs, 30)


@pytest.mark.parametrize(("stream", "waits"), [(None, True), (0xDEAD, True), (-1, False)])
def test_the_host_waits_in_place_of_an_unknown_stream(stream: int | None, waits: bool) -> None:
    tensor = packrt.empty(4, device="opencl")
    with packrt.Stream("opencl") as ours:
        assert waits_for(ours, lambda: tensor.__dlpack__(stream=stream)) == waits


def test_a_call_is_ordered_within_its_lenders_stream() -> None:
    add = packrt.load_module(GPU / "opencl/vadd.so")["vadd"]
    ours, theirs = packrt.Stream("opencl"), packrt.Stream("opencl")
    a, b = (packrt.tensor(np.ones(100, "f4"), "opencl") for _ in range(2))
    with ours:
        for first, second in ((theirs, ours), (ours, theirs)):
            with stalled(first):
                add(a, b, OnStream(b, theirs.native_handle))
                assert not drains(second, PATIENCE)
            assert drains(second, 30)
    assert set(b.numpy()) == {3}


def test_a_call_ends_before_a_silent_lender_goes_on() -> None:
    class Unordered(Producer):
        def __dlpack__(self, **_: object) -> object:
            return self.array.__dlpack__(stream=-1)

    add = packrt.load_module(GPU / "opencl/vadd.so")["vadd"]
    a = packrt.tensor(np.ones(100, "f4"), "opencl")
    with packrt.Stream("opencl") as ours:
        add(a, a, a)
        assert not waits_for(ours, lambda: add(a, a, a))
        assert waits_for(ours, lambda: add(a, a, Unordered(a)))


def test_work_goes_to_an_adopted_stream() -> None:
    theirs, follower = packrt.Stream("opencl"), packrt.Stream("opencl")
    with packrt.use_raw_stream("opencl", theirs.native_handle) as adopted:
        assert packrt.Stream.current("opencl").native_handle == theirs.native_handle
        with stalled(theirs):
            follower.wait_stream(adopted)
            assert not drains(follower, PATIENCE)


def test_cudas_stream_numbers(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PACKRT_CUDA_LIBRARY", os.environ["PACKRT_CUDA_DOUBLE"])
    assert run_python((TESTS / "cuda_streams.py").read_text()) == "ordered\n"


def test_calls_follow_a_lenders_cuda_stream(monkeypatch, tmp_path):
    library = (GPU / "cuda/vadd.so").read_bytes()
    start = library.index(b'extern "C" __global__')
    (tmp_path / "vadd").write_bytes(library[start : library.index(b"\n}\n", start) + 3])
    monkeypatch.setenv("PACKRT_CUDA_LIBRARY", os.environ["PACKRT_CUDA_DOUBLE"])
    monkeypatch.setenv("DOUBLE_BUILD_KERNEL", str(ROOT / "tests/crates/doubles/kernel/build"))
    for folder in ("FIXTURES", "COMPILED", "KERNELS"):
        monkeypatch.setenv(f"DOUBLE_{folder}", str(tmp_path))
    assert run_python((TESTS / "cuda_lenders.py").read_text()) == "followed\n"


def test_pytorchs_metal_work_is_waited_for_first(monkeypatch):
    import torch

    class OnMps(Producer):
        is_mps = True

        def __dlpack_device__(self):
            return 8, 0

    producer, waits = OnMps(np.zeros(1)), []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append(len(producer.requests)))
    packrt.from_dlpack(producer)
    assert waits == [0]


def test_a_view_on_opencl_is_exported_as_a_buffer_of_its_own():
    whole = packrt.tensor(np.arange(2048, dtype="f4"), "opencl:0")
    shape, f4 = packrt.Shape([4]), np.dtype("f4")
    view = packrt.get_global_func("runtime.TVMTensorCreateView")(whole, shape, f4, 4096)
    capsule = view.__dlpack__(max_version=(1, 0))
    assert managed_in(capsule).tensor.byte_offset == 0
    del whole, view
    assert packrt.from_dlpack(capsule).numpy().tolist() == [1024, 1025, 1026, 1027]


@pytest.mark.parametrize("kind", [Producer, LegacyProducer])
def test_from_dlpack_passes_copy_on(kind):
    producer = kind(array := np.zeros(3))
    copy = packrt.from_dlpack(producer, copy=True)
    array += 1
    assert copy.numpy().tolist() == [0] * 3
    assert [request["copy"] for request in producer.requests] == [True] * (kind is Producer)


def test_a_model_on_a_gpu_updates_a_host_array():
    model = packrt.Model(packrt.load_module(MODERN / "in_place_opencl.so"), "opencl:0")
    state = np.zeros(4, "f4")
    for count in (1, 2, 3):
        model["main"](state)
        assert state.tolist() == [count] * 4
